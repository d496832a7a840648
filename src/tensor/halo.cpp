#include "tensor/halo.hpp"

#include <atomic>

#include "core/text.hpp"
#include "kernels/host/kernels.hpp"
#include "kernels/launch.hpp"
#include "layout/halo.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kPlanningAHalo = "planning a halo exchange";

// The halves of a fill and of an add can all be pending before the plan must grow.
constexpr std::size_t kPreparedRuns = 4;

const TensorState& first_of(Fields fields) {
  if (fields.empty()) refuse("a halo exchange needs at least one tensor");
  return Access::state(fields[0]);
}

void check_fields(Fields fields) {
  const TensorState& first = first_of(fields);
  for (std::size_t index = 0; index < fields.size(); ++index) {
    const TensorState& field = Access::state(fields[index]);
    if (&field.environment() != &first.environment() || field.mesh.ranks() != first.mesh.ranks() ||
        field.memory.device() != first.memory.device()) {
      refuse(
          "the tensors of a halo exchange lie on one mesh and device, but the first is {}, and "
          "tensor {} is {}",
          first.describe_form(), index, field.describe_form());
    }
    if (std::ranges::count(field.ghosts.width, 0) == std::ssize(field.ghosts.width)) {
      refuse(
          "tensor {} of the halo exchange has no ghost cells; give it a width when it is made or "
          "wrapped",
          index);
    }
  }
}

void copy_piece(ConstView input, View output, const kernels::BoxTable& table, std::size_t piece) {
  table.for_each_piece(
      piece, [&](const kernels::BoxCopy& box) { kernels::host::copy_box(input, output, box); });
}

void add_all(ConstView input, View output, const kernels::BoxTable& table) {
  for (const kernels::BoxTable::Entry& entry : table.entries)
    kernels::host::add_box(input, output, entry.all);
}

/// Bytes as elements of the field's dtype.
View like(ConstView field, ConstView bytes) {
  return {const_cast<void*>(bytes.data()), elements_in(bytes.count(), field.dtype()), field.dtype(),
          field.device()};
}

}  // namespace

/// What pending runs need, even once the plan is dropped.
struct Halo::Shared {
  HaloPlan plan;
  std::size_t pieces = 1;
  // On a GPU: all messages of owned elements, all of ghost cells, and each way's transfers.
  std::shared_ptr<Allocation> owned{};
  std::shared_ptr<Allocation> ghosts{};
  std::array<std::vector<NeighborWork::Transfer>, 2> transfers{};
};

class Halo::Run final : public NeighborWork {
 public:
  Run(std::shared_ptr<const Shared> of_plan, std::size_t field_count) : shared(std::move(of_plan)) {
    arrays.resize(field_count);
  }

  void pack(std::size_t neighbor, std::size_t piece, std::byte* message) const override {
    const HaloPlan::Messages& tables = shared->plan.messages[neighbor];
    for (std::size_t index = 0; index < arrays.size(); ++index) {
      copy_piece(arrays[index], view_of(message, index),
                 (is_reverse ? tables.ghosts : tables.owned).pack[index], piece);
    }
  }

  // Boxes that are added may overlap, so they wait for the last piece and then go whole, in order.
  void unpack(std::size_t neighbor, std::size_t piece, const std::byte* message) const override {
    const HaloPlan::Messages& tables = shared->plan.messages[neighbor];
    for (std::size_t index = 0; index < arrays.size(); ++index) {
      if (!is_reverse) {
        copy_piece(view_of(message, index), arrays[index], tables.ghosts.unpack[index], piece);
      } else if (piece + 1 == shared->pieces) {
        add_all(view_of(message, index), arrays[index], tables.owned.unpack[index]);
      }
    }
  }

  void read(std::size_t neighbor, std::size_t array, const std::byte* start) const override {
    copy_piece(view_of(start, array), arrays[array], shared->plan.messages[neighbor].direct[array],
               0);
  }

  void copy_own(std::size_t piece) const override {
    for (std::size_t index = 0; index < arrays.size(); ++index) {
      if (!is_reverse) {
        copy_piece(arrays[index], arrays[index], shared->plan.own_fill[index], piece);
      } else if (piece + 1 == shared->pieces) {
        add_all(arrays[index], arrays[index], shared->plan.own_add[index]);
      }
    }
  }

  std::shared_ptr<const Shared> shared;

 private:
  /// The host's kernels look only at a view's start and dtype, and at whether it is empty.
  [[nodiscard]] View view_of(const std::byte* message, std::size_t index) const {
    return {const_cast<std::byte*>(message), 1, arrays[index].dtype()};
  }
};

Halo::Halo(Fields fields)
    : environment_(Access::state(first_of(fields).mesh).environment),
      device_(fields[0].device()),
      last_run_(environment_->device(device_).make_event()) {
  for (const DistTensor& field : fields) forms_.emplace_back(Access::state(field));
  begun_fields_.reserve(fields.size());
  connect(fields);
}

Halo::~Halo() = default;

void Halo::connect(Fields fields) {
  const SetupLock setting_up = environment_->lock_setup();
  const std::shared_ptr everyone = union_group(fields[0].mesh(), fields[0].mesh());
  if (everyone == nullptr) {
    check_fields(fields);
    return;
  }
  std::string description = counted(fields.size(), "tensor");
  for (const DistTensor& field : fields) {
    description +=
        fmt::format("\n{}\n{}", Access::state(field).describe(), describe_ghosts(field.ghosts()));
  }
  everyone->bootstrap().agree(kPlanningAHalo, description);
  everyone->bootstrap().all_or_none(kPlanningAHalo, [&] {
    check_fields(fields);
    shared_ = std::make_shared<Shared>(Shared{HaloPlan(fields, everyone->members())});
    while (runs_.size() < kPreparedRuns)
      runs_.push_back(std::make_shared<Run>(shared_, fields.size()));
  });
  group_ = Access::pointer(
      everyone->handle().duplicate({.name = fmt::format("halo of [{}]", join(fields[0].shape()))}));
  HaloPlan& plan = shared_->plan;
  if (device_ == Device::host) {
    // What a piece touches should stay in the cache until its ghost cells are written.
    const std::size_t wanted = ceil_div(plan.footprint(), 4 * environment_->settings().chunk_bytes);
    shared_->pieces = std::clamp<std::size_t>(group_->bootstrap().max(kPlanningAHalo, wanted), 1,
                                              kMostNeighborPieces);
    plan.cut_into(shared_->pieces);
    plan.find_direct_copies(fields, *group_);
    group_->connect_neighbors(device_, {plan.neighbors, shared_->pieces, fields.size()});
    return;
  }
  group_->bootstrap().all_or_none(kPlanningAHalo, [&] {
    AnyDevice& gpu = environment_->device(device_);
    std::size_t owned = 0;
    std::size_t ghosts = 0;
    for (const Neighbor& each : plan.neighbors) {
      owned += each.sent_bytes;
      ghosts += each.received_bytes;
    }
    shared_->owned = gpu.allocate(owned, DType::u8);
    shared_->ghosts = gpu.allocate(ghosts, DType::u8);
    side_stream_ = gpu.make_stream("halo", Priority::high);
    owned = ghosts = 0;
    for (const auto& [member, sent_bytes, received_bytes, is_worth_reading] : plan.neighbors) {
      const View of_owned =
          shared_->owned->view().slice(std::exchange(owned, owned + sent_bytes), sent_bytes);
      const View of_ghosts = shared_->ghosts->view().slice(
          std::exchange(ghosts, ghosts + received_bytes), received_bytes);
      shared_->transfers[0].push_back({member, of_owned, of_ghosts});
      shared_->transfers[1].push_back({member, of_ghosts, of_owned});
    }
  });
  // NCCL connects two ranks at their first message each way, while the host waits for both. So that
  // a first half never waits, that message is sent now, from the buffers' zeros.
  const Run& warm_up = next_run(fields, Way::fill, /*receives=*/true);
  exchange_on_gpu(warm_up, *side_stream_, {});
  side_stream_->synchronize();
}

const std::vector<int>& Halo::neighbors() const {
  static const std::vector<int> none;
  return shared_ ? shared_->plan.neighbor_ranks : none;
}

std::size_t Halo::bytes_sent() const { return shared_ ? shared_->plan.cell_bytes_sent : 0; }

void Halo::check_stream(const DeviceStream* stream) const {
  if (stream == nullptr) return;
  if (stream->device() != device_) {
    refuse("the tensors are {} memory, but the stream is a {} stream", name_of(device_),
           name_of(stream->device()));
  }
  if (!environment_->device(device_).owns(*stream)) refuse("the stream comes from another context");
}

void Halo::check(Fields fields, Way way, const DeviceStream* stream) const {
  if (begun_) fail(ErrorCode::misuse, "its last run has begun, and must finish first");
  if (fields.size() != forms_.size()) {
    refuse("it was given {}, but the plan is for {}", counted(fields.size(), "tensor"),
           forms_.size());
  }
  for (std::size_t index = 0; index < fields.size(); ++index) {
    const TensorState& field = Access::state(fields[index]);
    if (&field.environment() != environment_.get())
      refuse("tensor {} comes from another context", index);
    if (!forms_[index].fits(field)) {
      refuse("tensor {} is {}; but the plan is for {}", index, HaloPlan::Form(field).text,
             forms_[index].text);
    }
    const DType dtype = field.memory.dtype();
    if (way == Way::add && !is_castable_float(dtype) && !is_complex(dtype) && !is_integer(dtype))
      refuse("tensor {} holds {}, which cannot be added", index, name_of(dtype));
    for (std::size_t earlier = 0; earlier < index && way == Way::add; ++earlier) {
      if (Access::pointer(fields[earlier]) == Access::pointer(fields[index]))
        refuse("tensors {} and {} are the same, so its ghost cells would be added twice", earlier,
               index);
    }
  }
  check_stream(stream);
}

template <class Check>
void Halo::check_or_announce(Caller caller, const Check& check) const {
  environment_->check_running();
  try {
    check();
  } catch (const Error& error) {
    environment_->park_progress_thread();
    std::string call = fmt::format("rank {}: a halo exchange", environment_->topology().rank);
    if (caller.line() != 0) call += fmt::format(" at {}:{}", file_of(caller), caller.line());
    const Error refusal = prefixed(call, error);
    if (group_) group_->announce_refusal_to(refusal, shared_->plan.neighbors);
    throw Error(refusal);
  }
}

// On a GPU, a launched call reads only what is the same in all runs of one way.
Halo::Run& Halo::next_run(Fields fields, Way way, bool receives) {
  const bool is_reverse = way == Way::add;
  auto idle = std::ranges::find_if(runs_, [&](const std::shared_ptr<Run>& run) {
    return run.use_count() == 1 || (device_ != Device::host && run->is_reverse == is_reverse);
  });
  if (idle == runs_.end()) idle = runs_.insert(idle, std::make_shared<Run>(shared_, forms_.size()));
  // Pairs with the release of the last copy, after which no task reads the run.
  std::atomic_thread_fence(std::memory_order_acquire);
  Run& run = **idle;
  for (std::size_t index = 0; index < fields.size(); ++index)
    run.arrays[index] = Access::state(fields[index]).padded;
  run.is_reverse = is_reverse;
  run.receives = receives;
  run.transfers = shared_->transfers.at(is_reverse ? 1 : 0);
  return run;
}

void Halo::run_on_host(const Run& run, DeviceStream* stream, Caller caller) {
  const Call call{.collective = Collective::neighbor_exchange, .neighbors = &run};
  if (stream == nullptr) {
    if (has_enqueued_) last_run_->synchronize();
    has_enqueued_ = false;
    group_->submit(call, {.caller = caller}, nullptr);
    return;
  }
  has_enqueued_ = true;
  stream->reserve(3 * kPreparedRuns);  // A wait, the call and a record for each.
  stream->wait(*last_run_);
  group_->submit(call, {.caller = caller}, stream);
  stream->record(*last_run_);
}

DeviceStream& Halo::gpu_stream(DeviceStream* given) const {
  DeviceStream& stream = given != nullptr ? *given : environment_->device(device_).caller_stream();
  // It throws for a capture that the work cannot be part of.
  static_cast<void>(stream.capture("a halo exchange"));
  stream.wait(*last_run_);
  return stream;
}

void Halo::pack_on_gpu(const Run& run, DeviceStream& stream) const {
  const kernels::Launcher& launcher = kernels::launcher_for(stream);
  const HaloPlan& plan = shared_->plan;
  const View sent = (run.is_reverse ? shared_->ghosts : shared_->owned)->view();
  const HaloPlan::Side& side = run.is_reverse ? plan.messages[0].ghosts : plan.messages[0].owned;
  for (std::size_t index = 0; index < run.arrays.size(); ++index) {
    const View field = run.arrays[index];
    launcher.copy_boxes(stream, field, like(field, sent), side.pack[index], 0);
    run.is_reverse ? launcher.add_boxes(stream, field, field, plan.own_add[index])
                   : launcher.copy_boxes(stream, field, field, plan.own_fill[index], 0);
  }
}

void Halo::exchange_on_gpu(const Run& run, DeviceStream& stream, Caller caller) const {
  if (run.transfers.empty()) return;
  group_->submit({.collective = Collective::neighbor_exchange,
                  .input = (run.is_reverse ? shared_->ghosts : shared_->owned)->view(),
                  .output = (run.is_reverse ? shared_->owned : shared_->ghosts)->view(),
                  .neighbors = &run},
                 {.caller = caller}, &stream);
}

void Halo::unpack_on_gpu(const Run& run, DeviceStream& stream, bool blocks) const {
  const kernels::Launcher& launcher = kernels::launcher_for(stream);
  const HaloPlan::Messages& tables = shared_->plan.messages[0];
  const View received = (run.is_reverse ? shared_->owned : shared_->ghosts)->view();
  for (std::size_t index = 0; index < run.arrays.size(); ++index) {
    const View field = run.arrays[index];
    run.is_reverse
        ? launcher.add_boxes(stream, like(field, received), field, tables.owned.unpack[index])
        : launcher.copy_boxes(stream, like(field, received), field, tables.ghosts.unpack[index], 0);
  }
  stream.record(*last_run_);
  if (blocks) stream.synchronize();
}

void Halo::run(Fields fields, Way way, DeviceStream* stream, Caller caller) {
  check_or_announce(caller, [&] { check(fields, way, stream); });
  if (!group_) return;
  const Run& run = next_run(fields, way, /*receives=*/true);
  if (device_ == Device::host) {
    run_on_host(run, stream, caller);
    return;
  }
  DeviceStream& on = gpu_stream(stream);
  pack_on_gpu(run, on);
  exchange_on_gpu(run, on, caller);
  unpack_on_gpu(run, on, stream == nullptr);
}

void Halo::begin(Fields fields, Way way, DeviceStream* stream, Caller caller) {
  check_or_announce(caller, [&] { check(fields, way, stream); });
  if (group_ && device_ == Device::host) {
    run_on_host(next_run(fields, way, /*receives=*/false), stream, caller);
  } else if (group_) {
    const Run& run = next_run(fields, way, /*receives=*/true);
    DeviceStream& on = gpu_stream(stream);
    pack_on_gpu(run, on);
    on.record(*last_run_);
    // The program's own streams are not ordered against the default stream.
    if (stream == nullptr) on.synchronize();
    side_stream_->wait(*last_run_);
    exchange_on_gpu(run, *side_stream_, caller);
    side_stream_->record(*last_run_);
  }
  begun_ = way;
  begun_fields_.assign(fields.begin(), fields.end());
}

void Halo::finish(DeviceStream* stream, Caller caller) {
  check_or_announce(caller, [&] {
    if (!begun_)
      fail(ErrorCode::misuse, "there is no run to finish; call begin_fill or begin_add first");
    check_stream(stream);
  });
  const Way way = std::exchange(begun_, std::nullopt).value_or(Way::fill);
  if (group_) {
    const Run& run = next_run(begun_fields_, way, /*receives=*/true);
    device_ == Device::host ? run_on_host(run, stream, caller)
                            : unpack_on_gpu(run, gpu_stream(stream), stream == nullptr);
  }
  begun_fields_.clear();
}

}  // namespace meshard::detail
