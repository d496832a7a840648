#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "comm/api/group_connection.hpp"

namespace meshard::detail {

/// The work of one request on a GPU, or of several that are launched together.
struct GpuWork {
  std::shared_ptr<DeviceEvent> done;
  std::optional<Error> error;  ///< If launching it has failed.
  /// Set once `done` has been recorded or the launch has failed. Storing it publishes `error`.
  std::atomic<bool> is_launched = false;
};

/// Runs all of a context's GPU requests on one dedicated stream. Any thread may use it.
///
/// A rank's NCCL operations run one after another, so an irecv that was launched at once would
/// block a later isend. Non-blocking sends and receives are therefore held back. They are later
/// launched together, in one ncclGroupStart/ncclGroupEnd for each meshard group.
class GpuRequests {
 public:
  GpuRequests(AnyDevice& device, FlightRecorder& recorder) : device_(device), recorder_(recorder) {}

  /// Calls `enqueue` with the requests' stream, which first waits for the work that is now on
  /// `after`.
  std::shared_ptr<GpuWork> start(DeviceStream& after,
                                 const std::function<void(DeviceStream&)>& enqueue);

  /// Launches the call, or holds it. Every GPU call goes through here, so that it is ordered
  /// against the held calls.
  void launch(const std::shared_ptr<GroupConnection>& group, const TrackedCall& call,
              DeviceStream& stream);

  /// Launches the held calls. An error is stored in their GpuWork.
  void launch_held() noexcept;

  /// Fails the held calls, which are never launched.
  void drop_held(const Error& cause) noexcept;

 private:
  struct HeldCalls {
    std::shared_ptr<GroupConnection> group;
    std::vector<TrackedCall> calls;
  };

  DeviceStream& stream_behind(DeviceStream& after);
  [[nodiscard]] bool must_start_before(const Members& collective) const;
  void hold(const std::shared_ptr<GroupConnection>& group, const TrackedCall& call);
  void finish_held(const std::optional<Error>& error) noexcept;

  AnyDevice& device_;
  FlightRecorder& recorder_;
  std::recursive_mutex mutex_;
  std::shared_ptr<DeviceStream> stream_;
  std::shared_ptr<DeviceEvent> before_;
  /// By the group's serial number, which gives all ranks one order of launching.
  std::map<std::uint64_t, HeldCalls> held_;
  std::shared_ptr<GpuWork> held_work_;
  std::uint64_t calls_held_ = 0;  ///< A running total, which launching does not reset.
  bool holds_a_send_ = false;
  std::set<int> held_sources_;  ///< The context ranks from which held calls receive.
  std::atomic<bool> holds_any_ = false;
};

}  // namespace meshard::detail
