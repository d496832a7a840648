#include "comm/descriptors/members.hpp"

#include <map>
#include <unordered_map>
#include <utility>

#include "core/printable.hpp"
#include "core/text.hpp"

namespace meshard::detail {

Members::Members(std::string group_name, std::vector<int> context_ranks, const Topology& topology)
    : name(std::move(group_name)), ranks(std::move(context_ranks)) {
  label = format_printable("group \"{}\" ({})", name, counted(ranks.size(), "rank")) +
          topology.context_suffix();
  self_label = topology.describe_self();
  std::unordered_map<int, int> index_of_node;
  for (int member = 0; member < size(); ++member) {
    const int rank = ranks[member];
    const auto [entry, is_new] =
        index_of_node.try_emplace(topology.node_of[rank], static_cast<int>(nodes.size()));
    if (is_new) nodes.emplace_back();
    if (rank == topology.rank) {
      self = member;
      local_index = static_cast<int>(nodes[entry->second].size());
    }
    nodes[entry->second].push_back(member);
    node_of.push_back(entry->second);
  }
  for (const int member : local_members()) {
    local_ranks.push_back(topology.local_rank_of[ranks[member]]);
    places.push_back(topology.places.empty() ? Place() : topology.places[local_ranks.back()]);
  }
}

std::vector<std::vector<int>> Members::domains() const {
  std::map<int, std::vector<int>> by_number;
  for (int index = 0; index < std::ssize(places); ++index)
    by_number[places[index].domain].push_back(index);
  std::vector<std::vector<int>> all;
  all.reserve(by_number.size());
  for (auto& [number, indices] : by_number) all.push_back(std::move(indices));
  return all;
}

Members Members::one_to_a_node() const {
  Members apart = *this;
  apart.nodes.clear();
  for (int member = 0; member < size(); ++member) {
    apart.nodes.push_back({member});
    apart.node_of[member] = member;
  }
  apart.local_ranks = {local_ranks[local_index]};
  apart.places = {places[local_index]};
  apart.local_index = 0;
  return apart;
}

std::string Members::describe(const Call& call, const CallSite& site) const {
  std::string text = fmt::format("{}: {} on {}", self_label, name_of(call.collective), describe());
  if (call.to != kNobody) text += fmt::format(", to its rank {}", call.to);
  if (call.to != kNobody && call.to_tag != 0) text += fmt::format(" with the tag {}", call.to_tag);
  if (call.from == kAnySource) {
    text += ", from any rank";
  } else if (call.from != kNobody) {
    text += fmt::format(", from its rank {}", call.from);
  }
  if (call.from != kNobody && call.from_tag != 0 && call.from_tag != kAnyTag)
    text += fmt::format(" with the tag {}", call.from_tag);
  if (!site.subject.empty()) text += fmt::format(" for {}", site.subject);
  if (!site.stream.empty()) text += fmt::format(", stream \"{}\"", site.stream);
  if (site.caller.line() != 0) {
    text += fmt::format(", at {}:{}", file_of(site.caller), site.caller.line());
  }
  return text;
}

}  // namespace meshard::detail
