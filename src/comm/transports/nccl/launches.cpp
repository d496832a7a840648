#include "comm/transports/nccl/launches.hpp"

#include <algorithm>
#include <atomic>

namespace meshard::detail {
namespace {

// CUDA's elapsed times are floats, which lose microsecond precision beyond about this long.
constexpr Seconds kOldestAnchor{4.0};

bool receives_data(const TrackedCall& call, int self) {
  const bool is_the_source = call.root == self && (call.collective == Collective::broadcast ||
                                                   call.collective == Collective::scatter);
  return call.output.count() > 0 && !is_the_source;
}

}  // namespace

Launches::Launch::Launch(bool timed) {
  if (timed) make_timers();
}

void Launches::Launch::make_timers() {
  for (std::unique_ptr<Marker>* timer : {&begun, &ended}) {
    if (!*timer) *timer = std::make_unique<Marker>(/*timed=*/true);
  }
}

void Launches::Launch::record_start() const {
  if (is_timed) begun->record(stream);
}

// A call that is being captured does not run. Its marker stays reached, from an earlier launch.
void Launches::Launch::record_end() const {
  if (call.graph == TrackedCall::kCapturing) return;
  if (is_timed) ended->record(stream);
  done->record(stream);
}

Launches::Launches(Watchdog& watchdog, const Comparisons& comparisons, const Options& options)
    : watchdog_(watchdog),
      comparisons_(comparisons),
      options_(options),
      anchor_(std::make_unique<Marker>(/*timed=*/true)) {
  while (spare_.size() < kCapacity) spare_.emplace_back(options_.timed.value_or(false));
  watchdog.recorder().reserve(kCapacity);
}

Launches::Launch& Launches::prepare(const Members& members, const TrackedCall& call,
                                    cudaStream_t stream) {
  if (spare_.empty()) retire();
  if (spare_.empty()) spare_.emplace_back(options_.timed.value_or(false));
  launching_.splice(launching_.end(), spare_, spare_.begin());
  Launch& launch = launching_.back();
  launch.stream = stream;
  launch.members = &members;
  launch.call = call;
  launch.is_timed = call.graph != TrackedCall::kCapturing &&
                    options_.timed.value_or(call.record->operation.scope->counters.were_read());
  if (launch.is_timed) launch.make_timers();
  // Point at the record's copies, because the stream or the subject may be destroyed before the GPU
  // finishes.
  launch.call.site.stream = call.record->operation.stream.view();
  launch.call.site.subject = call.record->operation.subject.view();
  // NCCL may already wait for peers while it enqueues.
  FlightRecorder::start(*call.record);
  launch.enqueued = Clock::now();
  return launch;
}

void Launches::add() {
  for (const Launch& launch : launching_) launch.call.record->set_stage(Stage::queued);
  on_gpu_.splice(on_gpu_.end(), launching_);
}

void Launches::retire() {
  while (!on_gpu_.empty() && on_gpu_.front().done->reached()) {
    check_barriers(on_gpu_.front());
    on_gpu_.front().call.record->set_stage(Stage::running);
    unverified_.splice(unverified_.end(), on_gpu_, on_gpu_.begin());
    deadline_.restart();
  }
  while (!unverified_.empty() && comparisons_.has_passed(unverified_.front().comparison)) {
    finish(unverified_.front());
    unverified_.front().call.kept_group.reset();
    unverified_.front().call.kept_work.reset();
    spare_.splice(spare_.end(), unverified_, unverified_.begin());
    deadline_.restart();
  }
  if (on_gpu_.empty()) return;
  const Launch& oldest = on_gpu_.front();
  if (!oldest.is_timed || oldest.begun->reached()) oldest.call.record->set_stage(Stage::running);
  // A later launch may have overtaken this one.
  if (options_.may_overlap) {
    for (const Launch& launch : on_gpu_) check_barriers(launch);
  }
}

void Launches::check_barriers(const Launch& launch) const {
  if (barriers_ == nullptr) return;
  const std::uint64_t missing = std::atomic_ref(barriers_->missing).load();
  if (missing == 0 || launch.comparison < std::atomic_ref(barriers_->call).load()) return;
  fail(ErrorCode::timeout, "{} did not finish on the GPU within {} s, where it waited for rank {}",
       describe(launch), launch.call.record->operation.scope->timeout.load().count(), missing - 1);
}

void Launches::abort_barriers() const noexcept {
  if (barriers_ != nullptr) std::atomic_ref(barriers_->is_aborted).store(1);
}

// The application's own events can make any stream depend on any other, so launches on all streams
// matter. The exception is a call that only sends: it writes nothing on this rank, and can finish
// before its peers begin, so waits on other streams ignore it.
bool Launches::has_unverified_results(const AwaitedWork& awaited) const {
  const auto matters = [&](const Launch& launch) {
    return launch.enqueued <= awaited.until &&
           (launch.stream == awaited.stream || receives_data(launch.call, launch.members->self));
  };
  const auto has_overtaken = [&](const Launch& launch) {
    return !comparisons_.has_passed(launch.comparison) && matters(launch) && launch.done->reached();
  };
  return std::ranges::any_of(unverified_, matters) ||
         (options_.may_overlap && std::ranges::any_of(on_gpu_, has_overtaken));
}

void Launches::finish(Launch& launch) {
  Record& record = *launch.call.record;
  if (!launch.is_timed) {
    watchdog_.recorder().finish(record, GroupCounters::kNotTimed);
    return;
  }
  const Clock::duration took = launch.ended->time_since(*launch.begun);
  Clock::time_point ended = Clock::now();
  if (record.track != 0) {
    const Clock::duration since =
        anchor_time_ ? launch.ended->time_since(*anchor_) : Clock::duration{};
    // The call ran after it was enqueued and before now. Clamping to those bounds corrects the
    // anchor's offset and drift.
    ended = std::min(std::max(anchor_time_.value_or(ended) + since, launch.enqueued + took), ended);
    const bool renews = !anchor_time_ || since > kOldestAnchor;
    if (renews) anchor_.swap(launch.ended);
    anchor_time_ = renews ? ended : ended - since;
    record.began = ended - took;
  }
  watchdog_.recorder().finish(record, took, ended);
}

void Launches::check_deadline(bool may_call_mpi) {
  const bool awaits_comparison = may_call_mpi && !unverified_.empty();
  // A blocking call of NCCL's may be waiting for a peer before it enqueues anything.
  const std::list<Launch>& unfinished = on_gpu_.empty() ? launching_ : on_gpu_;
  if (!awaits_comparison && unfinished.empty()) return;
  const Launch& oldest = (awaits_comparison ? unverified_ : unfinished).front();
  deadline_.set_limit(oldest.call.record->operation.scope->timeout);
  if (deadline_.expired()) {
    fail(ErrorCode::timeout, "{} {} within {} s", describe(oldest),
         awaits_comparison ? "was not confirmed by the other ranks" : "did not finish on the GPU",
         deadline_.limit().count());
  }
  check_refusals(oldest, deadline_.waited(), may_call_mpi);
}

void Launches::check_refusals_of_launching(Seconds waited) {
  if (!launching_.empty()) check_refusals(launching_.front(), waited, /*may_call_mpi=*/true);
}

void Launches::check_refusals(const Launch& launch, Seconds waited, bool may_call_mpi) {
  try {
    watchdog_.check_refusals(launch.call.record->operation, waited, may_call_mpi);
  } catch (const Error& error) {
    throw prefixed(describe(launch) + " cannot finish", error);
  }
}

void Launches::give_up() noexcept {
  for (std::list<Launch>* launches : {&unverified_, &on_gpu_}) {
    for (const Launch& launch : *launches) watchdog_.recorder().give_up(*launch.call.record);
    spare_.splice(spare_.end(), *launches);
  }
  // The backend has already marked the records of the calls that it could not launch as failed.
  spare_.splice(spare_.end(), launching_);
  for (Launch& launch : spare_) {
    launch.call.kept_group.reset();
    launch.call.kept_work.reset();
  }
}

std::string Launches::describe_oldest() const {
  return describe((unverified_.empty() ? on_gpu_ : unverified_).front());
}

std::string Launches::describe(const Launch& launch) {
  const std::uint64_t number = launch.call.number;
  return fmt::format("{}: {}{},", launch.members->describe(launch.call, launch.call.site),
                     number != 0 ? fmt::format("call {}, ", number) : "",
                     detail::describe(launch.call.signature));
}

}  // namespace meshard::detail
