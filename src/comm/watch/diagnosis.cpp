#include "comm/watch/diagnosis.hpp"

#include <algorithm>
#include <set>
#include <tuple>

#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kMostHostsNamed = 3;
constexpr std::size_t kMostTableLines = 12;

/// Ranks of which the same can be said.
struct Party {
  RankSet ranks;
  std::string text;
  /// Nothing for those that gave no answer.
  std::optional<Fact::Kind> kind{};

  [[nodiscard]] bool waits() const { return kind == Fact::Kind::waiting; }
};

/// The likeliest causes first: by kind, and then the few before the many.
std::vector<Party> parties_of(const Roll& roll, const RankSet& among) {
  std::vector<Party> parties;
  if (const RankSet silent = among - roll.heard(); !silent.empty()) {
    parties.push_back({silent, "gave no answer, so it is stopped, dead or busy outside meshard"});
  }
  for (const auto& [fact, ranks] : roll.facts()) {
    if (fact.is_whereabouts() && !(ranks & among).empty())
      parties.push_back({ranks & among, fact.text, fact.kind});
  }
  std::ranges::sort(parties, {}, [](const Party& party) {
    return std::tuple(party.kind, party.ranks.size(), std::string_view(party.text));
  });
  return parties;
}

std::string sentence(const Party& party, const Topology& topology) {
  return fmt::format("{}{} {}", describe_with_hosts(party.ranks, topology),
                     party.ranks.size() > 1 ? " each" : "", party.text);
}

/// The first call on which the members differ: the usual side, and then the rarest.
std::optional<std::string> find_disagreement(const Roll& roll, const Operation& operation,
                                             const RankSet& members, const Topology& topology) {
  std::map<std::uint64_t, std::map<std::uint64_t, Party>> sides_by_number;
  for (const auto& [fact, ranks] : roll.facts()) {
    if (fact.kind != Fact::Kind::called || fact.scope != operation.scope->id ||
        fact.lane != operation.lane || (ranks & members).empty()) {
      continue;
    }
    // Matching calls may come from several lines. The line that most ranks have stands for them.
    Party& side = sides_by_number[fact.number][fact.print];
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

RankSet find_missing(const Roll& roll, const Inquiry& inquiry, const RankSet& members) {
  const Operation& operation = inquiry.operation;
  if (operation.is_pairwise()) {
    if (!inquiry.awaited.empty()) return inquiry.awaited;
    return RankSet::of(std::array{operation.to, operation.from}) & members;
  }
  if (operation.number == 0) return members - roll.heard();
  const RankSet missing = members - roll.ranks_of(Fact::about(operation, Fact::Kind::arrived));
  // A rank that has done its part, and now computes, may give no answer.
  const RankSet awaited = missing & inquiry.awaited;
  return awaited.empty() ? missing : awaited;
}

std::string describe_absence(const Inquiry& inquiry, const RankSet& missing,
                             const Topology& topology) {
  const Operation& operation = inquiry.operation;
  std::string text = describe_with_hosts(missing, topology);
  text += operation.is_pairwise() ? " did not make the matching call" : " did not arrive";
  if (operation.number != 0 && operation.lane != Lane::setup) {
    text += fmt::format(" at call {}", operation.number);
  }
  return text + inquiry.within;
}

/// The missing ranks, those that they wait for, and so on.
RankSet follow_the_chain(const Roll& roll, const RankSet& missing) {
  RankSet reached = missing;
  for (RankSet before; before != reached;) {
    before = reached;
    for (const auto& [fact, waiting] : roll.facts()) {
      if (fact.kind != Fact::Kind::awaits || (waiting & reached).empty()) continue;
      reached = reached | (fact.awaited() - waiting);
    }
  }
  return reached;
}

/// Those that are missing wait themselves, so the cause lies further on.
std::string name_the_far_cause(const Roll& roll, const RankSet& missing, const Topology& topology,
                               int size) {
  const bool is_known = size <= kMostRanksInAChain;
  const RankSet suspects = is_known ? follow_the_chain(roll, missing) : RankSet::below(size);
  const std::vector<Party> parties = parties_of(roll, suspects);
  if (!parties.front().waits()) {
    return fmt::format("; {} cause: {}", is_known ? "the likely" : "a possible",
                       sentence(parties.front(), topology));
  }
  if (parties.size() > 1 && parties[0].ranks.size() < parties[1].ranks.size()) {
    return "; the ranks wait for each other, and the odd one out is " +
           describe_with_hosts(parties[0].ranks, topology);
  }
  return suspects.size() > 1 ? fmt::format("; {} wait for each other", suspects.describe()) : "";
}

std::string name_the_cause(const Roll& roll, const Inquiry& inquiry, const RankSet& missing,
                           const Topology& topology, int size) {
  const Party first = parties_of(roll, missing).front();
  std::string text = first.ranks != missing
                         ? "; " + sentence(first, topology)
                         : fmt::format("; {} {}", missing.size() > 1 ? "each" : "it", first.text);
  if (!first.kind && inquiry.last_with_all) {
    text += fmt::format("; it last took part in call {}, {}", inquiry.last_with_all->number,
                        describe_call(*inquiry.last_with_all));
  }
  return first.waits() ? text + name_the_far_cause(roll, missing, topology, size) : text;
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
  return fmt::format("{} ({} {}{})", ranks.describe(), seen.size() == 1 ? "host" : "hosts",
                     join(named), more > 0 ? fmt::format(" and {} more", more) : "");
}

Diagnosis diagnose(const Roll& roll, const Inquiry& inquiry, const Topology& topology, int size) {
  const std::vector<Party> parties = parties_of(roll, RankSet::below(size));
  Diagnosis diagnosis;
  for (std::size_t line = 0; line < std::min(parties.size(), kMostTableLines); ++line) {
    diagnosis.table += "\n  " + sentence(parties[line], topology);
  }
  if (parties.size() > kMostTableLines) {
    diagnosis.table +=
        fmt::format("\n  the others are in {} more places", parties.size() - kMostTableLines);
  }

  const RankSet members = RankSet::of(inquiry.operation.scope->ranks);
  if (auto disagreement = find_disagreement(roll, inquiry.operation, members, topology)) {
    diagnosis.is_mismatch = true;
    diagnosis.verdict = std::move(*disagreement);
    return diagnosis;
  }
  // This rank's own answer may be older than its call.
  const RankSet missing = find_missing(roll, inquiry, members - RankSet::only(topology.rank));
  if (!missing.empty()) {
    diagnosis.verdict = describe_absence(inquiry, missing, topology) +
                        name_the_cause(roll, inquiry, missing, topology, size);
  } else if (!inquiry.awaited.empty()) {
    diagnosis.verdict =
        describe_absence(inquiry, inquiry.awaited, topology) + ", but has come since";
  } else {
    diagnosis.verdict =
        "it did not finish" + inquiry.within + ", though all ranks have come by now";
  }
  return diagnosis;
}

}  // namespace meshard::detail
