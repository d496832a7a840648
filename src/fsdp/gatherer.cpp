#include "fsdp/gatherer.hpp"

namespace meshard::detail {

Gatherer::Gatherer(Shards& shards)
    : schedule(shards.spec, shards.plan), shards_(shards), stream_(shards, "fsdp.gather") {
  for (const Plan::Slot& planned : shards.plan.gather_slots) {
    Slot& slot = slots_.emplace_back(Slot{.memory = {}, .done = shards.device.make_event()});
    // Another group of the mesh may be out of memory alone.
    shards.everyone.bootstrap().all_or_none("allocating for gathered units", [&] {
      slot.memory = shards.shard_groups[planned.shard_group]->allocate_node_copy(
          shards.compute.device(), planned.bytes, DType::u8);
    });
  }
}

void Gatherer::begin_pass(int unit, bool backward) {
  const std::span to_gather = schedule.begin_pass(unit, backward);
  try {
    start(to_gather);
    for (const int needed : shards_.plan.units[unit].needs) {
      const int slot = schedule.slot_of(needed);
      if (slot != GatherSchedule::kNone) slots_[slot].claim(shards_.compute);
    }
  } catch (...) {
    schedule.end_pass(unit, backward);
    throw;
  }
}

void Gatherer::hold(int unit) { start(schedule.hold(unit)); }

void Gatherer::start(std::span<const int> units) {
  try {
    for (const int unit : units) {
      for (const int bucket : shards_.plan.units[unit].buckets) {
        if (shards_.plan.buckets[bucket].in_place) continue;
        stream_.launch(shards_.group_of(unit),
                       {.collective = Collective::shared_gather,
                        .input = shards_.buckets[bucket].values->view(),
                        .output = flat(bucket)},
                       shards_.label(unit), shards_.compute, slots_[schedule.slot_of(unit)]);
      }
    }
  } catch (...) {
    // No later pass may take their slots for filled.
    for (const int unit : units) schedule.release(unit);
    throw;
  }
}

View Gatherer::flat(int bucket) const {
  const Plan::Bucket& planned = shards_.plan.buckets[bucket];
  if (planned.in_place) return shards_.buckets[bucket].values->view();
  return slots_[schedule.slot_of(planned.unit)].at(planned.gather_offset, planned.count,
                                                   planned.policy.param);
}

View Gatherer::value(int param) {
  const ModelSpec::Param& described = shards_.spec.params()[param];
  if (described.room == 0) return {nullptr, 0, described.policy.param, shards_.compute.device()};
  const int slot = schedule.slot_of(described.unit);
  if (slot != GatherSchedule::kNone) slots_[slot].claim(shards_.compute);
  return shards_.part_in(flat(shards_.plan.params[param].bucket), param);
}

void Gatherer::expire() {
  schedule.expire();
  // A prefetch that no pass has used may still be reading the shards.
  for (Slot& slot : slots_) slot.claim(shards_.compute);
}

std::size_t Gatherer::memory() const {
  std::size_t bytes = 0;
  for (const Slot& slot : slots_) bytes += bytes_in(slot.memory);
  return bytes;
}

}  // namespace meshard::detail
