#include "fsdp/plan.hpp"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "kernels/grad_check.hpp"
#include "kernels/update.hpp"

namespace meshard::detail {
namespace {

// Parameters and shards start on a cache line in every dtype, so no two ranks write to one line.
constexpr std::size_t kAlignment = kCacheLine / 2;

int lane_for(Plan& plan, const Roles& roles, int unit) {
  const Axes axes = roles.shard_axes(unit);
  const auto lane =
      static_cast<int>(std::ranges::find(plan.lanes, axes, &Plan::Lane::axes) - plan.lanes.begin());
  if (lane == std::ssize(plan.lanes)) {
    plan.lanes.push_back({.axes = axes, .ranks = static_cast<std::size_t>(roles.size_of(axes))});
  }
  return lane;
}

/// Returns the elements of the unit's buckets, which it adds to the plan.
std::size_t fill_buckets(const Blueprint& blueprint, const Roles& roles, Plan& plan, int unit) {
  const auto first = std::ssize(plan.buckets);
  std::size_t all = 0;
  for (const int index : blueprint.units()[unit].params) {
    const Blueprint::Param& param = blueprint.params()[index];
    const Plan::Bucket kind{.unit = unit,
                            .policy = param.policy,
                            .sum_axes = roles.sum_axes(index),
                            .repeats = roles.repeats(index),
                            .has_grads = param.trainable};
    auto bucket = std::find_if(
        plan.buckets.begin() + first, plan.buckets.end(), [&](const Plan::Bucket& each) {
          return each.policy == kind.policy && each.sum_axes == kind.sum_axes &&
                 each.repeats == kind.repeats && each.has_grads == kind.has_grads;
        });
    if (bucket == plan.buckets.end()) bucket = plan.buckets.insert(bucket, kind);
    plan.params[index] = {.bucket = static_cast<int>(bucket - plan.buckets.begin()),
                          .offset = bucket->count};
    bucket->params.push_back(index);
    bucket->count += round_up(param.room, kAlignment);
    all += param.room;
    if (all > kMaxCount) break;
  }
  return all;
}

void lay_out(const Blueprint& blueprint, Plan& plan) {
  const Roles roles(blueprint);
  std::size_t all = 0;
  for (int index = 0; index < std::ssize(plan.units); ++index) {
    Plan::Unit& unit = plan.units[index];
    unit.lane = lane_for(plan, roles, index);
    const std::size_t ranks = plan.lanes[unit.lane].ranks;
    const auto first = static_cast<int>(plan.buckets.size());
    all += fill_buckets(blueprint, roles, plan, index);
    if (all > kMaxCount) {
      refuse("{}: the model has too many elements to count", blueprint.units()[index].label);
    }
    for (int number = first; number < std::ssize(plan.buckets); ++number) {
      Plan::Bucket& bucket = plan.buckets[number];
      bucket.shard_count = round_up(ceil_div(bucket.count, ranks), kAlignment);
      bucket.count = bucket.shard_count * ranks;
      bucket.in_place = ranks == 1 && bucket.policy.stored == bucket.policy.param;
      bucket.gather_offset = unit.gather_bytes;
      if (!bucket.in_place) unit.gather_bytes += bucket.count * size_of(bucket.policy.param);
      if (bucket.count > 0) unit.buckets.push_back(number);
      plan.memory.shards += bucket.shard_count * size_of(bucket.policy.stored);
    }
  }
}

void link_users(const Blueprint& blueprint, Plan& plan) {
  for (int user = 0; user < std::ssize(plan.units); ++user) {
    std::vector<int>& needs = plan.units[user].needs;
    const auto need = [&](int unit) {
      if (plan.units[unit].buckets.empty()) return;
      if (std::find(needs.begin(), needs.end(), unit) != needs.end()) return;
      needs.push_back(unit);
      plan.units[unit].users.push_back(user);
    };
    need(user);
    for (const int param : blueprint.units()[user].tied) need(blueprint.params()[param].unit);
  }
}

std::size_t bytes_of(const std::vector<Plan::Slot>& slots) {
  return std::accumulate(slots.begin(), slots.end(), std::size_t{0},
                         [](std::size_t sum, const Plan::Slot& slot) { return sum + slot.bytes; });
}

void plan_gradients(const Blueprint& blueprint, Plan& plan) {
  const auto own_slots = static_cast<int>(plan.lanes.size()) * Plan::kGradRing;
  plan.grad_slots.assign(own_slots + plan.units.size(), {});
  for (int lane = 0; lane < std::ssize(plan.lanes); ++lane) {
    plan.lanes[lane].grad_ring = {.first = lane * Plan::kGradRing};
  }
  plan.memory.shard_grads = plan.memory.local_grads = 0;
  for (int index = 0; index < std::ssize(plan.units); ++index) {
    Plan::Unit& unit = plan.units[index];
    unit.grad_bytes = unit.local_bytes = 0;
    for (const int number : unit.buckets) {
      Plan::Bucket& bucket = plan.buckets[number];
      if (!bucket.has_grads) continue;
      bucket.grad_offset = unit.grad_bytes;
      bucket.local_offset = unit.local_bytes;
      unit.grad_bytes += bucket.count * size_of(bucket.policy.grad);
      if (blueprint.options().local_accumulation) unit.local_bytes += bucket.count * sizeof(float);
      plan.memory.shard_grads += bucket.shard_count * size_of(bucket.policy.reduce);
    }
    plan.memory.local_grads += unit.local_bytes;
    if (unit.users.size() > 1) {
      unit.grad_slot = own_slots + index;
      plan.grad_slots[own_slots + index] = {unit.lane, unit.grad_bytes};
    } else if (unit.grad_bytes > 0) {
      Plan::Ring& ring = plan.lanes[unit.lane].grad_ring;
      ring.size = std::min(ring.size + 1, Plan::kGradRing);
      const std::size_t longest = std::max(plan.grad_slots[ring.first].bytes, unit.grad_bytes);
      std::fill_n(plan.grad_slots.begin() + ring.first, ring.size, Plan::Slot{unit.lane, longest});
    }
  }
  plan.memory.pass_grads = bytes_of(plan.grad_slots);
}

/// A unit that is kept, or has other users, gets a slot of its own. The rest share rings.
void plan_gathers(const Blueprint& blueprint, Plan& plan, int prefetch) {
  plan.prefetch = prefetch;
  plan.gather_slots.clear();
  std::vector<std::size_t> sharers(plan.lanes.size());
  std::vector<std::size_t> longest(plan.lanes.size());
  for (int index = 0; index < std::ssize(plan.units); ++index) {
    Plan::Unit& unit = plan.units[index];
    if (unit.gather_bytes == 0) continue;
    const bool reshards = blueprint.units()[index].options.reshard_after_forward.value_or(
        blueprint.options().reshard_after_forward);
    if (reshards && unit.users.size() == 1) {
      ++sharers[unit.lane];
      longest[unit.lane] = std::max(longest[unit.lane], unit.gather_bytes);
    } else {
      unit.gather_slot = static_cast<int>(plan.gather_slots.size());
      plan.gather_slots.push_back({unit.lane, unit.gather_bytes});
    }
  }
  for (int lane = 0; lane < std::ssize(plan.lanes); ++lane) {
    const std::size_t size = std::min(sharers[lane], static_cast<std::size_t>(prefetch) + 1);
    plan.lanes[lane].gather_ring = {static_cast<int>(plan.gather_slots.size()),
                                    static_cast<int>(size)};
    plan.gather_slots.insert(plan.gather_slots.end(), size, {lane, longest[lane]});
  }
  plan.memory.gathered = bytes_of(plan.gather_slots);
}

void check_budget(const Blueprint& blueprint, const Plan& plan) {
  const std::size_t needed = plan.memory.total();
  const std::size_t budget = blueprint.options().memory_budget.value_or(needed);
  if (needed <= budget) return;
  const auto largest = std::ranges::max_element(
      plan.units, {}, [](const Plan::Unit& unit) { return unit.gather_bytes + unit.grad_bytes; });
  refuse(
      "the memory budget is {} ({} bytes), but with a prefetch of {} the model needs {} ({} "
      "bytes); {}raise the budget, shard over more ranks{}",
      describe_bytes(budget), budget, plan.prefetch, describe_bytes(needed), needed,
      plan.prefetch > 0 ? "build it with a lower prefetch, " : "",
      largest == plan.units.end()
          ? ""
          : fmt::format(", or divide its largest, {}, which takes {} in a backward pass",
                        blueprint.units()[largest - plan.units.begin()].label,
                        describe_bytes(largest->gather_bytes + largest->grad_bytes)));
}

}  // namespace

Plan::Plan(const Blueprint& blueprint)
    : params(blueprint.params().size()), units(blueprint.units().size()) {
  lay_out(blueprint, *this);
  link_users(blueprint, *this);
  memory.norms = (kernels::kNormWorkspace * sizeof(double)) +
                 ((kernels::kGradCheckWords + params.size()) * sizeof(std::int32_t));
  plan_gradients(blueprint, *this);

  const FsdpOptions& options = blueprint.options();
  const int deepest = std::max(static_cast<int>(units.size()) - 1, 0);
  int too_deep =
      std::min(options.prefetch.value_or(options.memory_budget ? deepest : 1), deepest) + 1;
  int fits = options.memory_budget ? 0 : too_deep - 1;
  while (too_deep - fits > 1) {
    plan_gathers(blueprint, *this, (fits + too_deep) / 2);
    (memory.total() <= options.memory_budget ? fits : too_deep) = prefetch;
  }
  plan_gathers(blueprint, *this, fits);
  check_budget(blueprint, *this);
}

void Plan::give_gradients(const Blueprint& blueprint, int bucket) {
  buckets[bucket].has_grads = true;
  plan_gradients(blueprint, *this);
  check_budget(blueprint, *this);
}

Plan::Piece Plan::piece(const Blueprint& blueprint, int param, int member) const {
  const Param& place = params[param];
  const std::size_t shard_count = buckets[place.bucket].shard_count;
  const std::size_t shard_begin = member * shard_count;
  const std::size_t begin = std::max(place.offset, shard_begin);
  const std::size_t end =
      std::min(place.offset + blueprint.params()[param].count, shard_begin + shard_count);
  if (begin >= end) return {};
  return {.shard_offset = begin - shard_begin,
          .part_offset = begin - place.offset,
          .count = end - begin};
}

std::string Plan::describe(const Blueprint& blueprint) const {
  std::string text = fmt::format(
      "FSDP on {}: shards {}, their gradients {}, gathered {} (prefetch {}), gradients of passes "
      "{}, "
      "local gradients {}",
      describe_axes(blueprint.mesh().axes()), describe_bytes(memory.shards),
      describe_bytes(memory.shard_grads), describe_bytes(memory.gathered), prefetch,
      describe_bytes(memory.pass_grads), describe_bytes(memory.local_grads));
  for (const Bucket& bucket : buckets) {
    text += fmt::format(
        "\n  {}: {} elements a rank of [{}], {}, {}", blueprint.units()[bucket.unit].label,
        bucket.shard_count, join(lanes[units[bucket.unit].lane].axes),
        detail::describe(bucket.policy),
        bucket.has_grads ? fmt::format("then over [{}]", join(bucket.sum_axes)) : "frozen");
  }
  return text;
}

}  // namespace meshard::detail
