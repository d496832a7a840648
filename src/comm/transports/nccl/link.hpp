#pragma once

#include "comm/transports/nccl/buffers.hpp"
#include "core/arithmetic.hpp"

namespace meshard::detail {

/// The sends and receives of one NCCL group. Empty transfers are left out, on both sides. The group
/// opens at the first transfer, because NCCL before 2.29.7 leaks memory for an empty group. One
/// thread must make all calls, since NCCL's groups are thread-local.
class Exchange {
 public:
  Exchange(ncclComm_t comm, cudaStream_t stream) : comm_(comm), stream_(stream) {}

  void send(ConstView data, int peer) {
    if (data.count() == 0 || !open()) return;
    data = for_nccl(data);
    status_ = ncclSend(data.data(), data.count(), nccl_type(data.dtype()), peer, comm_, stream_);
  }

  void receive(View data, int peer) {
    if (data.count() == 0 || !open()) return;
    data = for_nccl(data);
    status_ = ncclRecv(data.data(), data.count(), nccl_type(data.dtype()), peer, comm_, stream_);
  }

  /// Ends the group, and returns the first error if there was one.
  [[nodiscard]] ncclResult_t finish() const {
    const ncclResult_t ending = is_open_ ? ncclGroupEnd() : ncclSuccess;
    return accepted(status_) ? ending : status_;
  }

 private:
  bool open() {
    if (!is_open_ && accepted(status_)) {
      status_ = ncclGroupStart();
      is_open_ = accepted(status_);
    }
    return accepted(status_);
  }

  ncclComm_t comm_;
  cudaStream_t stream_;
  ncclResult_t status_ = ncclSuccess;
  bool is_open_ = false;
};

/// Takes the calls of an Exchange, and only finds out whether NCCL will connect a peer for them.
struct ConnectionProbe {
  void send(ConstView data, int peer) { note(data, peer, /*sends=*/true); }
  void receive(View data, int peer) { note(data, peer, /*sends=*/false); }
  void note(ConstView data, int peer, bool sends) {
    if (data.count() > 0 && connections.note_transfer(peer, sends)) connects = true;
  }

  Connections& connections;
  bool connects = false;
};

/// NCCL's operations among one set of ranks, on one stream. The views of a call must have the same
/// dtype. One thread at a time may use a communicator.
struct Link {
  CommunicatorManager& manager;
  const GpuBuffers& buffers;
  NcclCommunicator& communicator;
  NcclCommunicator& pairs;  ///< For sends and receives.
  cudaStream_t stream;

  [[nodiscard]] Link on(cudaStream_t other) const {
    return {manager, buffers, communicator, pairs, other};
  }
  [[nodiscard]] Link over(NcclCommunicator& other) const {
    return {manager, buffers, other, other, stream};
  }

  /// `own` is this rank's slice of `whole`.
  void all_gather(ConstView own, View whole) const {
    own = for_nccl(own);
    run("ncclAllGather", Collective::all_gather, own, whole, Op::sum, [&](ncclComm_t comm) {
      return ncclAllGather(own.data(), whole.data(), own.count(), nccl_type(own.dtype()), comm,
                           stream);
    });
  }

  /// In place.
  void broadcast(View data, int root) const {
    data = for_nccl(data);
    run("ncclBroadcast", Collective::broadcast, data, data, Op::sum, [&](ncclComm_t comm) {
      return ncclBroadcast(data.data(), data.data(), data.count(), nccl_type(data.dtype()), root,
                           comm, stream);
    });
  }

  void reduce_scatter(ConstView whole, View own, Op op) const {
    own = for_nccl(own);
    run("ncclReduceScatter", Collective::reduce_scatter, whole, own, op, [&](ncclComm_t comm) {
      return ncclReduceScatter(whole.data(), own.data(), own.count(), nccl_type(own.dtype()),
                               nccl_op(op), comm, stream);
    });
  }

  /// Reduces into the root's output. If `root` is kNobody, this is an all-reduce.
  void reduce(ConstView input, View output, Op op, int root) const {
    input = for_nccl(input);
    const ncclDataType_t type = nccl_type(input.dtype());
    if (root == kNobody) {
      run("ncclAllReduce", Collective::all_reduce, input, output, op, [&](ncclComm_t comm) {
        return ncclAllReduce(input.data(), output.data(), input.count(), type, nccl_op(op), comm,
                             stream);
      });
      return;
    }
    run("ncclReduce", Collective::reduce, input, output, op, [&](ncclComm_t comm) {
      return ncclReduce(input.data(), output.data(), input.count(), type, nccl_op(op), root, comm,
                        stream);
    });
  }

  /// Makes one NCCL group of the transfers. `transfers` must not throw. It is called twice: with a
  /// ConnectionProbe, and then with an Exchange.
  template <class Transfers>
  void exchange(const Transfers& transfers) const {
    ConnectionProbe probe{pairs.connections};
    transfers(probe);
    manager.issue(
        pairs, "a group of ncclSend and ncclRecv",
        [&](ncclComm_t comm) noexcept {
          Exchange exchange(comm, stream);
          transfers(exchange);
          return exchange.finish();
        },
        probe.connects);
  }

  template <class Calls>
  void run(std::string_view what, Collective kind, ConstView input, ConstView output, Op op,
           const Calls& calls) const {
    std::uint64_t call = mix(mix(0, static_cast<int>(kind)), nccl_op(op));
    call = mix(mix(call, input.count()), static_cast<int>(input.dtype()));
    for (const ConstView view : {input, output})
      call = mix(call, buffers.slice_hash(view) != 0 ? 1 : 0);
    manager.issue(communicator, what, calls, communicator.connections.note_collective(call));
  }
};

}  // namespace meshard::detail
