#include "comm/diagnostics/diagnosis.hpp"

#include <algorithm>
#include <set>
#include <tuple>

#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kMostHostsNamed = 3;
constexpr std::size_t kMostTableLines = 12;

/// Ranks that are in the same state, and so share a line of the report.
struct RankClass {
  RankSet ranks;
  std::string text;
  /// Empty for ranks that did not answer the probe.
  std::optional<Fact::Kind> kind{};

  [[nodiscard]] bool waits() const { return kind == Fact::Kind::waiting; }
};

/// Sorted with the likeliest causes of the hang first: by Fact::Kind, and then the smaller classes
/// before the larger.
std::vector<RankClass> classify_ranks(const StatusReport& report, const RankSet& among) {
  std::vector<RankClass> classes;
  if (const RankSet silent = among - report.heard(); !silent.empty()) {
    classes.push_back({silent, "gave no answer, so it is stopped, dead or busy outside meshard"});
  }
  for (const auto& [fact, ranks] : report.facts()) {
    if (fact.is_position() && !(ranks & among).empty())
      classes.push_back({ranks & among, fact.text, fact.kind});
  }
  std::ranges::sort(classes, {}, [](const RankClass& rank_class) {
    return std::tuple(rank_class.kind, rank_class.ranks.size(), std::string_view(rank_class.text));
  });
  return classes;
}

std::string sentence(const RankClass& rank_class, const Topology& topology) {
  return fmt::format("{}{} {}", describe_with_hosts(rank_class.ranks, topology),
                     rank_class.ranks.size() > 1 ? " each" : "", rank_class.text);
}

/// Describes the first call on which the members differ: the most common version of the call, and
/// then the rarest.
std::optional<std::string> find_disagreement(const StatusReport& report, const Operation& operation,
                                             const RankSet& members, const Topology& topology) {
  std::map<std::uint64_t, std::map<std::uint64_t, RankClass>> sides_by_number;
  for (const auto& [fact, ranks] : report.facts()) {
    if (fact.kind != Fact::Kind::called || fact.scope != operation.scope->id ||
        fact.call_kind != operation.call_kind || (ranks & members).empty()) {
      continue;
    }
    // Matching calls may come from several source lines. The report shows the most common line.
    RankClass& side = sides_by_number[fact.number][fact.call_hash];
    if ((ranks & members).size() > side.ranks.size())
      side = {ranks & members, "calls " + fact.text};
  }
  for (const auto& [number, sides] : sides_by_number) {
    if (sides.size() < 2) continue;
    const auto [rarest, usual] = std::ranges::minmax_element(
        sides, {}, [](const auto& side) { return side.second.ranks.size(); });
    return fmt::format("the ranks disagree on call {}: {}, but {}", number,
                       sentence(usual->second, topology), sentence(rarest->second, topology));
  }
  return std::nullopt;
}

RankSet find_missing(const StatusReport& report, const StalledWait& stalled,
                     const RankSet& members) {
  const Operation& operation = stalled.operation;
  if (operation.is_pairwise()) {
    if (!stalled.awaited.empty()) return stalled.awaited;
    return RankSet::of(std::array{operation.to, operation.from}) & members;
  }
  if (operation.has_unlisted_peers() && !stalled.awaited.empty()) return stalled.awaited;
  if (operation.number == 0) return members - report.heard();
  const RankSet missing = members - report.ranks_of(Fact::about(operation, Fact::Kind::arrived));
  // A rank that has done its part, and now computes, may give no answer.
  const RankSet awaited = missing & stalled.awaited;
  return awaited.empty() ? missing : awaited;
}

std::string describe_absence(const StalledWait& stalled, const RankSet& missing,
                             const Topology& topology) {
  const Operation& operation = stalled.operation;
  std::string text = describe_with_hosts(missing, topology);
  text += operation.is_pairwise() || operation.has_unlisted_peers()
              ? " did not make the matching call"
              : " did not arrive";
  if (operation.number != 0 && operation.call_kind != CallKind::setup) {
    text += fmt::format(" at call {}", operation.number);
  }
  return text + stalled.within;
}

/// The missing ranks, the ranks that they wait for, and so on.
RankSet follow_wait_chain(const StatusReport& report, const RankSet& missing) {
  RankSet reached = missing;
  for (RankSet before; before != reached;) {
    before = reached;
    for (const auto& [fact, waiting] : report.facts()) {
      if (fact.kind != Fact::Kind::awaits || (waiting & reached).empty()) continue;
      reached = reached | (fact.awaited() - waiting);
    }
  }
  return reached;
}

/// Looks among the suspects for the rank that holds the others up. `is_known` says whether the
/// stalled wait is known to depend on all of them.
std::string describe_suspects(const StatusReport& report, const RankSet& suspects, bool is_known,
                              const Topology& topology) {
  const std::vector<RankClass> classes = classify_ranks(report, suspects);
  if (!classes.front().waits()) {
    return fmt::format("; {} cause: {}", is_known ? "the likely" : "a possible",
                       sentence(classes.front(), topology));
  }
  if (classes.size() > 1 && classes[0].ranks.size() < classes[1].ranks.size()) {
    return "; the ranks wait for each other, and the odd one out is " +
           describe_with_hosts(classes[0].ranks, topology);
  }
  return suspects.size() > 1 ? fmt::format("; {} wait for each other", suspects.describe()) : "";
}

/// For missing ranks that are themselves waiting.
std::string describe_root_cause(const StatusReport& report, const RankSet& missing,
                                const Topology& topology, int size) {
  const bool is_known = size <= kMostRanksInAChain;
  return describe_suspects(report,
                           is_known ? follow_wait_chain(report, missing) : RankSet::below(size),
                           is_known, topology);
}

std::string describe_cause(const StatusReport& report, const StalledWait& stalled,
                           const RankSet& missing, const Topology& topology, int size) {
  const RankClass first = classify_ranks(report, missing).front();
  std::string text = first.ranks != missing
                         ? "; " + sentence(first, topology)
                         : fmt::format("; {} {}", missing.size() > 1 ? "each" : "it", first.text);
  if (!first.kind && stalled.last_with_all) {
    text += fmt::format("; it last took part in call {}, {}", stalled.last_with_all->number,
                        describe_call(*stalled.last_with_all));
  }
  return first.waits() ? text + describe_root_cause(report, missing, topology, size) : text;
}

}  // namespace

std::string describe_with_hosts(const RankSet& ranks, const Topology& topology) {
  if (topology.host_of_node.empty()) return ranks.describe();
  std::set<std::string_view> seen;
  std::vector<std::string_view> named;
  for (const int rank : ranks.ranks()) {
    const std::string_view host = topology.host_of(rank);
    if (seen.insert(host).second && named.size() < kMostHostsNamed) named.push_back(host);
  }
  const std::size_t more = seen.size() - named.size();
  std::vector<int> in_world;
  for (const int rank : topology.world_rank_of.empty() ? std::vector<int>() : ranks.ranks())
    in_world.push_back(topology.world_rank_of[rank]);
  return fmt::format("{} ({}{} {}{})", ranks.describe(),
                     in_world.empty() ? "" : "world " + describe_ranks(in_world) + ", ",
                     seen.size() == 1 ? "host" : "hosts", join(named),
                     more > 0 ? fmt::format(" and {} more", more) : "");
}

Diagnosis diagnose(const StatusReport& report, const StalledWait& stalled, const Topology& topology,
                   int size) {
  const std::vector<RankClass> classes = classify_ranks(report, RankSet::below(size));
  Diagnosis diagnosis;
  for (std::size_t line = 0; line < std::min(classes.size(), kMostTableLines); ++line) {
    diagnosis.table += "\n  " + sentence(classes[line], topology);
  }
  if (classes.size() > kMostTableLines) {
    diagnosis.table +=
        fmt::format("\n  the others are in {} more places", classes.size() - kMostTableLines);
  }

  const RankSet members = RankSet::of(stalled.operation.scope->ranks);
  if (auto disagreement = find_disagreement(report, stalled.operation, members, topology)) {
    diagnosis.is_mismatch = true;
    diagnosis.verdict = std::move(*disagreement);
    return diagnosis;
  }
  // This rank's own answer may be older than its call.
  const RankSet missing = find_missing(report, stalled, members - RankSet::only(topology.rank));
  if (!missing.empty()) {
    diagnosis.verdict = describe_absence(stalled, missing, topology) +
                        describe_cause(report, stalled, missing, topology, size);
  } else if (!stalled.awaited.empty()) {
    diagnosis.verdict =
        describe_absence(stalled, stalled.awaited, topology) + ", but has come since";
  } else {
    diagnosis.verdict =
        "it did not finish" + stalled.within + ", though all ranks have come by now";
    // A GPU may be held up by a later call of the same CUDA graph, in another group.
    const RankSet others = RankSet::below(size) - members;
    if (stalled.operation.call_kind == CallKind::cuda && !others.empty())
      diagnosis.verdict += describe_suspects(report, others, /*is_known=*/false, topology);
  }
  return diagnosis;
}

}  // namespace meshard::detail
