#include "fsdp/gatherer.hpp"

#include <algorithm>

namespace meshard::detail {

Gatherer::Gatherer(Shards& shards)
    : shards_(shards),
      unit_in_(shards.plan.gather_slots.counts.size(), kNone),
      slot_of_(shards.plan.units.size(), kNone),
      stream_(shards, "fsdp.gather", unit_in_.size()) {
  wanted_.reserve(slot_of_.size());
  for (const std::size_t count : shards.plan.gather_slots.counts) {
    slots_.push_back(
        {.memory = shards.transport().allocate_node_copy(count, shards.blueprint.param_dtype()),
         .done = shards.device.make_event()});
  }
}

void Gatherer::prepare(int unit, int direction) {
  const std::vector<Plan::Unit>& units = shards_.plan.units;
  wanted_.clear();
  int passes = 0;
  for (int next = unit; next >= 0 && next < std::ssize(units); next += direction) {
    if (!units[next].needs.empty() && passes++ > shards_.blueprint.prefetch()) break;
    for (const int needed : units[next].needs) {
      if (std::find(wanted_.begin(), wanted_.end(), needed) == wanted_.end()) {
        wanted_.push_back(needed);
      }
    }
  }
  for (const int needed : wanted_) {
    if (slot_of_[needed] == kNone) gather(needed);
  }
  for (const int needed : units[unit].needs) stream_.claim(slots_[slot_of_[needed]]);
}

ConstView Gatherer::gathered(int unit) const {
  if (slot_of_[unit] == kNone)
    return {nullptr, 0, shards_.blueprint.param_dtype(), shards_.compute.device()};
  return slots_[slot_of_[unit]].memory->view().slice(0, shards_.plan.flat_count(unit));
}

void Gatherer::expire() {
  std::fill(unit_in_.begin(), unit_in_.end(), kNone);
  std::fill(slot_of_.begin(), slot_of_.end(), kNone);
  ring_cursor_ = 0;
  // A prefetch that no pass has used may still be reading the shards.
  for (Slot& slot : slots_) stream_.claim(slot);
}

void Gatherer::gather(int unit) {
  const std::optional<int>& own_slot = shards_.plan.units[unit].gather_slot;
  const int slot = own_slot ? *own_slot : next_ring_slot();
  if (unit_in_[slot] != kNone) slot_of_[unit_in_[slot]] = kNone;
  unit_in_[slot] = kNone;
  stream_.launch({.collective = Collective::shared_gather,
                  .input = shards_.of_unit(*shards_.values, unit),
                  .output = slots_[slot].memory->view().slice(0, shards_.plan.flat_count(unit)),
                  .subject = shards_.blueprint.units()[unit].label},
                 slots_[slot]);
  unit_in_[slot] = unit;
  slot_of_[unit] = slot;
}

// The ring has a slot for each pass in view, so one of them holds nothing that is wanted.
int Gatherer::next_ring_slot() {
  for (;;) {
    const int slot = ring_cursor_;
    ring_cursor_ = (ring_cursor_ + 1) % shards_.plan.gather_slots.ring;
    if (std::find(wanted_.begin(), wanted_.end(), unit_in_[slot]) == wanted_.end()) return slot;
  }
}

}  // namespace meshard::detail
