#include "fsdp/gatherer.hpp"

namespace meshard::detail {

Gatherer::Gatherer(Shards& shards)
    : schedule(shards.spec, shards.plan), shards_(shards), gather_(shards) {
  for (const Plan::Slot& planned : shards.plan.gather_slots) {
    Slot& slot = slots_.emplace_back(Slot{.memory = {}, .done = shards.device.make_event()});
    // Another group of the mesh may be out of memory alone.
    shards.everyone.bootstrap().all_or_none("allocating for gathered units", [&] {
      slot.memory = shards.shard_groups[planned.shard_group]->allocate_node_copy(
          shards.compute.device(), planned.bytes, DType::u8);
    });
  }
}

void Gatherer::begin_pass(PassId pass) {
  const GatherSchedule::Gathers gathers = schedule.begin_pass(pass);
  try {
    start(gathers);
    for (const int needed : shards_.plan.units[pass.unit].needs) {
      const int slot = schedule.slot_of(needed);
      if (slot != GatherSchedule::kNone) slots_[slot].claim(shards_.compute);
    }
  } catch (...) {
    schedule.end_pass(pass);
    throw;
  }
}

void Gatherer::hold(int unit) {
  // With a pointer from before, the application can read the values without asking for them.
  const bool may_be_read_at_once = schedule.is_pinned(unit);
  start(schedule.hold(unit));
  const int slot = schedule.slot_of(unit);
  if (may_be_read_at_once && slot != GatherSchedule::kNone) slots_[slot].claim(shards_.compute);
}

void Gatherer::start(GatherSchedule::Gathers gathers) {
  try {
    for (const auto& [unit, from_node] : gathers) {
      Slot& slot = slots_[schedule.slot_of(unit)];
      gather_.stream().follow(shards_.compute);
      for (const int bucket : shards_.plan.units[unit].buckets) {
        if (shards_.plan.buckets[bucket].in_place) continue;
        from_node ? gather_.from_node(bucket, *slot.memory)
                  : gather_.from_shards(bucket, *slot.memory);
      }
      gather_.stream().mark(slot);
    }
  } catch (...) {
    // No later pass may take their slots for filled.
    for (const GatherSchedule::Gather& gather : gathers) schedule.release(gather.unit);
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

View Gatherer::scales(int param) {
  const View codes = value(param);
  if (codes.count() == 0) return {nullptr, 0, DType::bf16, codes.device()};
  const auto [bucket, offset] = shards_.plan.params[param];
  const Plan::Bucket& planned = shards_.plan.buckets[bucket];
  const Allocation& slot = *slots_[schedule.slot_of(planned.unit)].memory;
  return Payload::in(slot, planned.gather_offset, planned, planned.count)
      .slice(offset, round_up(codes.count(), planned.block))
      .scales;
}

void Gatherer::expire() {
  schedule.expire();
  // A prefetch that no pass has used may still be reading the shards.
  for (Slot& slot : slots_) slot.claim(shards_.compute);
  wait_for_uploads();
}

void Gatherer::invalidate() {
  expire();
  schedule.unpin_held();
}

void Gatherer::wait_for_uploads() {
  if (shards_.spec.offloads()) gather_.stream().stream().synchronize();
}

void Gatherer::count_memory(FsdpMemory& memory) const {
  for (const Slot& slot : slots_) memory.gathered += bytes_in(slot.memory);
  gather_.count_memory(memory);
}

}  // namespace meshard::detail
