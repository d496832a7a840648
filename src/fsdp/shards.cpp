#include "fsdp/shards.hpp"

#include "comm/api/mesh_state.hpp"

namespace meshard::detail {

Shards::Shards(const ModelSpec& model, const Mesh& mesh, Communicator& all, DeviceStream& passes)
    : spec(model),
      plan(model),
      everyone(all),
      device(all.environment().device()),
      compute(passes),
      kernels(kernels::launcher_for(passes)),
      shard_device(model.offloads() ? all.environment().host() : device),
      shard_stream(model.offloads() ? shard_device.caller_stream() : passes),
      shard_kernels(kernels::launcher_for(shard_stream)),
      buckets(plan.buckets.size()) {
  for (const Plan::ShardGroup& shard_group : plan.shard_groups)
    shard_groups.push_back(&group_along(mesh, shard_group.axes));
  for (std::size_t index = 0; index < buckets.size(); ++index) {
    const Axes& axes = plan.buckets[index].sum_axes;
    if (!axes.empty()) groups.insert(buckets[index].replicas = &group_along(mesh, axes));
  }
  groups.insert(shard_groups.begin(), shard_groups.end());
  groups.insert(&everyone);
  const Roles roles(spec);
  for (int param = 0; param < std::ssize(plan.params); ++param) {
    is_first_copy.push_back(
        std::ranges::all_of(roles.copy_axes(param),
                            [&](const std::string& axis) { return mesh.coordinate(axis) == 0; }));
  }
  // One rank may be out of memory alone, and the others must not wait for it.
  everyone.bootstrap().all_or_none("allocating shards", [&] {
    for (std::size_t index = 0; index < buckets.size(); ++index) {
      const Plan::Bucket& planned = plan.buckets[index];
      buckets[index].values = allocate_with_shards(planned.shard_count, planned.policy.stored);
    }
  });
  provide_grads();
}

void Shards::provide_grads() {
  std::vector<std::shared_ptr<Allocation>> made(buckets.size());
  everyone.bootstrap().all_or_none("allocating gradients", [&] {
    for (std::size_t index = 0; index < buckets.size(); ++index) {
      const Plan::Bucket& planned = plan.buckets[index];
      if (!planned.has_grads || buckets[index].grads) continue;
      made[index] = allocate_with_shards(planned.shard_count, planned.policy.reduce);
    }
  });
  for (std::size_t index = 0; index < buckets.size(); ++index) {
    if (made[index]) buckets[index].grads = made[index];
  }
}

Plan::Piece Shards::piece(int param) const {
  return plan.piece(spec, param, group_of(spec.params()[param].unit).members().self);
}

View Shards::value(int param) const {
  const Plan::Piece own = piece(param);
  return buckets[plan.params[param].bucket].values->view().slice(own.shard_offset, own.count);
}

View Shards::grad(int param) const {
  const std::shared_ptr<Allocation>& grads = buckets[plan.params[param].bucket].grads;
  if (!grads) return {nullptr, 0, spec.params()[param].policy.reduce, shard_stream.device()};
  const Plan::Piece own = piece(param);
  return grads->view().slice(own.shard_offset, own.count);
}

}  // namespace meshard::detail
