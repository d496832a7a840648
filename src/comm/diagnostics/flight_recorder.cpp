#include "comm/diagnostics/flight_recorder.hpp"

#include <algorithm>
#include <mutex>

#include "core/thread_index.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kSpareRecords = 256;

}  // namespace

FlightRecorder::Ring::Ring() {
  for (Record*& record : latest) record = &records.emplace_back();
  add_spares(kSpareRecords);
}

void FlightRecorder::Ring::add_spares(std::size_t count) {
  spare.reserve(records.size() + count);
  overdue.reserve(records.size() + count);
  for (; count > 0; --count) spare.push_back(&records.emplace_back());
}

Record& FlightRecorder::Ring::next() {
  Record*& slot = latest[total % kKept];
  if (slot->is_pending()) slot = replace_pending(slot);
  ++total;
  return *slot;
}

Record* FlightRecorder::Ring::replace_pending(Record* pending) {
  if (spare.empty()) {
    std::erase_if(overdue, [&](Record* record) {
      const bool is_over = !record->is_pending();
      if (is_over) spare.push_back(record);
      return is_over;
    });
    // Add enough spares that the search above stays rare.
    if (spare.size() <= overdue.size() / 8) add_spares(overdue.size() / 2);
  }
  overdue.push_back(pending);
  Record* const replacement = spare.back();
  spare.pop_back();
  return replacement;
}

// An atomic increment would slow a short call. Without it, threads that record at the same moment
// may get equal numbers, but each ring's numbers still rise.
std::uint64_t FlightRecorder::next_sequence(Ring& ring) {
  ring.sequence = std::max(ring.sequence, sequence_.load(std::memory_order_relaxed)) + 1;
  sequence_.store(ring.sequence, std::memory_order_relaxed);
  return ring.sequence;
}

inline FlightRecorder::Ring& FlightRecorder::own_ring() {
  std::atomic<Ring*>& own = ring_of_thread_[thread_index() % kMostRings];
  if (Ring* const ring = own.load(std::memory_order_acquire)) return *ring;
  const std::lock_guard lock(mutex_);
  if (own == nullptr) own = &rings_.emplace_back();
  return *own;
}

std::shared_ptr<Scope> FlightRecorder::make_scope(std::uint64_t id, std::string label,
                                                  std::vector<int> ranks, Seconds timeout) {
  auto scope = std::make_shared<Scope>();
  scope->id = id;
  scope->trace_name = trace_.is_on() ? trace_.intern(label) : 0;
  scope->label = std::move(label);
  scope->ranks = std::move(ranks);
  scope->timeout = timeout;
  const std::lock_guard lock(mutex_);
  if (scopes_.size() > scopes_after_pruning_ + (scopes_after_pruning_ / 8) + 8) {
    std::erase_if(scopes_, [](const auto& entry) { return entry.second.expired(); });
    scopes_after_pruning_ = scopes_.size();
  }
  scopes_[id] = scope;
  return scope;
}

void FlightRecorder::end_scope(const Scope& scope) {
  const std::lock_guard lock(mutex_);
  scopes_.erase(scope.id);
}

void FlightRecorder::reserve(std::size_t pending) {
  Ring& ring = own_ring();
  const std::lock_guard lock(ring.lock);
  ring.add_spares(pending);
}

Record& FlightRecorder::add(Scope& scope, const TrackedCall& call, Stage stage) {
  const Trace::Name track = trace_.is_on() ? track_of(call) : 0;
  // A refused call may name any peer.
  const auto rank_of = [&](int member) {
    return member >= 0 && member < std::ssize(scope.ranks) ? scope.ranks[member] : kNobody;
  };
  Ring& ring = own_ring();
  const std::lock_guard lock(ring.lock);
  Record& record = ring.next();
  record.sequence = next_sequence(ring);
  record.stage.store(stage, std::memory_order_relaxed);  // The lock publishes it.
  record.track = track;
  Operation& operation = record.operation;
  if (operation.scope.get() != &scope) operation.scope = scope.shared_from_this();
  operation.number = call.number;
  operation.bytes = call.bytes();
  operation.caller = call.site.caller;
  operation.signature = call.signature;
  operation.to = rank_of(call.to);
  operation.from = rank_of(call.from);
  operation.call_kind = call.input.device() == Device::host ? CallKind::host : CallKind::cuda;
  operation.order = call.order;
  operation.was_refused = stage == Stage::refused;
  operation.stream.assign(call.site.stream);
  operation.subject.assign(call.site.subject);
  if (call.number != 0) {
    scope.issued[static_cast<std::size_t>(operation.call_kind)].store(call.number,
                                                                      std::memory_order_relaxed);
  }
  return record;
}

Record& FlightRecorder::add_setup(Scope& scope, std::string_view what, int peer) {
  Operation operation{
      .scope = scope.shared_from_this(), .from = peer, .call_kind = CallKind::setup};
  operation.subject.assign(what);
  const Trace::Name track = trace_.is_on() ? trace_.intern(kCallerTrack) : 0;
  Ring& ring = own_ring();
  const std::lock_guard lock(ring.lock);
  if (peer == kNobody) operation.number = ++scope.issued[static_cast<std::size_t>(CallKind::setup)];
  // Consecutive waits of one step share a record, so that set-up does not flush the ring.
  Record& last = *ring.latest[(ring.total + kKept - 1) % kKept];
  const bool repeats =
      last.operation.scope.get() == &scope && last.operation.call_kind == CallKind::setup &&
      last.operation.subject.view() == operation.subject.view() && !last.is_pending();
  Record& record = repeats ? last : ring.next();
  if (!repeats) record.sequence = next_sequence(ring);
  record.operation = std::move(operation);
  record.track = track;
  start(record);
  return record;
}

Trace::Name FlightRecorder::track_of(const TrackedCall& call) {
  if (call.input.device() == Device::host) {
    return trace_.intern(call.site.stream.empty() ? kCallerTrack : call.site.stream);
  }
  constexpr std::string_view kPrefix = "GPU: ";
  const std::string_view stream = call.site.stream.empty() ? "default" : call.site.stream;
  std::array<char, 256> name{};
  kPrefix.copy(name.data(), kPrefix.size());
  stream.copy(&name[kPrefix.size()], name.size() - 1 - kPrefix.size());
  return trace_.intern(name.data());
}

void FlightRecorder::finish(Record& record, Clock::duration waited,
                            std::optional<Clock::time_point> ended) noexcept {
  const Operation& operation = record.operation;
  if (operation.call_kind != CallKind::setup &&
      (operation.number != 0 || operation.is_pairwise())) {
    operation.scope->counters.count_wait(static_cast<Device>(operation.call_kind), waited,
                                         operation.needs_all());
  }
  if (record.track != 0) trace(record, ended ? *ended : Clock::now());
  record.stage.store(Stage::done, std::memory_order_release);
}

void FlightRecorder::give_up(Record& record) noexcept {
  if (record.track != 0 && !record.is_queued()) trace(record, Clock::now());
  record.stage.store(Stage::failed, std::memory_order_release);
}

void FlightRecorder::trace(const Record& record, Clock::time_point ended) noexcept {
  const Operation& operation = record.operation;
  Trace::Span span{.start = record.began, .end = ended, .track = record.track};
  if (operation.call_kind == CallKind::setup) {
    span.name = trace_.intern(operation.subject.view());
  } else {
    span.name = trace_.intern(name_of(operation.signature.collective));
    span.group = operation.scope->trace_name;
    span.subject = trace_.intern(operation.subject.view());
    span.number = operation.number;
    span.bytes = operation.bytes;
  }
  trace_.add(span);
}

FlightRecorder::Snapshot FlightRecorder::snapshot() const {
  std::multimap<std::uint64_t, Entry> by_sequence;
  Snapshot snapshot;
  const auto take = [&](const Record& record) {
    // Relaxed: any stage that the record has had will do.
    by_sequence.emplace(record.sequence,
                        Entry{record.operation, record.stage.load(std::memory_order_relaxed)});
  };
  const std::lock_guard lock(mutex_);
  for (Ring& ring : rings_) {
    const std::lock_guard ring_lock(ring.lock);
    for (const Record* record : ring.overdue) {
      if (record->is_pending()) take(*record);
    }
    for (std::size_t at = 0; at < std::min<std::uint64_t>(ring.total, kKept); ++at)
      take(*ring.latest[at]);
    snapshot.total += ring.total;
  }
  std::size_t from_here_on = by_sequence.size();
  for (auto& [sequence, entry] : by_sequence) {
    if (from_here_on-- <= kKept || entry.stage < Stage::done)
      snapshot.entries.push_back(std::move(entry));
  }
  return snapshot;
}

Issued FlightRecorder::issued(std::uint64_t scope) const {
  const std::lock_guard lock(mutex_);
  const auto found = scopes_.find(scope);
  const std::shared_ptr<Scope> known = found != scopes_.end() ? found->second.lock() : nullptr;
  return known ? Issued{known->issued[0], known->issued[1], known->issued[2]} : Issued{};
}

}  // namespace meshard::detail
