#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include "comm/algorithms/host/host_backend.hpp"
#include "comm/api/communicator.hpp"
#include "comm/api/group_connection.hpp"
#include "comm/api/rank_state.hpp"
#include "comm/descriptors/starts_pool.hpp"
#include "core/single_user.hpp"

namespace meshard::detail {

class GroupRegistry;

/// The state behind a Group handle, and the one entry point of all its calls. One thread at a time
/// may make calls; two at once fail the group. The group's name, members, timeout and counters may
/// be read from any thread.
class GroupState final : public Communicator {
 public:
  static GroupState& of(const Group& group) {
    return static_cast<GroupState&>(Access::state(group));
  }

  /// Both `rank` and `registry` belong to the context, which `rank` keeps alive.
  GroupState(std::shared_ptr<RankState> rank, GroupRegistry& registry,
             std::shared_ptr<GroupConnection> connection);
  ~GroupState() override;

  /// Sets what a handle keeps alive: this group, or the MeshGroups that holds it.
  void set_owner(std::weak_ptr<void> owner) { owner_ = std::move(owner); }

  /// Replaces the connection. This is for a mesh's group that some members have dropped, and that
  /// all members now make again. Handles that this rank has kept then name the new group.
  void reconnect(std::shared_ptr<GroupConnection> connection);
  /// Frees the group's resources at the context's end.
  void disconnect() { connection_.reset(); }

  [[nodiscard]] const Members& members() const override { return *members_; }
  [[nodiscard]] RankState& environment() const override { return *rank_; }
  [[nodiscard]] std::shared_ptr<Communicator> share() override { return {owner_.lock(), this}; }
  [[nodiscard]] Seconds timeout() const override { return scope()->timeout; }
  Bootstrap& bootstrap() override;
  void submit(const Call& call, const CallSite& site, DeviceStream* stream,
              const UnevenCounts& counts) override;
  std::shared_ptr<Allocation> allocate(Device device, const AllocationRequest& request) override;
  std::shared_ptr<Allocation> allocate_node_copy(Device device, std::size_t count,
                                                 DType dtype) override;
  void prepare(Device device, SumOrder order, DType dtype) override;
  void connect_neighbors(Device device, const NeighborPattern& pattern) override {
    backend(device).connect_neighbors(pattern);
  }
  void reserve_uneven(std::size_t calls) override { enqueued_starts_.reserve(calls); }
  void announce_refusal(const Error& error) override {
    announce_refusal(error, Refusals::Reach::collectives, {});
  }
  /// Tells the other members that this rank makes no more calls on the group, so that
  /// one of theirs fails at once, and not at its timeout.
  void announce_departure(const std::string& reason) {
    announce_refusal({ErrorCode::cancelled, reason}, Refusals::Reach::departed, {});
  }
  void announce_refusal_to(const Error& error, std::span<const Neighbor> neighbors) override;
  void withdraw_refusal() override;
  void set_pending_operation(std::shared_ptr<PendingOperation> operation) override {
    pending_operation_ = std::move(operation);
  }
  void finish_pending_operation() override {
    if (pending_operation_) std::exchange(pending_operation_, {})->finish();
  }
  void finish_pending_operation_alone() noexcept {
    if (pending_operation_) std::exchange(pending_operation_, {})->finish_alone();
  }

  /// The same as `submit`, but fills in `call` instead of copying it. The copy would slow short
  /// calls.
  [[gnu::noinline]] void submit_in_place(TrackedCall& call, DeviceStream* stream,
                                         const UnevenCounts& counts);

  /// The same for a blocking call on host memory in a context without a
  /// GPU. `make_call` returns its TrackedCall.
  template <class MakeCall>
  void run_on_host(const Caller& caller, const UnevenCounts& counts, const MakeCall& make_call);

  /// Throws the error as the refusal of the call, which the other members then do not wait for.
  [[noreturn, gnu::noinline]] void refuse_call(TrackedCall& call, const Error& error);

  /// Throws unless the group can run a call that it has captured.
  void check_can_replay(const TrackedCall& call) const;
  /// Numbers, counts and records that call for a launch of its graph, which the caller then makes.
  Backend& replay(TrackedCall& call, std::uint64_t more_calls, std::uint64_t more_bytes);

  [[nodiscard]] GroupRegistry& registry() const { return registry_; }
  std::uint64_t count_duplicate() { return ++connection_->duplicates; }
  [[nodiscard]] std::uint64_t serial() const { return serial_; }
  /// Any thread may call it.
  [[nodiscard]] std::shared_ptr<Scope> scope() const;

  /// The error that has left the ranks out of step, if any.
  [[nodiscard]] const Error* failure() const;

 private:
  void check_usable() const;
  Backend& backend(Device device);
  void check_and_launch(TrackedCall& call, DeviceStream* stream, const UnevenCounts& counts);
  [[nodiscard]] HostBackend& host_backend() const {
    return static_cast<HostBackend&>(*connection_->on(Device::host).backend);
  }
  void sign_and_number(TrackedCall& call, std::uint16_t file);
  void number(TrackedCall& call);
  /// Enters the call in the flight recorder, the counters and the log.
  [[gnu::noinline]] Record& enter(TrackedCall& call, const DeviceStream& stream);
  DeviceStream& check_call(TrackedCall& call, DeviceStream* stream, const UnevenCounts& counts);
  void check_places(const Call& call, const DeviceStream& stream) const;
  [[noreturn, gnu::noinline]] void refuse_two_threads();
  void announce_refusal(const Error& error, Refusals::Reach reach, const std::vector<int>& peers);
  std::uint16_t hash_of_file(const Caller& caller);
  [[gnu::noinline]] void log(const TrackedCall& call, const DeviceStream& stream) const;

  std::shared_ptr<RankState> rank_;
  GroupRegistry& registry_;
  std::weak_ptr<void> owner_;
  std::shared_ptr<const Members> members_;
  std::shared_ptr<GroupConnection> connection_;  ///< Null once the context has ended.
  std::atomic<std::uint64_t> serial_;
  mutable SpinLock scope_lock_;
  std::shared_ptr<Scope> scope_;
  std::vector<std::size_t> starts_;  ///< The offsets of the last call's uneven slices.
  StartsPool enqueued_starts_;
  std::pair<const char*, std::uint16_t> last_file_{};  ///< The last caller's file, and its hash.
  SingleUser single_user_;
  Error race_error_;  ///< Made in advance, since both racing threads throw it at once.
  std::atomic<bool> race_is_announced_ = false;
  std::shared_ptr<PendingOperation> pending_operation_;
  bool refusal_is_announced_ = false;
};

// The steps of check_and_launch. No atomic operation or opaque call lies between making the
// descriptor and choosing its algorithm, so the compiler knows the collective throughout.
template <class MakeCall>
void GroupState::run_on_host(const Caller& caller, const UnevenCounts& counts,
                             const MakeCall& make_call) {
  const auto body = [&] {
    check_usable();
    const std::uint16_t file = hash_of_file(caller);
    TrackedCall call = make_call();
    call.hints.is_blocking = true;
    const Collective collective = call.collective;
    try {
      check_arguments(call, counts, starts_, members_->self, members_->size());
    } catch (const Error& error) {
      refuse_call(call, error);
    }
    // No change, but the compiler must assume that a check of an unusual view has made one.
    call.collective = collective;
    if (counts.of_input.empty() && !has_pair_counts(collective)) call.input_starts = nullptr;
    if (counts.of_output.empty() && !has_pair_counts(collective)) call.output_starts = nullptr;
    if (collective != Collective::all_to_all) call.swaps_in_place = false;
    call.site.subject = {};
    sign_and_number(call, file);
    DeviceStream& stream = rank_->host_device().caller_stream();
    const auto enter_call = [&]() -> Record& {
      if (refusal_is_announced_) withdraw_refusal();
      return enter(call, stream);
    };
    if (!host_backend().run_straight(call, enter_call)) host_backend().launch({&call, 1}, stream);
  };
  single_user_.run(body, [this] { refuse_two_threads(); });
}

}  // namespace meshard::detail
