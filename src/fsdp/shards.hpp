#pragma once

#include <memory>
#include <vector>

#include "comm/group_state.hpp"
#include "comm/runtime.hpp"
#include "fsdp/plan.hpp"
#include "kernels/launch.hpp"

namespace meshard::detail {

/// What a built model's parts have in common: the plan, the group and this rank's shards.
struct Shards {
  Shards(const Blueprint& model, GroupState& shard_group, DeviceStream& passes)
      : blueprint(model),
        plan(model, shard_group.members().size()),
        group(shard_group),
        device(shard_group.runtime().device()),
        compute(passes),
        kernels(kernels::launcher_for(passes)) {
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

  /// The pieces as segments, for kernels that work on all at once. Calls decays(param).
  template <class Decays>
  [[nodiscard]] std::shared_ptr<Allocation> make_table(const Decays& decays) const {
    std::vector<kernels::Segment> segments;
    for (int param = 0; param < std::ssize(plan.params); ++param) {
      const Plan::Piece own = piece(param);
      segments.push_back(
          {.begin = own.shard_offset, .count = own.count, .decays = decays(param) ? 1U : 0U});
    }
    return kernels::make_table(device, std::move(segments));
  }

  [[nodiscard]] Transport& transport() const { return group.transport(compute.device()); }

  const Blueprint& blueprint;
  Plan plan;
  GroupState& group;
  AnyDevice& device;
  /// The stream of the application's passes.
  DeviceStream& compute;
  const kernels::Launcher& kernels;
  std::shared_ptr<Allocation> values;
  std::shared_ptr<Allocation> grads;
};

}  // namespace meshard::detail
