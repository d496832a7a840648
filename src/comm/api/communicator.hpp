#pragma once

#include <memory>

#include "comm/api/environment.hpp"
#include "comm/api/pending_operation.hpp"
#include "comm/bootstrap/bootstrap.hpp"
#include "comm/descriptors/allocation_request.hpp"
#include "comm/descriptors/arguments.hpp"
#include "comm/descriptors/members.hpp"
#include "core/access.hpp"
#include "meshard/group.hpp"

namespace meshard::detail {

/// The interface through which tensors, checkpoints and FSDP use a group. Get it with
/// `Access::state(group)`; GroupState implements it. The reference is valid while a handle to the
/// group, or to its mesh, lives. One thread at a time may make calls on it.
class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  [[nodiscard]] virtual const Members& members() const = 0;
  [[nodiscard]] virtual Environment& environment() const = 0;

  /// Both return a reference that keeps the group alive.
  [[nodiscard]] virtual std::shared_ptr<Communicator> share() = 0;
  [[nodiscard]] Group handle() { return Access::make<Group>(share()); }

  [[nodiscard]] virtual Seconds timeout() const = 0;

  /// For votes and other set-up traffic. Like every method below that communicates, this throws
  /// once the group has failed or the context has ended.
  virtual Bootstrap& bootstrap() = 0;

  /// Checks, numbers, records and launches a call. Without a stream, it is done on return.
  virtual void submit(const Call& call, const CallSite& site, DeviceStream* stream,
                      const UnevenCounts& counts) = 0;
  void submit(const Call& call, const CallSite& site, DeviceStream* stream) {
    submit(call, site, stream, {});
  }

  // These four are collective, and need the set-up lock. Backend describes them.
  virtual std::shared_ptr<Allocation> allocate(Device device, const AllocationRequest& request) = 0;
  virtual std::shared_ptr<Allocation> allocate_node_copy(Device device, std::size_t count,
                                                         DType dtype) = 0;
  virtual void prepare(Device device, SumOrder order, DType dtype) = 0;
  virtual void connect_neighbors(Device device, const NeighborPattern& pattern) = 0;

  /// Makes room for this many pending calls with uneven slices on host streams.
  virtual void reserve_uneven(std::size_t calls) = 0;

  /// Tells the other members that this rank's collective call was refused, so that they do not wait
  /// for it until their timeout.
  virtual void announce_refusal(const Error& error) = 0;
  /// The same for a neighbor_exchange, and these members.
  virtual void announce_refusal_to(const Error& error, std::span<const Neighbor> neighbors) = 0;
  /// Withdraws that announcement. Any later call on the group does so too.
  virtual void withdraw_refusal() = 0;

  /// A group has at most one pending operation, such as a background save. The context's end
  /// finishes it if nothing else has.
  virtual void set_pending_operation(std::shared_ptr<PendingOperation> operation) = 0;
  virtual void finish_pending_operation() = 0;
};

}  // namespace meshard::detail
