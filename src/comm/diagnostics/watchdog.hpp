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

/// The tags on the endpoint's control communicator.
enum ControlTag : int { abort_tag, probe_tag, refusal_tag, timeline_tag };

/// Turns a stalled wait into an error that names the rank at fault. It owns a context's trace,
/// flight recorder, hang probe, refusal notices and abort protocol. Any thread may use it, but most
/// methods call MPI, and so need a thread that may do that.
class Watchdog {
 public:
  /// `topology` and `log` must outlive the watchdog. They may be filled in later, before `open`.
  Watchdog(const Topology& topology, const Log& log) : topology_(topology), log_(log) {}
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() { close(); }

  Trace& trace() { return trace_; }
  FlightRecorder& recorder() { return recorder_; }

  /// Runs hang probes on the application's communicator, until `open` provides the context's own.
  void use_application_comm(MPI_Comm comm);

  /// With `listen`, a thread answers hang probes while the application is outside meshard.
  void open(const std::shared_ptr<Endpoint>& endpoint, bool listen);

  /// Starts to send and read notices of refused calls and failed contexts, and to read those of
  /// aborts. Notices that arrived earlier have waited in MPI, and are not lost.
  void open_notices(const std::shared_ptr<Endpoint>& endpoint);

  /// From now on, the flight record is written into this folder whenever something goes wrong.
  void keep_record_in(const std::filesystem::path& folder);

  /// The application's threads call this while they wait. It lets MPI progress and answers hang
  /// probes. It throws peer_failed once a rank is ending the job, or has failed the context.
  void poll();

  /// Waits briefly until the other ranks have received this rank's notices.
  void flush_notices();

  /// Stops the listener thread and writes the flight record. Aborting still works afterwards.
  void close() noexcept;

  [[noreturn]] void abort(const std::exception& error) { abort_.abort(error); }
  [[noreturn]] void exit_at_once(const Error& error, bool may_call_mpi) noexcept {
    abort_.exit_at_once(error, may_call_mpi);
  }

  /// Tells the scope's other ranks that this rank's call was refused, or that this rank is leaving
  /// the context. A refusal stands until this rank withdraws it, at its next call on the group.
  /// `peers` are the context ranks at the other ends of a point-to-point call.
  void announce_refusal(const Scope& scope, Refusals::Reach reach, std::string_view error,
                        const std::vector<int>& peers = {});
  void withdraw_refusal(const Scope& scope);

  /// Throws peer_failed if the operation has waited a while for a rank that has announced a
  /// refusal.
  void check_refusals(const Operation& operation, Seconds waited, bool may_call_mpi) {
    // A rank may have left after doing its part, while the call still waits for a slower one.
    constexpr Seconds kTimeToFinish{0.5};
    if (waited >= kTimeToFinish) throw_if_refused(operation, waited, may_call_mpi);
  }

  /// Runs a hang probe, which takes up to about two seconds, and returns `cause` with the diagnosis
  /// added to its message. `awaited` are the ranks that the operation is known to wait for.
  [[nodiscard]] Error explain(const Error& cause, const Operation& operation,
                              std::optional<Seconds> timeout, const RankSet& awaited = {});

  /// Adds the names of both sides' source files and subjects to a CallMismatch, and returns any
  /// other error unchanged. It runs a hang probe only for a name that this rank has not recorded.
  [[nodiscard]] Error with_source_names(const Error& error, bool may_call_mpi);

  /// Adds this rank's last operations to the error, and writes the flight record's file.
  [[nodiscard]] Error with_record(const Error& error);

  [[nodiscard]] std::string flight_record() const;

 private:
  StatusReport run_probe(const Fact& question,
                         const std::function<bool(const StatusReport&)>& has_enough);
  void throw_if_refused(const Operation& operation, Seconds waited, bool may_call_mpi);
  void throw_if_context_failed() const;
  void poll_control_channels();
  void listen();
  void write_record() noexcept;

  const Topology& topology_;
  const Log& log_;
  Trace trace_;
  FlightRecorder recorder_{trace_};
  AbortProtocol abort_;

  std::mutex mutex_;  ///< Guards the members below.
  HangProbe probe_{recorder_};
  Refusals refusals_;
  std::filesystem::path record_file_;
  Clock::time_point last_poll_;

  bool closed_ = false;
  std::condition_variable closing_;
  std::thread listener_;
};

}  // namespace meshard::detail
