#include "comm/algorithms/selection.hpp"

#include <array>
#include <bit>
#include <optional>

#include "comm/transports/message_header.hpp"
#include "comm/transports/shm/node_layout.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::array<std::string_view, 23> kAlgorithmNames = {
    "local_copy",         "point_to_point",
    "composed",           "node_eager",
    "node_gather",        "node_scatter",
    "node_chain",         "node_reduce_whole",
    "node_reduce_slices", "node_reduce_scatter_gather",
    "node_scan",          "pair_exchange",
    "leader_tree",        "bruck",
    "pairwise",           "pipeline",
    "flat_flags",         "flag_tree",
    "nccl_move",          "nccl_sum",
    "nccl_sum_widened",   "ordered_sum",
    "ordered_in_node"};
static_assert(kAlgorithmNames.size() == static_cast<std::size_t>(Algorithm::ordered_in_node) + 1);

/// What the rules ask about a call on the host. Their limits are multiples of the chunk size, so
/// that tests reach all algorithms with little data. Comments give them for chunks of 64 KiB.
struct Case {
  const Call& call;
  const GroupShape& group;

  template <class... Kinds>
  [[nodiscard]] bool is(Kinds... kinds) const {
    return ((call.collective == kinds) || ...);
  }
  [[nodiscard]] bool adds() const { return reduces(call.collective); }
  [[nodiscard]] bool scans() const { return detail::scans(call.collective); }
  [[nodiscard]] bool has_pair_counts() const { return detail::has_pair_counts(call.collective); }
  [[nodiscard]] std::size_t chunk() const { return group.chunk_bytes; }
  [[nodiscard]] std::size_t ranks() const { return group.ranks; }

  /// The most that one rank sends to one other.
  [[nodiscard]] std::size_t piece_bytes() const {
    return call.longest_piece(group.ranks) * size_of(call.sent_dtype());
  }

  /// What the nodes' leaders hold at the end of their tree.
  [[nodiscard]] std::size_t tree_bytes() const {
    if (!adds()) return call.inputs_of_all(group.ranks).total() * size_of(call.transfer_dtype());
    return group.nodes_add ? call.input.count() * size_of(call.wide_dtype())
                           : call.input.bytes() * ranks();
  }
};

using enum Collective;

struct Rule {
  Algorithm algorithm;
  bool (*can_run)(const Case&);
  /// Whether it is faster than the rules below it.
  bool (*is_best)(const Case&) = [](const Case& /*any*/) { return true; };
};

// A call gets the first algorithm that can run it and is best.

constexpr std::array kOnOneNode = {
    Rule{Algorithm::node_eager,
         [](const Case& it) {
           const std::size_t pieces = scatters(it.call.collective) ? it.ranks() - 1 : 1;
           return !it.is(shared_gather) && (!it.has_pair_counts() || it.ranks() == 2) &&
                  it.piece_bytes() <= it.group.step_bytes &&
                  pitch_of(it.piece_bytes()) * pieces <= it.group.step_bytes;
         },
         // Up to 32 KiB for a peer, copying at once is quicker than the rounds of a long call. Up
         // to 16 KiB from all, adding everything costs less than a second round that shares the
         // work. Between two ranks, sharing the work would not even save traffic.
         [](const Case& it) {
           if (it.is(all_reduce) && it.ranks() == 2) return true;
           if ((it.is(all_reduce, reduce) || it.scans()) && it.ranks() > 2)
             return it.piece_bytes() * it.ranks() <= it.chunk() / 4;
           return it.piece_bytes() <= it.chunk() / 2;
         }},
    // The last rank reads all other inputs, while in a composed scan each reads two inputs' worth.
    Rule{Algorithm::node_scan, [](const Case& it) { return it.scans(); },
         [](const Case& it) { return it.ranks() <= 4; }},
    // A chain copies nothing, but its last rank waits for a piece to pass through all others. So it
    // needs several pieces for each rank, unless staging would cut pieces below 8 KiB.
    Rule{Algorithm::node_chain, [](const Case& it) { return it.adds() && !it.scans(); },
         [](const Case& it) {
           const std::size_t bytes = it.call.input.bytes();
           if (it.ranks() <= 8 || bytes <= it.group.step_bytes) return false;
           return bytes / it.ranks() >= it.chunk() / 2 ||
                  it.group.step_bytes / (it.ranks() - 1) < it.chunk() / 8;
         }},
    // With two ranks, the root adds the peer's whole input as fast as it would copy the peer's half
    // of the sums. Ranks that share cores gain nothing from sharing the work of one round.
    Rule{Algorithm::node_reduce_whole, [](const Case& it) { return it.is(reduce); },
         [](const Case& it) {
           return it.ranks() == 2 ||
                  (it.group.shares_cores && it.piece_bytes() <= it.group.step_bytes);
         }},
    Rule{Algorithm::node_reduce_scatter_gather,
         [](const Case& it) { return it.is(all_reduce, reduce) && it.call.input.count() > 0; }},
    Rule{Algorithm::node_reduce_slices,
         [](const Case& it) { return it.is(reduce_scatter, reduce_scatter_v); }},
    // In place, a piece must be staged in the round in which it is overwritten, so each round must
    // serve all peers.
    Rule{Algorithm::node_scatter,
         [](const Case& it) {
           return (it.is(scatter, all_to_all) || it.has_pair_counts()) &&
                  (!it.call.swaps_in_place ||
                   (it.ranks() - 1) * NodeLayout::least_piece_bytes(it.chunk()) <=
                       it.group.step_bytes);
         }},
    Rule{Algorithm::node_gather,
         [](const Case& it) {
           return !it.adds() && !scatters(it.call.collective) && !it.is(barrier);
         }},
    Rule{Algorithm::composed, [](const Case& it) { return it.scans() || it.call.swaps_in_place; }},
};

constexpr std::array kAcrossNodes = {
    Rule{Algorithm::pair_exchange,
         [](const Case& it) { return it.ranks() == 2 && it.piece_bytes() <= it.group.step_bytes; }},
    Rule{Algorithm::leader_tree,
         [](const Case& it) {
           return it.ranks() > 2 && !it.has_pair_counts() && !it.scans() &&
                  (!it.is(shared_gather) || it.group.most_on_a_node == 1) &&
                  it.call.signature.count <= it.group.step_bytes &&
                  it.tree_bytes() <= it.group.step_bytes;
         },
         // The tree sends all data at each level, and a leader adds its node's terms alone. The
         // others take a few steps more, which is worth 64 KiB, and each of their messages 16 KiB.
         [](const Case& it) {
           const auto nodes = static_cast<std::size_t>(it.group.nodes);
           const std::size_t passes =
               std::bit_width(nodes - 1) + (it.adds() ? it.group.most_on_a_node : 1);
           const std::size_t messages = it.is(all_to_all) ? 0 : nodes / it.group.fewest_on_a_node;
           return it.tree_bytes() * passes <= it.chunk() + (messages * it.chunk() / 4);
         }},
    // Forwarding sends each byte log2(ranks) / 2 times. A message is worth about 512 bytes of a
    // whole node's bandwidth for each of those, and at least 32 bytes of one rank's.
    Rule{Algorithm::bruck, [](const Case& it) { return it.is(all_to_all); },
         [](const Case& it) {
           return it.ranks() >= 8 &&
                  it.piece_bytes() <= it.chunk() / 128 / std::min(it.group.most_on_a_node, 16);
         }},
    // The pipeline joins the slices of a node's ranks, which saves messages but costs a copy.
    Rule{Algorithm::pairwise,
         [](const Case& it) {
           return (it.is(all_to_all, gather, scatter) || it.has_pair_counts()) &&
                  !it.call.swaps_in_place;
         },
         [](const Case& it) {
           return it.is(all_to_all) || it.has_pair_counts() || it.group.most_on_a_node == 1 ||
                  it.piece_bytes() >= it.chunk() / 2;
         }},
    Rule{Algorithm::pipeline,
         [](const Case& it) {
           return !it.is(all_to_all, barrier) && !it.has_pair_counts() && !it.scans();
         }},
    Rule{Algorithm::composed, [](const Case& it) { return it.scans() || it.call.swaps_in_place; }},
};

// Unrolled, so that the rules are inlined: the first one is on the path of every short call.
template <const auto& kRules, std::size_t kIndex = 0>
Algorithm first_that_is_best(const Case& it) {
  constexpr Rule kRule = kRules[kIndex];
  if constexpr (kIndex + 1 < kRules.size()) {
    if (!kRule.can_run(it) || !kRule.is_best(it)) return first_that_is_best<kRules, kIndex + 1>(it);
  }
  return kRule.algorithm;
}

[[gnu::noinline, gnu::pure]] std::optional<Algorithm> first_preferred(std::span<const Rule> rules,
                                                                      const Call& call,
                                                                      const GroupShape& group) {
  for (const Rule& rule : rules) {
    if (group.preferred[static_cast<std::size_t>(rule.algorithm)] && rule.can_run({call, group}))
      return rule.algorithm;
  }
  return std::nullopt;
}

template <const auto& kRules>
Algorithm select_from(const Case& it) {
  if (it.group.preferred.any()) [[unlikely]] {
    if (const std::optional preferred = first_preferred(kRules, it.call, it.group))
      return *preferred;
  }
  return first_that_is_best<kRules>(it);
}

Algorithm select_on_gpus(const Call& call, const GroupShape& group) {
  using enum Algorithm;
  if (!reduces(call.collective)) return nccl_move;
  if (scans(call.collective)) return composed;
  const DType input = call.input.dtype();
  if (input > DType::c128 || call.op > Op::max) return ordered_sum;
  // NCCL's min and max drop NaN.
  const bool compares_floats =
      is_castable_float(input) && (call.op == Op::min || call.op == Op::max);
  if (call.order == SumOrder::ordered || compares_floats) return ordered_sum;
  // NCCL has no reduce-scatter of uneven slices.
  if (call.collective == Collective::reduce_scatter_v) return ordered_in_node;
  if (call.order == SumOrder::native || (input != DType::f16 && input != DType::bf16))
    return nccl_sum;
  return group.nodes == group.ranks ? nccl_sum_widened : ordered_in_node;
}

}  // namespace

Algorithm select_algorithm(const Call& call, const GroupShape& group) {
  if (is_pairwise(call.collective)) return Algorithm::point_to_point;
  if (group.ranks == 1) return Algorithm::local_copy;
  if (call.has_factor || call.custom != nullptr) return Algorithm::composed;
  if (call.input.device() != Device::host) return select_on_gpus(call, group);
  const Case it{call, group};
  return group.nodes == 1 ? select_from<kOnOneNode>(it) : select_from<kAcrossNodes>(it);
}

// A flag is one step away and the tree's top is three or more, so flat flags are quicker until
// their lines, each of which travels to all members, fill the links between the domains.
bool selects_flag_tree(std::size_t members, std::size_t domains, const Preferences& preferred) {
  if (preferred[static_cast<std::size_t>(Algorithm::flat_flags)]) return false;
  if (preferred[static_cast<std::size_t>(Algorithm::flag_tree)]) return true;
  return members > (domains > 1 ? 8 : 16);
}

std::string_view name_of(Algorithm algorithm) {
  return kAlgorithmNames.at(static_cast<std::size_t>(algorithm));
}

Preferences parse_preferences(std::string_view names) {
  constexpr auto kFirst = static_cast<std::size_t>(Algorithm::node_eager);
  Preferences preferred;
  const auto known = std::span(kAlgorithmNames).first(preferred.size()).subspan(kFirst);
  for (const std::string_view name :
       names.empty() ? std::vector<std::string_view>() : split(names, ',')) {
    const auto found = std::ranges::find(known, name);
    if (found == known.end()) {
      refuse("MESHARD_ALGORITHMS names \"{}\", but the algorithms are {}", name, join(known));
    }
    preferred.set(kFirst + (found - known.begin()));
  }
  return preferred;
}

}  // namespace meshard::detail
