#pragma once

#include <memory>

#include "comm/group_state.hpp"
#include "comm/runtime.hpp"
#include "fsdp/plan.hpp"

namespace meshard::detail {

/// What a built model's parts have in common: the plan, the group and this rank's shards.
struct Shards {
  Shards(const Blueprint& model, GroupState& shard_group)
      : blueprint(model),
        plan(model, shard_group.members().size()),
        group(shard_group),
        device(shard_group.runtime().device()),
        compute(device.caller_stream()) {
    // One rank may be out of memory alone, and the others must not wait for it.
    group.setup().all_or_none("allocating shards", [&] {
      values = device.allocate(plan.shard_count, DType::f32);
      grads = device.allocate(plan.shard_count, DType::f32);
    });
  }

  [[nodiscard]] View of_unit(const Allocation& all, int unit) const {
    return all.view().slice(plan.units[unit].shard_offset, plan.units[unit].shard_count);
  }

  [[nodiscard]] Plan::Piece piece(int param) const {
    return plan.piece(blueprint, param, group.members().self);
  }

  /// `all` is laid out like the shards.
  [[nodiscard]] View of_param(const Allocation& all, int param) const {
    const Plan::Piece own = piece(param);
    return all.view().slice(own.shard_offset, own.count);
  }

  const Blueprint& blueprint;
  Plan plan;
  GroupState& group;
  Device& device;
  /// The stream of the application's passes.
  DeviceStream& compute;
  std::shared_ptr<Allocation> values;
  std::shared_ptr<Allocation> grads;
};

}  // namespace meshard::detail
