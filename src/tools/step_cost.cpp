#include "tools/step_cost.hpp"

#include <algorithm>

#include "fsdp/gather_schedule.hpp"

namespace meshard::tools {
namespace {

using detail::Plan;
using Kind = StepEvent::Kind;

struct GroupShape {
  double ranks = 1;
  double nodes = 1;

  [[nodiscard]] double on_a_node() const { return ranks / nodes; }
};

GroupShape shape_of_group(const detail::MeshShape& mesh, const detail::Axes& axes,
                          int ranks_per_node) {
  if (axes.empty()) return {};
  std::vector<int> nodes = mesh.slice(0, axes);
  const auto ranks = static_cast<double>(nodes.size());
  for (int& each : nodes) each /= ranks_per_node;
  std::ranges::sort(nodes);
  return {ranks, static_cast<double>(std::ranges::unique(nodes).begin() - nodes.begin())};
}

Traffic of_gather(GroupShape group, double bytes, Device device) {
  // A node's ranks share the network's work. On the host they also share the result.
  const double remote = bytes * (group.nodes - 1) / group.ranks;
  return {device == Device::host ? 0 : (bytes * (group.ranks - 1) / group.ranks) - remote, remote};
}

Traffic of_reduce_scatter(GroupShape group, double count, DType dtype) {
  const auto term = static_cast<double>(size_of(dtype));
  // A node's partial sums are f32, but a rank that is alone on its node has none.
  const double partial = group.on_a_node() == 1 ? term : sizeof(float);
  return {count * term * (1 - (1 / group.on_a_node())),
          count * partial * (group.nodes - 1) / group.ranks};
}

}  // namespace

std::vector<StepEvent> schedule_of_step(const detail::ModelSpec& spec, const Plan& plan) {
  detail::GatherSchedule gathers(spec, plan);
  std::vector<StepEvent> events;
  const auto pass = [&](int unit, bool backward) {
    for (const auto& [gathered, from_node] : gathers.begin_pass({unit, backward}))
      events.push_back({Kind::gather, gathered, gathers.slot_of(gathered), from_node});
    events.push_back({backward ? Kind::backward : Kind::forward, unit});
    gathers.end_pass({unit, backward});
  };
  const auto count = static_cast<int>(plan.units.size());
  for (int unit = 0; unit < count; ++unit) pass(unit, /*backward=*/false);
  for (int unit = count - 1; unit >= 0; --unit) {
    pass(unit, /*backward=*/true);
    for (const int needed : plan.units[unit].needs) {
      const Plan::Unit& reduced = plan.units[needed];
      if (reduced.users.front() != unit || reduced.grad_bytes == 0) continue;
      const bool has_replicas = std::ranges::any_of(
          reduced.buckets, [&](int bucket) { return !plan.buckets[bucket].sum_axes.empty(); });
      if (!has_replicas || plan.shard_groups[reduced.shard_group].ranks > 1)
        events.push_back({Kind::reduce_scatter, needed});
      if (has_replicas) events.push_back({Kind::all_reduce, needed});
    }
  }
  return events;
}

Traffic traffic_of(const StepEvent& event, const detail::ModelSpec& spec, const Plan& plan,
                   int ranks_per_node, Device device) {
  if (event.kind == Kind::forward || event.kind == Kind::backward) return {};
  const Plan::Unit& unit = plan.units[event.unit];
  const GroupShape shards =
      shape_of_group(spec.mesh(), plan.shard_groups[unit.shard_group].axes, ranks_per_node);
  if (event.kind == Kind::gather) {
    std::size_t bytes = 0;
    for (const int number : unit.buckets)
      bytes += plan.buckets[number].payload_bytes(plan.buckets[number].count);
    return of_gather(event.from_node ? GroupShape{shards.on_a_node(), 1} : shards,
                     static_cast<double>(bytes), device);
  }
  Traffic all;
  const auto add = [&](Traffic more) {
    all = {all.inside_nodes + more.inside_nodes, all.between_nodes + more.between_nodes};
  };
  for (const int number : unit.buckets) {
    const Plan::Bucket& bucket = plan.buckets[number];
    if (!bucket.has_grads) continue;
    if (event.kind == Kind::reduce_scatter) {
      add(of_reduce_scatter(shards, static_cast<double>(bucket.count), bucket.policy.grad));
      continue;
    }
    // An all_reduce is a reduce_scatter, and a gather that every rank needs a copy of.
    const GroupShape replicas = shape_of_group(spec.mesh(), bucket.sum_axes, ranks_per_node);
    const auto count = static_cast<double>(bucket.shard_count);
    add(of_reduce_scatter(replicas, count,
                          shards.ranks == 1 ? bucket.policy.grad : bucket.policy.reduce));
    add(of_gather(replicas, count * static_cast<double>(size_of(bucket.policy.reduce)),
                  Device::cuda));
  }
  return all;
}

}  // namespace meshard::tools
