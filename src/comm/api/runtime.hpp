#pragma once

#include <mpi.h>

#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "comm/algorithms/gpu/gpu_context.hpp"
#include "comm/algorithms/inter_node/scratch_pool.hpp"
#include "comm/api/group_state.hpp"
#include "comm/api/setup_lock.hpp"
#include "comm/descriptors/members.hpp"
#include "comm/diagnostics/setup_wait.hpp"
#include "comm/diagnostics/timeline.hpp"
#include "comm/diagnostics/watchdog.hpp"
#include "comm/transports/shm/single_copy.hpp"
#include "comm/transports/shm/windows.hpp"
#include "core/log.hpp"
#include "device/host/host_device.hpp"
#include "meshard/context_options.hpp"

namespace meshard::detail {

/// A context's state, and the owner of all its MPI objects: freeing those is collective, so it
/// happens at one point that all ranks reach. Handles keep the object alive, but not running.
class Runtime : public std::enable_shared_from_this<Runtime> {
 public:
  /// Collective over `comm`.
  static std::shared_ptr<Runtime> start(MPI_Comm comm, const ContextOptions& options,
                                        bool owns_mpi);

  [[nodiscard]] const ContextOptions& settings() const { return settings_; }
  [[nodiscard]] const Topology& topology() const { return topology_; }
  [[nodiscard]] const Log& log() const { return log_; }
  [[nodiscard]] bool mpi_from_any_thread() const { return mpi_from_any_thread_; }
  HostDevice& host() { return host_; }
  /// Null for a context on the host.
  GpuContext* gpu() { return gpu_.get(); }
  /// By default the context's own. Throws if it has no such device.
  AnyDevice& device(std::optional<Device> kind = {});
  Engine& engine() { return host_.engine(); }
  Watchdog& watchdog() { return watchdog_; }
  Trace& trace() { return watchdog_.trace(); }
  Waiter waiter(Scope& scope) { return {engine(), watchdog_, scope, settings_.timeout}; }
  Windows& windows() { return windows_; }
  [[nodiscard]] const SingleCopy& single_copy() const { return single_copy_; }
  ScratchPool& scratch() { return scratch_; }
  GroupState& world() { return *world_; }

  /// Refuses a view that does not lie where it says, or lies on a device that the context lacks.
  void check_place(ConstView view, std::string_view role);

  [[nodiscard]] bool has_ended() const { return ended_; }
  void check_running() const;
  [[nodiscard]] SetupLock lock_setup() { return SetupLock(setup_mutex_); }

  /// Finds a group of a mesh, or makes it, which is collective over `ranks`.
  GroupState& group(const std::string& mesh, const std::string& name, std::vector<int> ranks);
  Group handle(GroupState& group);
  std::vector<Group> groups();

  /// Takes over a new communicator, to free it at the end.
  MPI_Comm keep(MPI_Comm comm);

  /// The handle for an owner of pending work, who keeps the runtime alive and whose destructor
  /// waits. If an exception unwinds the last copy, or a group has failed, the runtime takes the
  /// owner over, until release_retired or the end.
  template <class Owner>
  std::shared_ptr<Owner> handle_that_retires(std::shared_ptr<Owner> owner) {
    return {owner.get(), [this, owner](Owner* /*same*/) mutable {
              if (std::uncaught_exceptions() > 0 || may_wait_in_vain()) retire(owner);
              owner.reset();
            }};
  }
  void release_retired();

  /// Finishes pending work and waits for all ranks to do so. Throws if one stays away, or if a
  /// collective has failed: an enqueued one's error may not have reached anyone yet.
  void finish_or_throw();

  /// Ends the runtime, and MPI if it is ours. While unwinding, it does not communicate.
  void close() noexcept;

  [[noreturn]] void abort(const std::exception& error);

 private:
  void connect(MPI_Comm comm, const ContextOptions& options);
  std::exception_ptr read_settings(const ContextOptions& options);
  void report_unknown_variables();
  void start_watchdog();
  void check_progress_mode() const;
  void watch_finalize();
  void retire(std::shared_ptr<void> owner);
  /// After a failure, the peers of pending work may never come.
  bool may_wait_in_vain();
  void drain();
  void finish();
  void finish_with_all();
  void keep_failure_of(const std::function<void()>& last_step);
  [[nodiscard]] const Error* failure() const;
  /// Says whether all ranks came to the end.
  bool end(bool communicate) noexcept;

  ContextOptions settings_;
  Topology topology_;
  Log log_;
  Watchdog watchdog_{topology_, log_};
  HostDevice host_;
  std::unique_ptr<GpuContext> gpu_;
  Windows windows_;
  SingleCopy single_copy_;
  ScratchPool scratch_;
  std::unique_ptr<Bootstrap> bootstrap_;
  std::unique_ptr<Timeline> timeline_;  ///< Null without a trace.
  std::vector<MPI_Comm> communicators_;
  MPI_Comm parent_ = MPI_COMM_NULL;
  std::recursive_mutex setup_mutex_;
  std::mutex groups_mutex_;  ///< Looking a group up is no set-up, so any thread may.
  std::map<std::string, GroupState> groups_;
  std::mutex retired_mutex_;
  std::vector<std::shared_ptr<void>> retired_;
  std::optional<Error> group_making_failure_;
  std::optional<Error> ending_failure_;
  GroupState* world_ = nullptr;
  int finalize_key_ = MPI_KEYVAL_INVALID;
  int exceptions_at_birth_ = std::uncaught_exceptions();
  bool mpi_from_any_thread_ = false;
  bool owns_mpi_ = false;
  bool came_to_the_end_ = false;
  bool failure_was_thrown_ = false;
  bool all_finished_ = false;
  bool none_failed_ = false;
  bool ended_ = false;
};

}  // namespace meshard::detail
