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

int shard_group_for(Plan& plan, const Roles& roles, int unit) {
  const Axes axes = roles.shard_axes(unit);
  const auto shard_group =
      static_cast<int>(std::ranges::find(plan.shard_groups, axes, &Plan::ShardGroup::axes) -
                       plan.shard_groups.begin());
  if (shard_group == std::ssize(plan.shard_groups)) {
    plan.shard_groups.push_back(
        {.axes = axes, .ranks = static_cast<std::size_t>(roles.size_of(axes))});
  }
  return shard_group;
}

/// Returns the elements of the unit's buckets, which it adds to the plan.
std::size_t fill_buckets(const ModelSpec& spec, const Roles& roles, Plan& plan, int unit) {
  const auto first = std::ssize(plan.buckets);
  std::size_t all = 0;
  for (const int index : spec.units()[unit].params) {
    const ModelSpec::Param& param = spec.params()[index];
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

void lay_out(const ModelSpec& spec, Plan& plan) {
  const Roles roles(spec);
  std::size_t all = 0;
  for (int index = 0; index < std::ssize(plan.units); ++index) {
    Plan::Unit& unit = plan.units[index];
    unit.shard_group = shard_group_for(plan, roles, index);
    const std::size_t ranks = plan.shard_groups[unit.shard_group].ranks;
    const auto first = static_cast<int>(plan.buckets.size());
    all += fill_buckets(spec, roles, plan, index);
    if (all > kMaxCount) {
      refuse("{}: the model has too many elements to count", spec.units()[index].label);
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

void link_users(const ModelSpec& spec, Plan& plan) {
  for (int user = 0; user < std::ssize(plan.units); ++user) {
    std::vector<int>& needs = plan.units[user].needs;
    const auto need = [&](int unit) {
      if (plan.units[unit].buckets.empty()) return;
      if (std::find(needs.begin(), needs.end(), unit) != needs.end()) return;
      needs.push_back(unit);
      plan.units[unit].users.push_back(user);
    };
    need(user);
    for (const int param : spec.units()[user].tied) need(spec.params()[param].unit);
  }
}

std::size_t bytes_of(const std::vector<Plan::Slot>& slots) {
  return std::accumulate(slots.begin(), slots.end(), std::size_t{0},
                         [](std::size_t sum, const Plan::Slot& slot) { return sum + slot.bytes; });
}

void plan_gradients(const ModelSpec& spec, Plan& plan) {
  const auto own_slots = static_cast<int>(plan.shard_groups.size()) * Plan::kGradRing;
  plan.grad_slots.assign(own_slots + plan.units.size(), {});
  for (int shard_group = 0; shard_group < std::ssize(plan.shard_groups); ++shard_group) {
    plan.shard_groups[shard_group].grad_ring = {.first = shard_group * Plan::kGradRing};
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
      if (spec.options().local_accumulation) unit.local_bytes += bucket.count * sizeof(float);
      plan.memory.shard_grads += bucket.shard_count * size_of(bucket.policy.reduce);
    }
    plan.memory.local_grads += unit.local_bytes;
    if (unit.users.size() > 1) {
      unit.grad_slot = own_slots + index;
      plan.grad_slots[own_slots + index] = {unit.shard_group, unit.grad_bytes};
    } else if (unit.grad_bytes > 0) {
      Plan::Ring& ring = plan.shard_groups[unit.shard_group].grad_ring;
      ring.size = std::min(ring.size + 1, Plan::kGradRing);
      const std::size_t longest = std::max(plan.grad_slots[ring.first].bytes, unit.grad_bytes);
      std::fill_n(plan.grad_slots.begin() + ring.first, ring.size,
                  Plan::Slot{unit.shard_group, longest});
    }
  }
  plan.memory.pass_grads = bytes_of(plan.grad_slots);
}

/// A unit that is kept, or has other users, gets a slot of its own. The rest share rings.
void plan_gathers(const ModelSpec& spec, Plan& plan, int prefetch) {
  plan.prefetch = prefetch;
  plan.gather_slots.clear();
  std::vector<std::size_t> sharers(plan.shard_groups.size());
  std::vector<std::size_t> longest(plan.shard_groups.size());
  for (int index = 0; index < std::ssize(plan.units); ++index) {
    Plan::Unit& unit = plan.units[index];
    if (unit.gather_bytes == 0) continue;
    const bool reshards = spec.units()[index].options.reshard_after_forward.value_or(
        spec.options().reshard_after_forward);
    if (reshards && unit.users.size() == 1) {
      ++sharers[unit.shard_group];
      longest[unit.shard_group] = std::max(longest[unit.shard_group], unit.gather_bytes);
    } else {
      unit.gather_slot = static_cast<int>(plan.gather_slots.size());
      plan.gather_slots.push_back({unit.shard_group, unit.gather_bytes});
    }
  }
  for (int shard_group = 0; shard_group < std::ssize(plan.shard_groups); ++shard_group) {
    const std::size_t size = std::min(sharers[shard_group], static_cast<std::size_t>(prefetch) + 1);
    plan.shard_groups[shard_group].gather_ring = {static_cast<int>(plan.gather_slots.size()),
                                                  static_cast<int>(size)};
    plan.gather_slots.insert(plan.gather_slots.end(), size, {shard_group, longest[shard_group]});
  }
  plan.memory.gathered = bytes_of(plan.gather_slots);
}

void check_budget(const ModelSpec& spec, const Plan& plan) {
  const std::size_t needed = plan.memory.total();
  const std::size_t budget = spec.options().memory_budget.value_or(needed);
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
                        spec.units()[largest - plan.units.begin()].label,
                        describe_bytes(largest->gather_bytes + largest->grad_bytes)));
}

}  // namespace

Plan::Plan(const ModelSpec& spec) : params(spec.params().size()), units(spec.units().size()) {
  lay_out(spec, *this);
  link_users(spec, *this);
  memory.norms = (kernels::kNormWorkspace * sizeof(double)) +
                 ((kernels::kGradCheckWords + params.size()) * sizeof(std::int32_t));
  plan_gradients(spec, *this);

  const FsdpOptions& options = spec.options();
  const int deepest = std::max(static_cast<int>(units.size()) - 1, 0);
  int too_deep =
      std::min(options.prefetch.value_or(options.memory_budget ? deepest : 1), deepest) + 1;
  int fits = options.memory_budget ? 0 : too_deep - 1;
  while (too_deep - fits > 1) {
    plan_gathers(spec, *this, (fits + too_deep) / 2);
    (memory.total() <= options.memory_budget ? fits : too_deep) = prefetch;
  }
  plan_gathers(spec, *this, fits);
  check_budget(spec, *this);
}

void Plan::give_gradients(const ModelSpec& spec, int bucket) {
  buckets[bucket].has_grads = true;
  plan_gradients(spec, *this);
  check_budget(spec, *this);
}

Plan::Piece Plan::piece(const ModelSpec& spec, int param, int member) const {
  const Param& place = params[param];
  const std::size_t shard_count = buckets[place.bucket].shard_count;
  const std::size_t shard_begin = member * shard_count;
  const std::size_t begin = std::max(place.offset, shard_begin);
  const std::size_t end =
      std::min(place.offset + spec.params()[param].count, shard_begin + shard_count);
  if (begin >= end) return {};
  return {.shard_offset = begin - shard_begin,
          .part_offset = begin - place.offset,
          .count = end - begin};
}

std::string Plan::describe(const ModelSpec& spec) const {
  std::string text = fmt::format(
      "FSDP on {}: shards {}, their gradients {}, gathered {} (prefetch {}), gradients of passes "
      "{}, "
      "local gradients {}",
      describe_axes(spec.mesh().axes()), describe_bytes(memory.shards),
      describe_bytes(memory.shard_grads), describe_bytes(memory.gathered), prefetch,
      describe_bytes(memory.pass_grads), describe_bytes(memory.local_grads));
  for (const Bucket& bucket : buckets) {
    text += fmt::format(
        "\n  {}: {} elements a rank of [{}], {}, {}", spec.units()[bucket.unit].label,
        bucket.shard_count, join(shard_groups[units[bucket.unit].shard_group].axes),
        detail::describe(bucket.policy),
        bucket.has_grads ? fmt::format("then over [{}]", join(bucket.sum_axes)) : "frozen");
  }
  return text;
}

}  // namespace meshard::detail
