#pragma once

#include <array>
#include <memory>
#include <span>

#include "comm/algorithms/backend.hpp"
#include "comm/algorithms/services.hpp"

namespace meshard::detail {

class CallLedger;

/// A group's resources: its MPI tags, its bootstrap and a backend for each device. The GroupState
/// owns it together with each enqueued call, so it outlives the last handle while calls are
/// pending. One thread at a time may launch calls. Destroying it is local, and may happen on any
/// thread.
struct GroupConnection {
  struct OnDevice {
    std::unique_ptr<Backend> backend;
    std::uint64_t collectives = 0;  ///< How many this rank has issued.
  };

  GroupConnection(const RankServices& rank, CallLedger& context_ledger,
                  std::shared_ptr<const Members> group_members,
                  std::shared_ptr<GroupChannel> group_channel, std::shared_ptr<Scope> group_scope);
  GroupConnection(const GroupConnection&) = delete;
  GroupConnection& operator=(const GroupConnection&) = delete;
  ~GroupConnection();

  OnDevice& on(Device device) { return devices[static_cast<std::size_t>(device)]; }
  [[nodiscard]] const OnDevice& on(Device device) const {
    return devices[static_cast<std::size_t>(device)];
  }

  /// The error that has left the members out of step, if any. It does not include a failure of the
  /// GPU, which belongs to the whole context.
  [[nodiscard]] const Error* failure() const;

  /// With MESHARD_CHECK, this first waits to compare the calls with those of the other ranks.
  void launch_on_gpu(std::span<const TrackedCall> calls, DeviceStream& stream);

  const RankServices& services;
  CallLedger& ledger;
  std::shared_ptr<const Members> members;
  std::shared_ptr<GroupChannel> channel;
  std::shared_ptr<Scope> scope;
  SetupWaits waits;
  Bootstrap bootstrap;
  std::array<OnDevice, 2> devices;
  std::uint64_t duplicates = 0;  ///< How many were made of it, for their default names.
  std::uint64_t balance = 0;     ///< The sum of Call::balance over this rank's calls.

 private:
  std::optional<Error> failed_check_;
  std::atomic<bool> check_has_failed_ = false;  ///< Publishes `failed_check_` to other threads.
};

}  // namespace meshard::detail
