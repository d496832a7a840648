#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <utility>

#include "comm/algorithms/backend.hpp"
#include "comm/api/pending_operation.hpp"
#include "comm/bootstrap/bootstrap.hpp"
#include "comm/descriptors/arguments.hpp"
#include "comm/descriptors/members.hpp"
#include "comm/descriptors/starts_pool.hpp"
#include "core/single_user.hpp"

namespace meshard::detail {

class Runtime;

/// A group behind its public handle. The runtime owns it, so that no destructor of a handle has
/// to communicate.
class GroupState {
 public:
  /// The ranks of `comm` are the members in order.
  GroupState(Runtime& runtime, Members members, Scope& scope, MPI_Comm comm);

  /// Collective. Apart from the constructor, because MPI may still write to a group that failed
  /// to connect.
  void connect();
  [[nodiscard]] bool connected() const { return connected_; }
  void close(Device device, bool together) noexcept;

  [[nodiscard]] const Members& members() const { return members_; }
  [[nodiscard]] Runtime& runtime() const { return runtime_; }

  [[nodiscard]] Counters counters() const { return scope_.counters.counters(); }
  [[nodiscard]] Lateness lateness();

  /// The error that has left the ranks out of step, if any.
  [[nodiscard]] const Error* failure() const;

  /// Both throw once the group has failed or the context has ended. Allocating needs the
  /// runtime's set-up turn.
  Bootstrap& bootstrap();
  Backend& backend(Device device);

  /// Collective, at the context's end. Finds what no call has seen: a rank that only sends
  /// compares late, and a message may have had no receiver. The group has then failed.
  void compare_calls();

  /// The front door: every collective is checked, numbered and recorded here, then launched.
  /// Without a stream, it is done on return.
  void submit(const Call& call, const CallSite& site, DeviceStream* stream,
              const UnevenCounts& counts = {});
  void submit(TrackedCall&& call, DeviceStream* stream, const UnevenCounts& counts = {});

  /// Tells the members, who may be waiting, that this rank's call was refused.
  void announce_refusal(const Error& error, bool pairwise = false);
  /// Any later call on the group does this.
  void withdraw_refusal();

  /// Makes room for this many pending calls with uneven slices, on host streams.
  void reserve_uneven(std::size_t calls) { enqueued_starts_.reserve(calls); }

  /// A group has one errand at a time. The context's end finishes it.
  void set_pending_operation(std::shared_ptr<PendingOperation> operation) {
    pending_operation_ = std::move(operation);
  }
  void finish_pending_operation() {
    if (pending_operation_) std::exchange(pending_operation_, {})->finish();
  }
  void finish_pending_operation_alone() noexcept {
    if (pending_operation_) std::exchange(pending_operation_, {})->finish_alone();
  }

 private:
  /// A group's calls on one device.
  struct Calls {
    std::unique_ptr<Backend> backend;
    std::uint64_t made = 0;
  };

  Calls& call_kind(Device device) { return calls_[static_cast<std::size_t>(device)]; }
  void check_usable() const;
  void submit_alone(TrackedCall& call, DeviceStream* stream, const UnevenCounts& counts);
  [[noreturn]] void refuse_two_threads();
  DeviceStream& check_call(TrackedCall& call, DeviceStream* stream, const UnevenCounts& counts);
  [[noreturn]] void refuse_call(TrackedCall& call, const Error& error);
  void launch_on_gpu(const TrackedCall& call, DeviceStream& stream);
  std::uint16_t hash_of_file(const Caller& caller);
  void log(const TrackedCall& call, const DeviceStream& stream) const;
  void check_places(const TrackedCall& call, const DeviceStream& stream) const;

  Runtime& runtime_;
  Members members_;
  Scope& scope_;
  Bootstrap bootstrap_;
  std::array<Calls, 2> calls_;
  std::vector<std::size_t> starts_;  ///< Of the last call's uneven slices.
  StartsPool enqueued_starts_;
  std::uint64_t balance_ = 0;  ///< The sum of Call::balance over this rank's calls.
  std::optional<Error> failed_comparison_;
  std::pair<const char*, std::uint16_t> last_file_{};  ///< With its hash.
  SingleUser user_;
  Error race_error_;  ///< Made in advance, since two threads need it at once.
  std::atomic<bool> race_is_announced_ = false;
  std::shared_ptr<PendingOperation> pending_operation_;
  bool connected_ = false;
  bool stands_refused_ = false;
};

}  // namespace meshard::detail
