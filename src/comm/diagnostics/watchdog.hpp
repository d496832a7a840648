#pragma once

#include <mpi.h>

#include <condition_variable>
#include <filesystem>
#include <functional>
#include <mutex>
#include <thread>

#include "comm/descriptors/members.hpp"
#include "comm/descriptors/mismatch.hpp"
#include "comm/diagnostics/abort.hpp"
#include "comm/diagnostics/hang_probe.hpp"
#include "comm/diagnostics/refusals.hpp"
#include "core/log.hpp"

namespace meshard::detail {

/// Who talks on the watch's communicator.
enum ControlTag : int { abort_tag, probe_tag, refusal_tag, timeline_tag };

/// Turns a wait that has come to nothing into an error that names the rank at fault.
/// Any thread may use it, but most of it calls MPI.
class Watchdog {
 public:
  /// Both outlive the watch, and may be filled in before it opens.
  Watchdog(const Topology& topology, const Log& log) : topology_(topology), log_(log) {}
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() { close(); }

  Trace& trace() { return trace_; }
  FlightRecorder& recorder() { return recorder_; }

  /// Until the context has communicators of its own, a timeout is looked into on the application's.
  void borrow(MPI_Comm comm);

  /// With `listen`, a thread answers for this rank while it
  /// is outside the library.
  void open(const std::shared_ptr<Endpoint>& endpoint, bool listen);

  /// From now on, the flight record is written into this folder whenever something goes wrong.
  void keep_record_in(const std::filesystem::path& folder);

  /// For the application's threads while they wait. Lets MPI progress, and throws peer_failed once
  /// a rank is ending the job.
  void look();

  /// Waits briefly until the other ranks have received this rank's notices.
  void flush_notices();

  /// Stops the thread and writes the flight record. Aborting still works afterwards.
  void close() noexcept;

  [[noreturn]] void abort(const std::exception& error) { abort_.abort(error); }
  [[noreturn]] void exit_at_once(const Error& error, bool may_call_mpi) noexcept {
    abort_.exit_at_once(error, may_call_mpi);
  }

  /// A rank that is refused a call says so, until it makes another on that group. So does one that
  /// ends its context alone.
  void announce_refusal(const Scope& scope, Refusals::Reach reach, std::string_view error);
  void withdraw_refusal(const Scope& scope);

  /// Throws peer_failed if the operation has waited a while for a rank that was refused its call.
  void check_refusals(const Operation& operation, Seconds waited, bool may_call_mpi) {
    // A rank may have left after doing its part, while the call still waits for a slower one.
    constexpr Seconds kTimeToFinish{0.5};
    if (waited >= kTimeToFinish) throw_if_refused(operation, waited, may_call_mpi);
  }

  /// Calls the roll, which takes up to a second or two. What the ranks answer is added to the
  /// cause's message, if it has one. `awaited` are those that it is known to wait for.
  [[nodiscard]] Error explain(const Error& cause, const Operation& operation,
                              std::optional<Seconds> timeout, const RankSet& awaited = {});

  /// A Disagreement with the files and subjects of its sides, or any other error as it is. Calls
  /// the roll only for a name that this rank has not seen.
  [[nodiscard]] Error with_sources(const Error& error, bool may_call_mpi);

  /// The error with this rank's last operations.
  [[nodiscard]] Error with_record(const Error& error);

  [[nodiscard]] std::string flight_record() const;

 private:
  StatusReport run_probe(const Fact& question,
                         const std::function<bool(const StatusReport&)>& has_enough);
  void throw_if_refused(const Operation& operation, Seconds waited, bool may_call_mpi);
  void poll_control_channels();
  void listen();
  void write_record() noexcept;

  const Topology& topology_;
  const Log& log_;
  Trace trace_;
  FlightRecorder recorder_{trace_};
  AbortProtocol abort_;

  std::mutex mutex_;  ///< Guards the rest.
  HangProbe probe_{recorder_};
  Refusals refusals_;
  std::filesystem::path record_file_;
  Clock::time_point last_look_;

  bool closed_ = false;
  std::condition_variable closing_;
  std::thread listener_;
};

}  // namespace meshard::detail
