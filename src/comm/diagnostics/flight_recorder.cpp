#include "comm/diagnostics/flight_recorder.hpp"

#include <algorithm>
#include <mutex>

#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kSpareRecords = 256;

}  // namespace

FlightRecorder::FlightRecorder(Trace& trace) : trace_(trace) {
  for (Record*& record : ring_) record = &records_.emplace_back();
  add_spares(kSpareRecords);
}

Scope& FlightRecorder::make_scope(std::string_view key, std::string label, std::vector<int> ranks) {
  const Trace::Name trace_name = trace_.is_on() ? trace_.intern(label) : 0;
  const std::lock_guard lock(lock_);
  Scope& scope = scopes_.emplace_back();
  scope.id = fingerprint(key);
  scope.label = std::move(label);
  scope.ranks = std::move(ranks);
  scope.trace_name = trace_name;
  return scope;
}

void FlightRecorder::reserve(std::size_t pending) {
  const std::lock_guard lock(lock_);
  add_spares(pending);
}

void FlightRecorder::add_spares(std::size_t count) {
  spare_.reserve(records_.size() + count);
  overdue_.reserve(records_.size() + count);
  for (; count > 0; --count) spare_.push_back(&records_.emplace_back());
}

Record& FlightRecorder::next() {
  Record*& place = ring_[total_ % kKept];
  if (place->is_pending()) place = replace_pending(place);
  ++total_;
  return *place;
}

Record* FlightRecorder::replace_pending(Record* pending) {
  if (spare_.empty()) {
    std::erase_if(overdue_, [&](Record* record) {
      const bool is_over = !record->is_pending();
      if (is_over) spare_.push_back(record);
      return is_over;
    });
    // Enough that the search above stays rare.
    if (spare_.size() <= overdue_.size() / 8) add_spares(overdue_.size() / 2);
  }
  overdue_.push_back(pending);
  Record* const spare = spare_.back();
  spare_.pop_back();
  return spare;
}

Record& FlightRecorder::add(Scope& scope, const TrackedCall& call, Stage stage) {
  const Trace::Name track = trace_.is_on() ? track_of(call) : 0;
  // A refused call may name any peer.
  const auto rank_of = [&](int member) {
    return member >= 0 && member < std::ssize(scope.ranks) ? scope.ranks[member] : kNobody;
  };
  const std::lock_guard lock(lock_);
  Record& record = next();
  record.stage.store(stage, std::memory_order_relaxed);  // The lock publishes it.
  record.track = track;
  Operation& operation = record.operation;
  operation.scope = &scope;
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
  if (call.number != 0) scope.issued[static_cast<std::size_t>(operation.call_kind)] = call.number;
  return record;
}

Record& FlightRecorder::add_setup(Scope& scope, std::string_view what, int peer) {
  Operation operation{.scope = &scope, .from = peer, .call_kind = CallKind::setup};
  operation.subject.assign(what);
  const Trace::Name track = trace_.is_on() ? trace_.intern(kCallerTrack) : 0;
  const std::lock_guard lock(lock_);
  if (peer == kNobody) operation.number = ++scope.issued[static_cast<std::size_t>(CallKind::setup)];
  // The rounds of one step take one place.
  Record& last = *ring_[(total_ + kKept - 1) % kKept];
  const bool repeats =
      last.operation.scope == &scope && last.operation.call_kind == CallKind::setup &&
      last.operation.subject.view() == operation.subject.view() && !last.is_pending();
  Record& record = repeats ? last : next();
  record.operation = operation;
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
  const std::lock_guard lock(lock_);
  Snapshot snapshot{.entries = {}, .total = total_};
  const auto take = [&](const Record& record) {
    // Relaxed: any stage that it has had will do.
    snapshot.entries.push_back({record.operation, record.stage.load(std::memory_order_relaxed)});
  };
  for (const Record* record : overdue_) {
    if (record->is_pending()) take(*record);
  }
  for (std::uint64_t at = total_ - std::min<std::uint64_t>(total_, kKept); at < total_; ++at) {
    take(*ring_[at % kKept]);
  }
  return snapshot;
}

Issued FlightRecorder::issued(std::uint64_t scope) const {
  const std::lock_guard lock(lock_);
  const auto found = std::ranges::find(scopes_, scope, &Scope::id);
  return found != scopes_.end() ? found->issued : Issued{};
}

}  // namespace meshard::detail
