#include "fsdp/gather_schedule.hpp"

#include <utility>

#include "core/fail.hpp"

namespace meshard::detail {

GatherSchedule::GatherSchedule(const ModelSpec& spec, const Plan& plan)
    : spec_(spec),
      plan_(plan),
      units_(plan.units.size()),
      unit_in_(plan.gather_slots.size(), kNone),
      cursors_(plan.shard_groups.size()) {
  wanted_.reserve(units_.size());
  to_gather_.reserve(units_.size());
}

std::span<const int> GatherSchedule::begin_pass(int unit, bool backward) {
  check_room(unit);
  follow(unit, backward);
  for (const int needed : plan_.units[unit].needs) ++units_[needed].passes;
  ++open_passes_;
  if (backward) ++open_backward_passes_;
  want_passes_from(unit, open_backward_passes_ > 0);
  place_wanted(unit);
  return to_gather_;
}

void GatherSchedule::end_pass(int unit, bool backward) {
  for (const int needed : plan_.units[unit].needs) --units_[needed].passes;
  --open_passes_;
  if (backward) --open_backward_passes_;
}

std::span<const int> GatherSchedule::hold(int unit) {
  check_room(unit);
  units_[unit].held = true;
  wanted_.assign(1, unit);
  place_wanted(unit);
  return to_gather_;
}

void GatherSchedule::release(int unit) {
  units_[unit].held = false;
  forget(unit);
}

void GatherSchedule::end_backward() {
  last_backward_ = kNone;
  ++sweep_;
}

void GatherSchedule::expire() {
  for (int unit = 0; unit < std::ssize(units_); ++unit) release(unit);
  std::ranges::fill(cursors_, 0);
  ++sweep_;
}

void GatherSchedule::follow(int unit, bool backward) {
  if (backward) {
    last_backward_ = unit;
    ++sweep_;
    return;
  }
  // A unit that backward has passed already is not being recomputed: this is the next microbatch.
  if (open_passes_ == 0 && unit >= last_backward_) last_backward_ = kNone;
  if (units_[unit].forward_sweep == sweep_) restart_forward();
  units_[unit].forward_sweep = sweep_;
}

// Forward without backward ends unannounced, and any shard may have been written since.
void GatherSchedule::restart_forward() {
  ++sweep_;
  for (int unit = 0; unit < std::ssize(units_); ++unit) {
    // A pass that is open around this one counts as run, so that it is gathered anew next time.
    if (in_a_pass(unit)) units_[unit].forward_sweep = sweep_;
    if (!in_use(unit)) forget(unit);
  }
}

// A recomputation goes forward as far as backward has come, which then goes on below it.
void GatherSchedule::want_passes_from(int unit, bool backward) {
  wanted_.clear();
  int passes = 0;
  const auto want = [&](int pass) {
    const std::vector<int>& needs = plan_.units[pass].needs;
    if (!needs.empty()) ++passes;
    for (const int needed : needs) {
      if (!std::exchange(units_[needed].wanted, true)) wanted_.push_back(needed);
    }
  };
  want(unit);
  const bool recomputes = last_backward_ != kNone;
  const int end = recomputes ? last_backward_ : static_cast<int>(units_.size());
  for (int next = unit + 1; !backward && next < end && passes <= plan_.prefetch; ++next) want(next);
  for (int next = unit - 1; recomputes && next >= 0 && passes <= plan_.prefetch; --next) want(next);
}

void GatherSchedule::place_wanted(int needed) {
  to_gather_.clear();
  for (const int unit : wanted_) {
    if (units_[unit].slot != kNone || plan_.units[unit].gather_bytes == 0) continue;
    const std::optional<int>& own_slot = plan_.units[unit].gather_slot;
    const int slot = own_slot ? *own_slot : ring_slot_for(unit, unit == needed);
    if (slot == kNone) continue;
    if (unit_in_[slot] != kNone) forget(unit_in_[slot]);
    unit_in_[slot] = unit;
    units_[unit].slot = slot;
    to_gather_.push_back(unit);
  }
  for (const int unit : wanted_) units_[unit].wanted = false;
}

// Only a unit that is needed now takes the slot of one that is wanted later.
int GatherSchedule::ring_slot_for(int unit, bool needed) {
  const int shard_group = plan_.units[unit].shard_group;
  const Plan::Ring& ring = plan_.shard_groups[shard_group].gather_ring;
  for (int turn = 0; turn < (needed ? 2 : 1) * ring.size; ++turn) {
    const int slot = ring.first + cursors_[shard_group];
    cursors_[shard_group] = (cursors_[shard_group] + 1) % ring.size;
    const int tenant = unit_in_[slot];
    if (tenant == kNone || (!in_use(tenant) && (turn >= ring.size || !units_[tenant].wanted)))
      return slot;
  }
  return kNone;
}

void GatherSchedule::check_room(int unit) const {
  const Plan::Unit& planned = plan_.units[unit];
  if (planned.gather_bytes == 0 || planned.gather_slot || units_[unit].slot != kNone) return;
  const Plan::Ring& ring = plan_.shard_groups[planned.shard_group].gather_ring;
  for (const int tenant : std::span(unit_in_).subspan(ring.first, ring.size)) {
    if (tenant == kNone || !in_use(tenant)) return;
  }
  fail(ErrorCode::misuse,
       "{} cannot be gathered, because passes and Unit::gather hold all slots, of which there are "
       "{}; "
       "release {}, give it reshard_after_forward = false, or raise prefetch",
       spec_.units()[unit].label, ring.size, spec_.units()[unit_in_[ring.first]].label);
}

void GatherSchedule::forget(int unit) {
  if (units_[unit].slot != kNone) unit_in_[units_[unit].slot] = kNone;
  units_[unit].slot = kNone;
}

}  // namespace meshard::detail
