#include "fsdp/plan.hpp"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

// Parameters and shards start on a cache line in every dtype, so no two ranks write to one line.
constexpr std::size_t kAlignment = kCacheLine / 2;

// One is being filled by a pass while the other is being reduced.
constexpr std::size_t kGradRing = 2;

void lay_out(const Blueprint& blueprint, Plan& plan) {
  for (std::size_t unit = 0; unit < plan.units.size(); ++unit) {
    std::size_t end = 0;
    for (const int param : blueprint.units()[unit].params) {
      const auto count = static_cast<std::size_t>(element_count(blueprint.params()[param].shape));
      plan.params[param] = {.offset = end, .count = count};
      end += round_up(count, kAlignment);
      if (end + (plan.shard_count * plan.ranks) > kMaxCount) {
        refuse("{}: the model has too many elements to count", blueprint.units()[unit].label);
      }
    }
    plan.units[unit].shard_offset = plan.shard_count;
    plan.units[unit].shard_count = round_up(ceil_div(end, plan.ranks), kAlignment);
    plan.shard_count += plan.units[unit].shard_count;
  }
}

void link_users(const Blueprint& blueprint, Plan& plan) {
  for (int user = 0; user < std::ssize(plan.units); ++user) {
    std::vector<int>& needs = plan.units[user].needs;
    const auto need = [&](int unit) {
      if (plan.units[unit].shard_count == 0) return;
      if (std::find(needs.begin(), needs.end(), unit) != needs.end()) return;
      needs.push_back(unit);
      plan.units[unit].users.push_back(user);
    };
    need(user);
    for (const int param : blueprint.units()[user].tied) need(blueprint.params()[param].unit);
  }
}

/// Gives a slot of its own to each unit that has other users, or to all; the rest share a ring.
Plan::Slots assign_slots(Plan& plan, std::optional<int> Plan::Unit::* slot, bool own_for_all,
                         std::size_t ring_limit) {
  std::vector<int> resident;
  std::size_t sharers = 0;
  std::size_t longest = 0;
  for (int unit = 0; unit < std::ssize(plan.units); ++unit) {
    if (plan.flat_count(unit) == 0) continue;
    if (own_for_all || plan.units[unit].users.size() > 1) {
      resident.push_back(unit);
    } else {
      ++sharers;
      longest = std::max(longest, plan.flat_count(unit));
    }
  }
  Plan::Slots slots{.counts = {}, .ring = static_cast<int>(std::min(sharers, ring_limit))};
  slots.counts.assign(slots.ring, longest);
  for (const int unit : resident) {
    plan.units[unit].*slot = static_cast<int>(slots.counts.size());
    slots.counts.push_back(plan.flat_count(unit));
  }
  return slots;
}

std::size_t bytes_of(const Plan::Slots& slots, DType dtype) {
  return std::accumulate(slots.counts.begin(), slots.counts.end(), std::size_t{0}) * size_of(dtype);
}

}  // namespace

Plan::Plan(const Blueprint& blueprint, int group_size)
    : ranks(group_size), params(blueprint.params().size()), units(blueprint.units().size()) {
  lay_out(blueprint, *this);
  link_users(blueprint, *this);
  gather_slots = assign_slots(*this, &Unit::gather_slot, !blueprint.reshard_after_forward(),
                              static_cast<std::size_t>(blueprint.prefetch()) + 1);
  grad_slots = assign_slots(*this, &Unit::grad_slot, false, kGradRing);
  memory = {.shards = shard_count * sizeof(float),
            .shard_grads = shard_count * sizeof(float),
            .gathered = bytes_of(gather_slots, blueprint.param_dtype()),
            .pass_grads = bytes_of(grad_slots, blueprint.grad_dtype())};
}

Plan::Piece Plan::piece(const Blueprint& blueprint, int param, int rank) const {
  const Param& place = params[param];
  const Unit& unit = units[blueprint.params()[param].unit];
  const std::size_t shard_begin = rank * unit.shard_count;
  const std::size_t begin = std::max(place.offset, shard_begin);
  const std::size_t end = std::min(place.offset + place.count, shard_begin + unit.shard_count);
  if (begin >= end) return {};
  return {.shard_offset = unit.shard_offset + (begin - shard_begin),
          .param_offset = begin - place.offset,
          .count = end - begin};
}

std::string Plan::describe(const Blueprint& blueprint) const {
  const auto place = [](const std::optional<int>& slot) {
    return slot ? fmt::format("slot {}", *slot) : "the ring";
  };
  std::string text = fmt::format(
      "FSDP over {}: shards {}, their gradients {}, gathered {} (ring of {}), gradients of passes "
      "{} (ring of {})",
      counted(ranks, "rank"), describe_bytes(memory.shards), describe_bytes(memory.shard_grads),
      describe_bytes(memory.gathered), gather_slots.ring, describe_bytes(memory.pass_grads),
      grad_slots.ring);
  for (std::size_t unit = 0; unit < units.size(); ++unit) {
    text += fmt::format("\n  {}: {} elements a rank, gathered in {}, gradient in {}",
                        blueprint.units()[unit].label, units[unit].shard_count,
                        place(units[unit].gather_slot), place(units[unit].grad_slot));
  }
  return text;
}

}  // namespace meshard::detail
