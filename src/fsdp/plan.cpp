#include "fsdp/plan.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "kernels/grad_check.hpp"
#include "kernels/update.hpp"

namespace meshard::detail {
namespace {

// Parameters and shards start on a cache line in every dtype, so no two ranks write to one line.
// They also start on a block, so that a block has one parameter and one owner.
std::size_t alignment_of(const Plan::Bucket& bucket) {
  const bool has_bytes = bucket.block > 0 || size_of(bucket.policy.stored) == 1;
  return std::max(has_bytes ? kCacheLine : kCacheLine / 2, bucket.block);
}

std::size_t fewest_on_a_node(const ModelSpec& spec, const Axes& axes, std::size_t ranks) {
  const std::vector<int>& nodes = spec.placement().nodes;
  std::size_t fewest = ranks;
  std::vector<bool> is_seen(nodes.size());
  for (int first = 0; first < std::ssize(nodes) && fewest > 1; ++first) {
    if (is_seen[first]) continue;
    std::map<int, std::size_t> ranks_on;
    for (const int position : spec.mesh().slice(first, axes)) {
      is_seen[position] = true;
      ++ranks_on[nodes[position]];
    }
    for (const auto& [node, count] : ranks_on) fewest = std::min(fewest, count);
  }
  return fewest;
}

int shard_group_for(const ModelSpec& spec, Plan& plan, const Roles& roles, int unit) {
  const Axes axes = roles.shard_axes(unit);
  const int level = spec.units()[unit].options.level;
  const auto found = std::ranges::find_if(plan.shard_groups, [&](const Plan::ShardGroup& group) {
    return group.axes == axes && group.level == level;
  });
  const auto shard_group = static_cast<int>(found - plan.shard_groups.begin());
  if (shard_group == std::ssize(plan.shard_groups)) {
    const auto ranks = static_cast<std::size_t>(roles.size_of(axes));
    plan.shard_groups.push_back({.axes = axes,
                                 .level = level,
                                 .ranks = ranks,
                                 .fewest_on_a_node = fewest_on_a_node(spec, axes, ranks)});
  }
  return shard_group;
}

/// Returns the elements of the unit's buckets, which it adds to the plan.
std::size_t fill_buckets(const ModelSpec& spec, const Roles& roles, Plan& plan, int unit) {
  const auto first = std::ssize(plan.buckets);
  std::size_t all = 0;
  for (const int index : spec.units()[unit].params) {
    const ModelSpec::Param& param = spec.params()[index];
    const Plan::Bucket kind{
        .unit = unit,
        .policy = param.policy,
        .sum_axes = roles.sum_axes(index),
        .repeats = roles.repeats(index),
        .has_grads = param.trainable,
        .block = static_cast<std::size_t>(param.policy.quantize ? spec.options().block_size : 0)};
    auto bucket = std::find_if(
        plan.buckets.begin() + first, plan.buckets.end(), [&](const Plan::Bucket& each) {
          return each.policy == kind.policy && each.sum_axes == kind.sum_axes &&
                 each.repeats == kind.repeats && each.has_grads == kind.has_grads;
        });
    if (bucket == plan.buckets.end()) bucket = plan.buckets.insert(bucket, kind);
    plan.params[index] = {.bucket = static_cast<int>(bucket - plan.buckets.begin()),
                          .offset = bucket->count};
    bucket->params.push_back(index);
    bucket->count += round_up(param.room, alignment_of(kind));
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
    unit.shard_group = shard_group_for(spec, plan, roles, index);
    Plan::ShardGroup& group = plan.shard_groups[unit.shard_group];
    const auto first = static_cast<int>(plan.buckets.size());
    all += fill_buckets(spec, roles, plan, index);
    if (all > kMaxCount) {
      refuse("{}: the model has too many elements to count", spec.units()[index].label);
    }
    for (int number = first; number < std::ssize(plan.buckets); ++number) {
      Plan::Bucket& bucket = plan.buckets[number];
      bucket.shard_count = round_up(ceil_div(bucket.count, group.ranks), alignment_of(bucket));
      bucket.count = bucket.shard_count * group.ranks;
      bucket.in_place = group.ranks == 1 && bucket.policy.stored == bucket.policy.param &&
                        bucket.block == 0 && !spec.offloads();
      bucket.gather_offset = unit.gather_bytes;
      if (bucket.dequantizes()) {
        unit.gather_bytes += bucket.count * size_of(bucket.policy.param);
        group.code_bytes = std::max(group.code_bytes, bucket.payload_bytes(bucket.count));
      } else if (!bucket.in_place) {
        unit.gather_bytes += bucket.payload_bytes(bucket.count);
      }
      if (bucket.count > 0) unit.buckets.push_back(number);
    }
  }
}

// The room for a gradient does not depend on what is frozen, so unfreezing leaves it as it is.
void plan_staging(const ModelSpec& spec, Plan& plan) {
  for (const Plan::Bucket& bucket : plan.buckets) {
    if (!spec.offloads()) break;
    plan.upload_bytes =
        std::max(plan.upload_bytes, bucket.shard_count * size_of(bucket.policy.stored));
    if (!is_trainable_dtype(bucket.policy.stored)) continue;
    plan.download_bytes =
        std::max(plan.download_bytes, bucket.shard_count * size_of(bucket.policy.reduce));
  }
  plan.memory.staging = plan.upload_bytes + plan.download_bytes;
  for (const Plan::ShardGroup& group : plan.shard_groups) plan.memory.staging += group.code_bytes;
}

void count_shards(const ModelSpec& spec, Plan& plan) {
  FsdpMemory& memory = plan.memory;
  memory.shards = memory.shard_grads = 0;
  for (const Plan::Bucket& bucket : plan.buckets) {
    memory.shards += bucket.shard_count * size_of(bucket.policy.stored);
    if (bucket.has_grads) memory.shard_grads += bucket.shard_count * size_of(bucket.policy.reduce);
  }
  memory.norms = (kernels::kNormWorkspace * sizeof(double)) +
                 ((kernels::kGradCheckWords + plan.params.size()) * sizeof(std::int32_t));
  if (spec.offloads()) count_as_offloaded(memory);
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
  plan.memory.local_grads = 0;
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
    }
    plan.memory.local_grads += unit.local_bytes;
    if (unit.users.size() > 1 || spec.units()[index].options.encloses) {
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
  count_shards(spec, plan);
}

/// What becomes of a unit's gathered copy after forward.
enum class AfterForward : std::uint8_t { dropped, kept_by_node, kept };

AfterForward after_forward(const ModelSpec& spec, const Plan& plan, int index) {
  const UnitOptions& options = spec.units()[index].options;
  const Plan::Unit& unit = plan.units[index];
  const Plan::ShardGroup& group = plan.shard_groups[unit.shard_group];
  if (!options.reshard_after_forward.value_or(spec.options().reshard_after_forward) ||
      unit.users.size() > 1 || options.encloses) {
    return AfterForward::kept;
  }
  if (!options.reshard_within_node.value_or(spec.options().reshard_within_node) ||
      group.fewest_on_a_node == group.ranks) {
    return AfterForward::dropped;
  }
  // Where a node has one gathered copy, node shards of the values would only be a second one.
  const bool has_one_copy = spec.placement().device == Device::host || group.fewest_on_a_node == 1;
  const bool has_codes = std::ranges::any_of(
      unit.buckets, [&](int bucket) { return plan.buckets[bucket].dequantizes(); });
  return has_one_copy && !has_codes ? AfterForward::kept : AfterForward::kept_by_node;
}

void plan_node_shards(const ModelSpec& spec, Plan& plan) {
  for (int index = 0; index < std::ssize(plan.units); ++index) {
    if (after_forward(spec, plan, index) != AfterForward::kept_by_node) continue;
    Plan::Unit& unit = plan.units[index];
    const Plan::ShardGroup& group = plan.shard_groups[unit.shard_group];
    for (const int number : unit.buckets) {
      Plan::Bucket& bucket = plan.buckets[number];
      bucket.node_offset = unit.node_bytes;
      unit.node_bytes +=
          bucket.payload_bytes(ceil_div(group.ranks, group.fewest_on_a_node) * bucket.shard_count);
    }
    plan.memory.node_shards += unit.node_bytes;
  }
}

/// A unit that is kept gets a slot of its own. The rest share rings.
void plan_gathers(const ModelSpec& spec, Plan& plan, int prefetch) {
  plan.prefetch = prefetch;
  plan.gather_slots.clear();
  std::vector<std::size_t> sharers(plan.shard_groups.size());
  std::vector<std::size_t> longest(plan.shard_groups.size());
  for (int index = 0; index < std::ssize(plan.units); ++index) {
    Plan::Unit& unit = plan.units[index];
    if (unit.gather_bytes == 0) continue;
    if (after_forward(spec, plan, index) != AfterForward::kept) {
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

void count_as_offloaded(FsdpMemory& memory) {
  memory.offloaded = memory.shards + memory.shard_grads + memory.norms;
  memory.shards = memory.shard_grads = memory.norms = 0;
}

std::size_t Plan::Bucket::payload_bytes(std::size_t elements) const {
  if (block == 0) return elements * size_of(policy.param);
  return elements + round_up(elements / block * sizeof(BFloat16), kCacheLine);
}

Plan::Plan(const ModelSpec& spec) : params(spec.params().size()), units(spec.units().size()) {
  lay_out(spec, *this);
  link_users(spec, *this);
  plan_staging(spec, *this);
  plan_node_shards(spec, *this);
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

void Plan::give_gradients(const ModelSpec& spec, const std::set<int>& unfrozen) {
  for (const int bucket : unfrozen) buckets[bucket].has_grads = true;
  plan_gradients(spec, *this);
  check_budget(spec, *this);
}

Plan::Piece Plan::piece(const ModelSpec& spec, int param, int member) const {
  return piece(param, spec.params()[param].count, member);
}

Plan::Piece Plan::piece(int param, std::size_t count, int member) const {
  const Param& place = params[param];
  const std::size_t shard_count = buckets[place.bucket].shard_count;
  const std::size_t shard_begin = member * shard_count;
  const std::size_t begin = std::max(place.offset, shard_begin);
  const std::size_t end = std::min(place.offset + count, shard_begin + shard_count);
  if (begin >= end) return {};
  return {.shard_offset = begin - shard_begin,
          .part_offset = begin - place.offset,
          .count = end - begin};
}

std::string Plan::describe(const ModelSpec& spec) const {
  std::string text = fmt::format(
      "FSDP on {}: shards {}, their gradients {}, gathered {} (prefetch {}), gradients of passes "
      "{}, "
      "local gradients {}, node shards {}, staging {}, offloaded {}",
      describe_axes(spec.mesh().axes()), describe_bytes(memory.shards),
      describe_bytes(memory.shard_grads), describe_bytes(memory.gathered), prefetch,
      describe_bytes(memory.pass_grads), describe_bytes(memory.local_grads),
      describe_bytes(memory.node_shards), describe_bytes(memory.staging),
      describe_bytes(memory.offloaded));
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
