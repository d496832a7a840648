#include "comm/diagnostics/watchdog.hpp"

#include <algorithm>

#include "comm/bootstrap/communicators.hpp"
#include "comm/descriptors/mismatch.hpp"
#include "comm/diagnostics/diagnosis.hpp"
#include "comm/diagnostics/output_files.hpp"
#include "core/quiet_thread.hpp"

namespace meshard::detail {
namespace {

constexpr std::chrono::milliseconds kControlPollInterval{2};
constexpr std::chrono::milliseconds kIdleListenerInterval{100};
constexpr Seconds kTimeToTryAgain{2.0};
// A rank that has departed still completes the messages that it has started.
constexpr Seconds kTimeForLastMessages{10.0};
constexpr Seconds kLongestFlush{0.25};
constexpr std::size_t kOperationsInAMessage = 8;

std::optional<Operation> last_with_all(const FlightRecorder& recorder, const Scope& scope) {
  const std::vector<Entry> entries = recorder.snapshot().entries;
  const auto found = std::find_if(entries.rbegin(), entries.rend(), [&](const Entry& entry) {
    return entry.operation.scope.get() == &scope && entry.stage == Stage::done &&
           entry.operation.needs_all();
  });
  return found != entries.rend() ? std::optional(found->operation) : std::nullopt;
}

std::string_view name_on(const StatusReport& report, NameKey key) {
  for (const auto& [fact, ranks] : report.facts()) {
    if (fact.kind == Fact::Kind::name && fact.number == key) return fact.text;
  }
  return {};
}

}  // namespace

void Watchdog::use_application_comm(MPI_Comm comm) {
  const std::lock_guard lock(mutex_);
  // The application is unlikely to use this tag.
  probe_.open(std::make_shared<Endpoint>(comm, comm), highest_tag() - 1913);
}

void Watchdog::open(const std::shared_ptr<Endpoint>& endpoint, bool listen) {
  abort_.open(endpoint, abort_tag, topology_.describe_self());
  const std::lock_guard lock(mutex_);
  probe_.open(endpoint, probe_tag);
  if (listen && probe_.size() > 1) {
    listener_ = start_quiet_thread("meshard-listen", [this] { this->listen(); });
  }
}

void Watchdog::open_notices(const std::shared_ptr<Endpoint>& endpoint) {
  abort_.start_reading();
  const std::lock_guard lock(mutex_);
  refusals_.open(endpoint, refusal_tag);
}

void Watchdog::keep_record_in(const std::filesystem::path& folder) {
  const std::lock_guard lock(mutex_);
  record_file_ = claim_record_file(folder);
}

void Watchdog::poll() {
  abort_.throw_if_aborting();
  // One waiting thread is enough, so the others do not queue up here.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;
  if (Clock::now() - last_poll_ >= kControlPollInterval) {
    poll_control_channels();
    Endpoint::poll_released();
  }
  throw_if_context_failed();
}

void Watchdog::throw_if_context_failed() const {
  if (const std::optional<Refusals::Notice>& notice = refusals_.context_failure()) {
    fail(ErrorCode::peer_failed, "{}{} has failed the context: {}",
         describe_with_hosts(RankSet::only(notice->rank), topology_), topology_.context_suffix(),
         notice->error);
  }
}

void Watchdog::poll_control_channels() {
  refusals_.poll();
  // A probe means that the job may be killed soon, and this rank may be the one that hangs.
  if (probe_.poll()) write_record();
  last_poll_ = Clock::now();
}

void Watchdog::listen() {
  std::unique_lock lock(mutex_);
  try {
    while (!closing_.wait_for(lock,
                              probe_.is_active() ? kControlPollInterval : kIdleListenerInterval,
                              [this] { return closed_; })) {
      poll_control_channels();
    }
  } catch (const std::exception& error) {
    log_.write(LogLevel::warn, "this rank no longer answers hang probes: {}", error.what());
  }
}

void Watchdog::flush_notices() {
  for (Deadline deadline(kLongestFlush); !deadline.expired();
       std::this_thread::sleep_for(std::chrono::microseconds(200))) {
    const std::lock_guard lock(mutex_);
    poll_control_channels();
    if (!refusals_.has_unreceived()) return;
  }
}

void Watchdog::close() noexcept {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(closed_, true)) return;
    write_record();
    probe_.close();
    refusals_.close();
  }
  closing_.notify_one();
  if (listener_.joinable()) listener_.join();
}

void Watchdog::announce_refusal(const Scope& scope, Refusals::Reach reach, std::string_view error,
                                const std::vector<int>& peers) {
  const std::lock_guard lock(mutex_);
  // Frees the messages of earlier refusals.
  refusals_.poll();
  refusals_.announce(scope, recorder_.issued(scope.id), reach, error, peers);
}

void Watchdog::withdraw_refusal(const Scope& scope) {
  const std::lock_guard lock(mutex_);
  refusals_.withdraw(scope);
}

void Watchdog::throw_if_refused(const Operation& operation, Seconds waited, bool may_call_mpi) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;
  const Refusals::Notice* notice = refusals_.blocking_notice(operation);
  if (notice == nullptr) return;
  std::string_view event = "was refused its call, and has not made another";
  if (notice->reach == Refusals::Reach::everything) {
    event = "has ended its context after an error";
  } else if (notice->reach == Refusals::Reach::cancelled) {
    event = "has left the group";
  } else if (notice->reach == Refusals::Reach::departed) {
    if (operation.is_pairwise() && waited < kTimeForLastMessages) return;
    event = "will not come to this call";
  } else if (waited < kTimeToTryAgain) {
    return;
  }
  if (may_call_mpi && !closed_) refusals_.pass_on(operation.scope->ranks, *notice);
  fail(ErrorCode::peer_failed, "{} {}: {}",
       describe_with_hosts(RankSet::only(notice->rank), topology_), event, notice->error);
}

StatusReport Watchdog::run_probe(const Fact& question,
                                 const std::function<bool(const StatusReport&)>& has_enough) {
  std::unique_lock lock(mutex_);

  poll_control_channels();
  for (Deadline deadline(probe_.window());;) {
    probe_.ask(question);
    poll_control_channels();
    // NCCL's error from the failing rank's abort can overtake that rank's message.
    throw_if_context_failed();
    const StatusReport& report = probe_.report();
    // The poll may have started a new epoch, whose report does not hold the question yet.
    if (!report.ranks_of(question).empty() && (has_enough(report) || deadline.expired()))
      return report;
    lock.unlock();
    // Stop if another rank is ending the job. That rank has a diagnosis already, and the ranks that
    // it has ended would look as if they were missing.
    abort_.throw_if_aborting();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lock.lock();
  }
}

Error Watchdog::explain(const Error& cause, const Operation& operation,
                        std::optional<Seconds> timeout, const RankSet& awaited) {
  const int size = probe_.size();
  const StatusReport report =
      run_probe(Fact::about(operation, Fact::Kind::asks_for_call), [&](const StatusReport& so_far) {
        const RankSet answered = so_far.ranks_of(Fact::about(operation, Fact::Kind::arrived)) |
                                 so_far.ranks_of(Fact::about(operation, Fact::Kind::behind));
        return answered.size() == size;
      });
  const Diagnosis diagnosis =
      diagnose(report,
               {.operation = operation,
                .awaited = awaited,
                .last_with_all = last_with_all(recorder_, *operation.scope),
                .within = timeout ? fmt::format(" within {} s", timeout->count()) : ""},
               topology_, size);
  std::string_view advice;
  if (cause.code() == ErrorCode::timeout && !diagnosis.is_mismatch) {
    advice = operation.is_pairwise() ? "; a send may wait for its recv, so ranks that send to each "
                                       "other use exchange, and MESHARD_TIMEOUT or "
                                       "Group::set_timeout sets the limit"
                                     : "; MESHARD_TIMEOUT or Group::set_timeout sets the limit";
  }
  return with_record(
      {diagnosis.is_mismatch ? ErrorCode::mismatch : cause.code(),
       fmt::format("{}{}{}{}\nWhere the ranks are:{}", cause.what(),
                   *cause.what() != '\0' ? ": " : "", diagnosis.verdict, advice, diagnosis.table)});
}

Error Watchdog::with_source_names(const Error& error, bool may_call_mpi) {
  const auto* disagreement = dynamic_cast<const CallMismatch*>(&error);
  if (disagreement == nullptr) return error;
  const std::vector<Entry> entries = recorder_.snapshot().entries;
  ErrorCode code = error.code();
  const auto named = [&](NameKey key) {
    std::string name(name_among(entries, key));
    if (!name.empty() || !may_call_mpi) return name;
    try {
      const StatusReport report =
          run_probe({.kind = Fact::Kind::asks_for_name, .number = key},
                    [&](const StatusReport& so_far) { return !name_on(so_far, key).empty(); });
      name = name_on(report, key);
    } catch (const Error& interruption) {
      // The rank that is ending the job has the names. With peer_failed, this rank loses the
      // election of the rank that prints.
      if (interruption.code() == ErrorCode::peer_failed) code = ErrorCode::peer_failed;
    }
    return name;
  };
  const std::string message = disagreement->describe(named);
  return {code, message};
}

Error Watchdog::with_record(const Error& error) {
  if (!error.flight_record().empty()) return error;
  {
    const std::lock_guard lock(mutex_);
    write_record();
  }
  const std::vector<Entry> entries = recorder_.snapshot().entries;
  // With many calls enqueued, the oldest pending one matters, and is not among the last.
  const Entry* pending = oldest_pending(entries);
  const std::size_t end = pending != nullptr
                              ? std::min<std::size_t>(pending - entries.data() + 3, entries.size())
                              : entries.size();
  const std::size_t count = std::min(end, kOperationsInAMessage);
  return {error.code(),
          fmt::format("{}\nThe last operations of {}:{}", error.what(), topology_.describe_self(),
                      list_entries(std::span(entries).subspan(end - count, count))),
          flight_record()};
}

std::string Watchdog::flight_record() const {
  const FlightRecorder::Snapshot snapshot = recorder_.snapshot();
  return fmt::format("The last {} of the {} operations of {}:{}\n", snapshot.entries.size(),
                     snapshot.total, describe_with_hosts(RankSet::only(topology_.rank), topology_),
                     list_entries(snapshot.entries));
}

void Watchdog::write_record() noexcept {
  if (record_file_.empty()) return;
  try {
    OutputFile file(record_file_);
    file.write(flight_record());
    file.commit();
  } catch (const std::exception& error) {
    log_.write(LogLevel::error, "the flight record is lost: {}", error.what());
  }
}

}  // namespace meshard::detail
