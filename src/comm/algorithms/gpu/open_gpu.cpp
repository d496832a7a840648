// Opening a context's GPU, on all ranks or on none.

#include <nvtx3/nvToolsExt.h>

#include "comm/algorithms/gpu/gpu_backend.hpp"
#include "comm/algorithms/gpu/gpu_context.hpp"
#include "comm/algorithms/gpu/rank_set_cache.hpp"
#include "comm/bootstrap/build_info.hpp"
#include "core/machine.hpp"
#include "core/text.hpp"
#include "device/cuda/cuda_graph.hpp"
#include "device/cuda/gpu_choice.hpp"
#include "kernels/cuda/loading.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kOpening = "opening the GPUs";

ChosenGpu take_gpu(const RankServices& services) {
  try {
    ChosenGpu gpu = choose_gpu(services.settings.gpu, services.topology.rank_on_machine);
    if (nccl_version() < NCCL_VERSION(2, 19, 0)) {
      fail(ErrorCode::unavailable, "it has {}, and meshard needs 2.19 or newer",
           describe_nccl_version());
    }
    if (!nccl_setting("NCCL_COMM_ID").empty()) {
      refuse("NCCL_COMM_ID is set, which gives all communicators one address; unset it");
    }
    kernels::cuda::preload();
    return gpu;
  } catch (const Error& error) {
    fail(error.code() == ErrorCode::invalid_argument ? error.code() : ErrorCode::unavailable,
         "rank {} (host {}) was asked to use CUDA, but {}", services.topology.rank, host_name(),
         error.what());
  }
}

void refuse_shared_gpus(const ChosenGpu& gpu, int rank, Bootstrap& everyone) {
  // NCCL takes ranks with different host ids for different machines, which lets tests share a GPU.
  const std::vector<std::uint64_t> gpus = everyone.all_gather(
      kOpening, fingerprint(gpu.uuid + std::string(nccl_setting("NCCL_HOSTID"))));
  everyone.all_or_none(kOpening, [&] {
    if (nccl_setting("NCCL_MULTI_RANK_GPU_ENABLE") == "1" &&
        nccl_version() >= NCCL_VERSION(2, 30, 0)) {
      return;
    }
    for (int other = 0; other < rank; ++other) {
      if (gpus[other] != gpus[rank]) continue;
      refuse(
          "ranks {} and {} are on one GPU ({} on host {}, where rank {} sees {}); NCCL needs a GPU "
          "for each rank, so start fewer ranks there, or check CUDA_VISIBLE_DEVICES and "
          "MESHARD_GPU",
          other, rank, gpu.name, host_name(), rank, counted(gpu.visible, "GPU"));
    }
  });
}

/// What all ranks must decide alike.
struct SharedChoices {
  bool implicit_order = false;
  bool can_forward = false;
  bool can_capture = false;
  Registration on_one_node = Registration::local;
  Registration across_nodes = Registration::local;
};

SharedChoices choose_together(const RankServices& services, const ChosenGpu& gpu,
                              Bootstrap& everyone) {
  const auto windows_if = [&](bool by_default) {
    const bool wanted = nccl_has_windows() && services.settings.gpu_windows.value_or(by_default);
    return everyone.all(kOpening, wanted) ? Registration::window : Registration::local;
  };
  return {
      .implicit_order = everyone.all(kOpening, nccl_setting("NCCL_LAUNCH_ORDER_IMPLICIT") == "1" &&
                                                   nccl_version() >= NCCL_VERSION(2, 26, 0)),
      .can_forward = everyone.all(kOpening, services.mpi_from_any_thread &&
                                                services.settings.progress != ProgressMode::caller),
      .can_capture = everyone.all(kOpening, !nccl_registers_in_graphs()),
      .on_one_node = windows_if(can_abort_work_on_windows(gpu.generation)),
      // Across nodes, a window starts NCCL's GPU-initiated networking, whose failure would fail the
      // group.
      .across_nodes = windows_if(false)};
}

std::optional<bool> timing_for(const ContextOptions& settings) {
  return settings.trace.empty() ? settings.gpu_timing : settings.gpu_timing.value_or(true);
}

class NcclGpuContext final : public GpuContext {
 public:
  NcclGpuContext(const RankServices& services, int gpu, const SharedChoices& choices)
      : device_(CudaDevice::open(gpu, services.engine, services.settings.timeout)),
        barriers_(services.settings.gpu_peers
                      ? device_->allocate_pinned(sizeof(kernels::cuda::BarrierStatus), DType::u8)
                      : nullptr),
        manager_(*device_, services.watchdog, services.log,
                 {.self_label = services.topology.describe_self(),
                  .launches = {.timed = timing_for(services.settings),
                               .may_overlap = choices.implicit_order},
                  .watchdog = services.settings.progress != ProgressMode::caller,
                  .mpi_from_any_thread = services.mpi_from_any_thread}),
        context_{.device = *device_,
                 .manager = manager_,
                 .recorder = services.watchdog.recorder(),
                 .log = services.log,
                 .staging_bytes = services.settings.gpu_staging_bytes,
                 .implicit_order = choices.implicit_order,
                 .can_forward = choices.can_forward,
                 .on_one_node = choices.on_one_node,
                 .across_nodes = choices.across_nodes,
                 .barriers = barriers_ ? static_cast<kernels::cuda::BarrierStatus*>(
                                             barriers_->view().data())
                                       : nullptr,
                 .has_warned_of_peers = has_warned_of_peers_},
        sets_(context_),
        can_capture_(choices.can_capture) {
    if (barriers_) manager_.watch_barriers(*context_.barriers);
  }
  NcclGpuContext(const NcclGpuContext&) = delete;
  NcclGpuContext& operator=(const NcclGpuContext&) = delete;
  ~NcclGpuContext() override { close(/*together=*/false); }

  [[nodiscard]] int gpu() const override { return device_->gpu(); }
  AnyDevice& device() override { return *device_; }
  [[nodiscard]] const Error* failure() const override { return device_->failure(); }

  [[nodiscard]] bool uses_windows(const Members& members) const override {
    return context_.registration_for(members) == Registration::window;
  }

  std::unique_ptr<Backend> make_backend(const GroupServices& group) override {
    device_->refuse_capture("making a group");
    const OnGpu current = device_->use();
    return std::make_unique<GpuBackend>(context_, group, sets_.find_or_make(group));
  }

  void free_unused_communicators(Bootstrap& setup) override {
    const OnGpu current = device_->use();
    sets_.free_unused(setup);
  }

  std::unique_ptr<Capture> capture(std::shared_ptr<DeviceStream> stream,
                                   const std::function<void()>& work) override {
    if (!can_capture_) {
      refuse(
          "NCCL_GRAPH_REGISTER is not 0 on all ranks, so NCCL could move a graph's data through "
          "memory that has been freed; unset it before the job starts");
    }
    const OnGpu current = device_->use();
    auto graph = std::make_unique<CudaGraph>(std::move(stream), work);
    device_->drain();
    return graph;
  }

  void launch_graph(Capture& capture, std::span<const ReplayedCall> calls) override {
    auto& graph = static_cast<CudaGraph&>(capture);
    const auto backend_of = [](const ReplayedCall& each) -> GpuBackend& {
      return static_cast<GpuBackend&>(*each.backend);
    };
    try {
      const OnGpu current = device_->use();
      LaunchOrder& order = device_->launch_order();
      const std::lock_guard lock(order.mutex);
      bool communicates = false;
      for (const ReplayedCall& each : calls)
        communicates |= backend_of(each).begin_replay(*each.call, graph.stream().native());
      graph.launch();
      if (!communicates) return;
      order.last = manager_.track();
      for (const ReplayedCall& each : calls) backend_of(each).end_replay(order.last);
    } catch (...) {
      for (const ReplayedCall& each : calls) context_.recorder.give_up(*each.call->record);
      manager_.fail_with(current_error());
    }
  }

  [[nodiscard]] bool is_aborting() const override { return manager_.is_aborting(); }

  void cancel(const Error& cause) noexcept override { manager_.cancel(cause); }

  void drain() noexcept override {
    try {
      device_->drain();
    } catch (...) {  // NOLINT(bugprone-empty-catch): the device keeps the error.
    }
  }

  void close(bool together) noexcept override {
    try {
      // The graphs use the buffers' registrations.
      if (together) {
        device_->graphs()->destroy_all();
        sets_.deregister_buffers();
      }
    } catch (...) {  // NOLINT(bugprone-empty-catch): the manager has aborted the communicators.
    }
    manager_.close(together);
    device_->close();
  }

 private:
  std::shared_ptr<CudaDevice> device_;
  std::shared_ptr<Allocation> barriers_;
  CommunicatorManager manager_;
  bool has_warned_of_peers_ = false;
  NcclContext context_;
  RankSetCache sets_;
  bool can_capture_;
};

}  // namespace

std::vector<std::string> describe_gpus() {
  std::vector<std::string> lines = list_gpus();
  lines.insert(lines.begin(), fmt::format("CUDA {}, {}", describe_cuda_version(CUDART_VERSION),
                                          describe_nccl_version()));
  return lines;
}

std::unique_ptr<GpuContext> open_gpu(const RankServices& services, Bootstrap& everyone) {
  ChosenGpu gpu;
  everyone.all_or_none(kOpening, [&] { gpu = take_gpu(services); });
  everyone.agree(kOpening, describe_nccl_version());
  refuse_shared_gpus(gpu, services.topology.rank, everyone);
  const SharedChoices choices = choose_together(services, gpu, everyone);
  std::unique_ptr<GpuContext> backend;
  everyone.all_or_none(
      kOpening, [&] { backend = std::make_unique<NcclGpuContext>(services, gpu.index, choices); });
  services.watchdog.trace().attach(
      {.push = [](const char* name) { nvtxRangePushA(name); }, .pop = [] { nvtxRangePop(); }});
  services.log.write(LogLevel::info,
                     "GPU {} of {}: {}, {}, launches ordered by {}, windows {}, peer memory {}",
                     gpu.index, gpu.visible, gpu.name, describe_nccl_version(),
                     choices.implicit_order ? "NCCL" : "events",
                     choices.on_one_node == Registration::window ? "on" : "off",
                     services.settings.gpu_peers ? "on" : "off");
  if (nccl_version() / 100 == NCCL_VERSION(2, 26, 0) / 100 && services.topology.rank == 0) {
    services.log.write(LogLevel::warn,
                       "non-blocking communicators are reported to hang in NCCL 2.26; use 2.27 "
                       "or newer");
  }
  return backend;
}

}  // namespace meshard::detail
