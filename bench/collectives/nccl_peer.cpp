// NCCL as nccl-tests calls it, on a communicator of its own.

#include "comm/api/context_state.hpp"
#include "comm/transports/nccl/link.hpp"
#include "comm/transports/nccl/registration.hpp"
#include "core/access.hpp"
#include "kernels/cuda/kernels.hpp"
#include "meshard/cuda.hpp"
#include "peer.hpp"

namespace meshard::bench {
namespace {

using detail::for_nccl;
using detail::nccl_type;

using detail::Registration;

Registration registration_of(const Context& context) {
  const Group world = context.world();
  const detail::Members& members = detail::Access::state(world).members();
  return detail::Access::state(context).rank().gpu()->uses_windows(members) ? Registration::window
                                                                            : Registration::local;
}

class NcclPeer final : public Peer {
 public:
  NcclPeer(const Context& context, const Stream& stream)
      : stream_(cuda::native(stream)), registration_(registration_of(context)) {
    ncclUniqueId id{};
    if (context.rank() == 0) check(ncclGetUniqueId(&id));
    MPI_Bcast(&id, sizeof(id), MPI_BYTE, 0, MPI_COMM_WORLD);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    check(ncclCommInitRankConfig(&comm_, context.size(), id, context.rank(), &config));
  }

  NcclPeer(const NcclPeer&) = delete;
  NcclPeer& operator=(const NcclPeer&) = delete;

  ~NcclPeer() override {
    if (std::uncaught_exceptions() > 0) return;
    ncclCommFinalize(comm_);
    ncclCommDestroy(comm_);
  }

  [[nodiscard]] std::string version() const override {
    if (!has_registered_) return detail::describe_nccl_version();
    return fmt::format("{}, with {}", detail::describe_nccl_version(),
                       registration_ == Registration::window ? "windows" : "local registration");
  }
  [[nodiscard]] bool adds_sixteen_bits() const override { return true; }

  bool prepare(const Job& job) override {
    return job.collective != Collective::reduce_scatter_v &&
           job.collective != Collective::barrier && !scans(job.collective) &&
           job.collective != Collective::gather_v && job.collective != Collective::scatter_v &&
           !job.options.redistributes;
  }

  void run(const Job& job, ConstView input, View output) override {
    const ConstView from = for_nccl(input);
    const View to = for_nccl(output);
    const ncclDataType_t type = nccl_type(from.dtype());
    const ncclRedOp_t op = detail::nccl_op(job.options.op);
    const int root = job.options.root;
    switch (job.collective) {
      using enum Collective;
      case all_reduce:
        check(ncclAllReduce(from.data(), to.data(), from.count(), type, op, comm_, stream_));
        break;
      case reduce:
        check(ncclReduce(from.data(), to.data(), from.count(), type, op, root, comm_, stream_));
        break;
      case reduce_scatter:
        check(ncclReduceScatter(from.data(), to.data(), to.count(), type, op, comm_, stream_));
        break;
      case all_gather:
        check(ncclAllGather(from.data(), to.data(), from.count(), type, comm_, stream_));
        break;
      case broadcast:
        check(ncclBroadcast(job.rank == root ? from.data() : to.data(), to.data(), to.count(), type,
                            root, comm_, stream_));
        break;
      default: send_and_receive(job, input, output);
    }
  }

  void convert(ConstView input, View output, int divisor) override {
    kernels::cuda::reduce(
        stream_, {.first = input, .output = output, .divisor = static_cast<double>(divisor)});
  }

  std::shared_ptr<void> register_buffer(View buffer) override {
    has_registered_ = true;
    void* handle = nullptr;
    check(detail::register_buffer(comm_, registration_, buffer, &handle));
    return {handle, [this](void* registered) {
              // After an error the GPU may be stuck, and the job is ending.
              if (std::uncaught_exceptions() > 0) return;
              detail::deregister_buffer(comm_, registration_, registered);
            }};
  }

 private:
  static void check(ncclResult_t status) {
    if (status == ncclSuccess) return;
    detail::fail(ErrorCode::nccl, "the compared NCCL failed: {}",
                 detail::describe_nccl_error(status));
  }

  void send_and_receive(const Job& job, ConstView input, View output) const {
    using enum Collective;
    detail::Exchange transfers(comm_, stream_);
    const bool in_place = detail::overlap(input, output);
    const bool deals = job.collective == scatter || job.collective >= all_to_all;
    std::size_t start = 0;
    for (int peer = 0; peer < job.size; start += job.counts[peer++]) {
      if (peer == job.rank && in_place) continue;
      if (is_pairwise(job.collective)) {
        if (peer == job.to) transfers.send(input, peer);
      } else if (job.collective != gather || peer == job.options.root) {
        transfers.send(deals ? detail::clamp(input, start, job.counts[peer]) : input, peer);
      }
    }
    for (const Job::Source& source : job.sources()) {
      if (source.rank == job.rank && in_place) continue;
      transfers.receive(output.slice(source.in_output, source.count), source.rank);
    }
    check(transfers.finish());
  }

  cudaStream_t stream_;
  Registration registration_;
  bool has_registered_ = false;
  ncclComm_t comm_ = nullptr;
};

}  // namespace

std::unique_ptr<Peer> make_nccl_peer(const Context& context, const Stream& stream) {
  return std::make_unique<NcclPeer>(context, stream);
}

}  // namespace meshard::bench
