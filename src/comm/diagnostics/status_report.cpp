#include "comm/diagnostics/status_report.hpp"

#include <algorithm>

#include "comm/descriptors/mismatch.hpp"
#include "core/arithmetic.hpp"
#include "core/bytes.hpp"

namespace meshard::detail {
namespace {

// On a GPU, mismatched calls may finish and a later call hang, so a rank reports this many calls.
constexpr std::uint64_t kCallsComparedBack = 8;

// In a larger context, positions leave out the peers of point-to-point calls. Each rank has
// different peers, so the report would need a fact for every rank.
constexpr int kMostRanksNamingPeers = 64;

/// While MESHARD_CHECK compares a GPU call, reports that call instead of the comparison's set-up
/// step.
const Operation& awaited_operation(const Entry& running, std::span<const Entry> entries) {
  const bool is_checked = running.operation.subject.view() == kCheckingALaunch;
  const auto checked = std::find_if(entries.rbegin(), entries.rend(), [](const Entry& entry) {
    return entry.operation.call_kind == CallKind::cuda;
  });
  return is_checked && checked != entries.rend() ? checked->operation : running.operation;
}

Fact awaits(const Operation& operation) {
  const RankSet peers = RankSet::of(std::array{operation.to, operation.from});
  const RankSet members = RankSet::of(operation.scope->ranks);
  const RankSet awaited = operation.is_pairwise() ? members & peers : members;
  ByteWriter out;
  for (const RankSet::Run& run : awaited.runs()) out.put(run);
  Fact fact = Fact::about(operation, Fact::Kind::awaits);
  fact.text = std::move(out.bytes);
  return fact;
}

/// The text must fit after both "it" and "each", as in "waits in call 5 ...".
Fact position_of(std::span<const Entry> entries, bool with_peers) {
  using enum Fact::Kind;
  const auto fact = [&](Fact::Kind kind, std::string_view verb, const Entry& entry) {
    return Fact{.kind = kind,
                .text = fmt::format("{} {}", verb, describe(entry.operation, with_peers))};
  };
  // Look for a failure first, because a rank that has failed may since have gone on to end its
  // context.
  const auto failure = std::ranges::find(entries, Stage::failed, &Entry::stage);
  if (failure != entries.end()) return fact(failed, "has failed in", *failure);
  if (const Entry* pending = oldest_pending(entries)) {
    if (pending->stage == Stage::queued) return fact(outside, "has not started", *pending);
    if (pending->operation.subject.view() != kEndingTheContext) {
      return fact(waiting, "waits in", {awaited_operation(*pending, entries)});
    }
    const auto last = std::find_if(entries.rbegin(), entries.rend(), [](const Entry& entry) {
      return entry.operation.subject.view() != kEndingTheContext;
    });
    if (last != entries.rend()) return fact(ending, "is ending its context, after", *last);
  }
  if (entries.empty()) return {.kind = outside, .text = "has made no call"};
  return entries.back().stage == Stage::refused
             ? fact(failed, "was refused", entries.back())
             : fact(outside, "is outside meshard, after", entries.back());
}

std::vector<Fact> answers_about_call(Fact question, std::span<const Entry> entries,
                                     const Issued& issued) {
  std::vector<Fact> answers;
  bool has_begun = issued.at(static_cast<std::size_t>(question.call_kind)) >= question.number;
  for (const auto& [operation, stage] : entries) {
    if (operation.scope->id != question.scope || operation.call_kind != question.call_kind ||
        operation.call_kind == CallKind::setup || operation.number == 0 ||
        question.number - operation.number >= kCallsComparedBack) {
      continue;
    }
    if (operation.number == question.number && stage == Stage::queued) has_begun = false;
    Fact& call = answers.emplace_back(Fact::about(operation, Fact::Kind::called));
    // The host always sums in the same order, so the requested order does not matter there.
    const SumOrder order =
        operation.call_kind == CallKind::cuda ? operation.order : SumOrder::automatic;
    call.call_hash = operation.signature.hash(static_cast<std::uint64_t>(order));
    call.text = describe_call(operation);
  }
  question.kind = has_begun ? Fact::Kind::arrived : Fact::Kind::behind;
  answers.push_back(std::move(question));
  return answers;
}

}  // namespace

const Entry* oldest_pending(std::span<const Entry> entries) {
  for (const Stage stage : {Stage::running, Stage::queued}) {
    const auto found = std::ranges::find(entries, stage, &Entry::stage);
    if (found != entries.end()) return &*found;
  }
  return nullptr;
}

std::string_view name_among(std::span<const Entry> entries, NameKey key) {
  for (const auto& [operation, stage] : entries) {
    const Signature& signature = operation.signature;
    if (operation.caller.line() != 0 && key == key_of_file(signature))
      return file_of(operation.caller);
    if (operation.call_kind != CallKind::setup && key == key_of_subject(signature))
      return operation.subject.view();
  }
  return {};
}

RankSet Fact::awaited() const {
  std::vector<RankSet::Run> runs;
  for (ByteReader in(text); !in.at_end();) in.get(runs.emplace_back());
  return RankSet(std::move(runs));
}

bool StatusReport::add(const Fact& fact, const RankSet& ranks) {
  RankSet& known = facts_[fact];
  // It does not matter which ranks ask, and adding each of them would keep the gossip going.
  if (fact.is_question() && !known.empty()) return false;
  const RankSet grown = known | ranks;
  return std::exchange(known, grown) != grown;
}

bool StatusReport::merge(const StatusReport& other) {
  bool grown = false;
  for (const auto& [fact, ranks] : other.facts_) grown = add(fact, ranks) || grown;
  return grown;
}

bool StatusReport::answer(int rank, int size, const FlightRecorder& recorder) {
  std::vector<Fact> questions;
  for (const auto& [fact, ranks] : facts_) {
    if (fact.is_question()) questions.push_back(fact);
  }
  if (questions.empty()) return false;

  const RankSet self = RankSet::only(rank);
  const std::vector<Entry> entries = recorder.snapshot().entries;
  bool grown = (heard() & self).empty();
  if (grown) {
    const Fact position = position_of(entries, size <= kMostRanksNamingPeers);
    add(position, self);
    if (position.kind == Fact::Kind::waiting && size <= kMostRanksInAChain) {
      add(awaits(oldest_pending(entries)->operation), self);
    }
  }
  for (Fact& question : questions) {
    if (question.kind == Fact::Kind::asks_for_call) {
      for (const Fact& fact :
           answers_about_call(question, entries, recorder.issued(question.scope))) {
        grown = add(fact, self) || grown;
      }
    } else if (const std::string_view name = name_among(entries, question.number); !name.empty()) {
      question.kind = Fact::Kind::name;
      question.text = name;
      grown = add(question, self) || grown;
    }
  }
  return grown;
}

RankSet StatusReport::ranks_of(const Fact& fact) const {
  const auto found = facts_.find(fact);
  return found != facts_.end() ? found->second : RankSet();
}

RankSet StatusReport::heard() const {
  RankSet heard;
  for (const auto& [fact, ranks] : facts_) {
    if (fact.is_position()) heard = heard | ranks;
  }
  return heard;
}

std::string StatusReport::encode() const {
  ByteWriter out;
  out.put(epoch_);
  for (const auto& [fact, ranks] : facts_) {
    out.put(fact.kind);
    out.put(fact.call_kind);
    out.put(fact.scope);
    out.put(fact.number);
    out.put(fact.call_hash);
    out.text(fact.text);
    out.put(ranks.runs().size());
    for (const RankSet::Run& run : ranks.runs()) out.put(run);
  }
  return std::move(out.bytes);
}

StatusReport StatusReport::decode(std::string_view bytes) {
  ByteReader in(bytes);
  StatusReport report;
  in.get(report.epoch_);
  while (!in.at_end()) {
    Fact fact;
    in.get(fact.kind);
    in.get(fact.call_kind);
    in.get(fact.scope);
    in.get(fact.number);
    in.get(fact.call_hash);
    fact.text = in.text();
    std::size_t count = 0;
    std::vector<RankSet::Run> runs;
    for (in.get(count); count > 0; --count) in.get(runs.emplace_back());
    report.add(fact, RankSet(std::move(runs)));
  }
  return report;
}

}  // namespace meshard::detail
