#pragma once

#include "comm/transports/nccl/communicator_manager.hpp"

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

/// NCCL's operations among one set of ranks, on one stream. The views of a call must have the same
/// dtype. One thread at a time may use a communicator.
struct Link {
  CommunicatorManager& manager;
  NcclCommunicator& communicator;
  NcclCommunicator& pairs;  ///< For sends and receives.
  cudaStream_t stream;

  /// `own` is this rank's slice of `whole`.
  void all_gather(ConstView own, View whole) const {
    own = for_nccl(own);
    manager.issue(communicator, "ncclAllGather", [&] {
      return ncclAllGather(own.data(), whole.data(), own.count(), nccl_type(own.dtype()),
                           communicator.handle, stream);
    });
  }

  /// In place.
  void broadcast(View data, int root) const {
    data = for_nccl(data);
    manager.issue(communicator, "ncclBroadcast", [&] {
      return ncclBroadcast(data.data(), data.data(), data.count(), nccl_type(data.dtype()), root,
                           communicator.handle, stream);
    });
  }

  void reduce_scatter(ConstView whole, View own, Op op) const {
    own = for_nccl(own);
    manager.issue(communicator, "ncclReduceScatter", [&] {
      return ncclReduceScatter(whole.data(), own.data(), own.count(), nccl_type(own.dtype()),
                               nccl_op(op), communicator.handle, stream);
    });
  }

  /// Reduces into the root's output. If `root` is kNobody, this is an all-reduce.
  void reduce(ConstView input, View output, Op op, int root) const {
    input = for_nccl(input);
    const ncclDataType_t type = nccl_type(input.dtype());
    manager.issue(communicator, root == kNobody ? "ncclAllReduce" : "ncclReduce", [&] {
      return root == kNobody ? ncclAllReduce(input.data(), output.data(), input.count(), type,
                                             nccl_op(op), communicator.handle, stream)
                             : ncclReduce(input.data(), output.data(), input.count(), type,
                                          nccl_op(op), root, communicator.handle, stream);
    });
  }

  /// Calls transfers(Exchange&), which must not throw, inside one NCCL group.
  template <class Transfers>
  void exchange(const Transfers& transfers) const {
    manager.issue(pairs, "a group of ncclSend and ncclRecv", [&]() noexcept {
      Exchange exchange(pairs.handle, stream);
      transfers(exchange);
      return exchange.finish();
    });
  }
};

}  // namespace meshard::detail
