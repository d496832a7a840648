#include "fsdp/gather_schedule.hpp"

#include <utility>

#include "core/fail.hpp"

namespace meshard::detail {

GatherSchedule::GatherSchedule(const ModelSpec& spec, const Plan& plan)
    : spec_(spec),
      plan_(plan),
      units_(plan.units.size()),
      unit_in_(plan.gather_slots.size(), kNone),
      cursors_(plan.shard_groups.size()),
      last_slots_(plan.shard_groups.size(), kNone) {
  wanted_.reserve(units_.size());
  to_gather_.reserve(units_.size());
}

GatherSchedule::Gathers GatherSchedule::begin_pass(PassId pass) {
  Unit& own = units_[pass.unit];
  if (pass.by_calls && !pass.backward && !own.is_pinned()) choose_home(pass.unit);
  // The views of a function end with it, so a unit that only functions have seen may move.
  const bool must_be_home =
      own.is_pinned_for_life || pass.by_calls || (pass.backward && own.is_pinned_by_hold);
  const bool at_home =
      own.home != kNone && (must_be_home || (pass.backward && can_go_home(pass.unit)));
  check_room(pass.unit, at_home);
  follow(pass.unit, pass.backward);
  for (const int needed : plan_.units[pass.unit].needs) ++units_[needed].passes;
  ++open_passes_;
  if (pass.backward) ++open_backward_passes_;
  want_passes_from(pass.unit, open_backward_passes_ > 0);
  place_wanted(pass.unit, at_home);
  if (!own.is_pinned() && (!pass.backward || pass.by_calls)) own.home = own.slot;
  own.is_pinned_for_life |= pass.by_calls;
  if (takes_turns(pass.unit)) last_slots_[plan_.units[pass.unit].shard_group] = own.slot;
  return to_gather_;
}

void GatherSchedule::end_pass(PassId pass) {
  for (const int needed : plan_.units[pass.unit].needs) --units_[needed].passes;
  --open_passes_;
  if (pass.backward) --open_backward_passes_;
}

GatherSchedule::Gathers GatherSchedule::look_ahead(PassId pass) {
  want_passes_from(pass.unit, open_backward_passes_ > 0);
  place_wanted(kNone, /*at_home=*/false);
  return to_gather_;
}

GatherSchedule::Gathers GatherSchedule::hold(int unit) {
  Unit& own = units_[unit];
  const bool at_home = own.home != kNone && (own.is_pinned() || can_go_home(unit));
  check_room(unit, at_home);
  own.held = true;
  wanted_.assign(1, unit);
  place_wanted(unit, at_home);
  own.home = own.slot;
  own.is_pinned_by_hold = true;
  return to_gather_;
}

void GatherSchedule::release(int unit) {
  units_[unit].held = units_[unit].is_on_node = false;
  evict(unit);
}

void GatherSchedule::unpin_held() {
  for (Unit& unit : units_) unit.is_pinned_by_hold = false;
}

bool GatherSchedule::takes_turns(int unit) const {
  return plan_.units[unit].gather_bytes > 0 && !plan_.units[unit].gather_slot;
}

bool GatherSchedule::can_go_home(int unit) const {
  const int tenant = unit_in_[units_[unit].home];
  return tenant == unit || (!in_use(unit) && (tenant == kNone || !in_use(tenant)));
}

// Autograd opens the backward passes of two units that follow each other at once. So a unit's home
// for life is not the slot of the pass before, whatever order the units were added in.
void GatherSchedule::choose_home(int unit) {
  Unit& own = units_[unit];
  own.home = own.slot;
  if (!takes_turns(unit) || in_use(unit)) return;
  const int before = last_slots_[plan_.units[unit].shard_group];
  if (before == kNone || (own.slot != kNone && own.slot != before)) return;
  const Plan::Ring& ring = plan_.shard_groups[plan_.units[unit].shard_group].gather_ring;
  for (int distance = 1; distance < ring.size; ++distance) {
    own.home = ring.first + ((before - ring.first + distance) % ring.size);
    if (can_go_home(unit)) return;
  }
  own.home = own.slot;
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
    if (!in_use(unit)) release(unit);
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

void GatherSchedule::place_wanted(int needed, bool at_home) {
  to_gather_.clear();
  if (at_home && units_[needed].slot != units_[needed].home) evict(needed);
  for (const int unit : wanted_) {
    const Plan::Unit& planned = plan_.units[unit];
    if (units_[unit].slot != kNone || planned.gather_bytes == 0) continue;
    const bool is_needed = unit == needed;
    const int slot =
        planned.gather_slot
            ? *planned.gather_slot
            : ring_slot_for(unit, is_needed, is_needed ? at_home : units_[unit].is_pinned());
    if (slot == kNone) continue;
    if (unit_in_[slot] != kNone) evict(unit_in_[slot]);
    unit_in_[slot] = unit;
    units_[unit].slot = slot;
    to_gather_.push_back({unit, std::exchange(units_[unit].is_on_node, planned.node_bytes > 0)});
  }
  for (const int unit : wanted_) units_[unit].wanted = false;
}

// Only a unit that is needed now takes the slot of one that is wanted later.
int GatherSchedule::ring_slot_for(int unit, bool needed, bool at_home) {
  const auto is_free = [&](int slot, bool even_if_wanted) {
    const int tenant = unit_in_[slot];
    return tenant == kNone || (!in_use(tenant) && (even_if_wanted || !units_[tenant].wanted));
  };
  const int home = units_[unit].home;
  if (home != kNone && is_free(home, needed && at_home)) return home;
  if (at_home) return kNone;
  const int shard_group = plan_.units[unit].shard_group;
  const Plan::Ring& ring = plan_.shard_groups[shard_group].gather_ring;
  for (int turn = 0; turn < (needed ? 2 : 1) * ring.size; ++turn) {
    const int slot = ring.first + cursors_[shard_group];
    cursors_[shard_group] = (cursors_[shard_group] + 1) % ring.size;
    if (is_free(slot, turn >= ring.size)) return slot;
  }
  return kNone;
}

void GatherSchedule::check_room(int unit, bool at_home) const {
  const Plan::Unit& planned = plan_.units[unit];
  const Unit& own = units_[unit];
  if (!takes_turns(unit)) return;
  if (at_home) {
    if (can_go_home(unit)) return;
    const int tenant = unit_in_[own.home];
    const int holder = tenant != kNone && in_use(tenant) ? tenant : unit;
    fail(ErrorCode::misuse,
         "{} must come back to its earlier address, but an open pass or Unit::gather of {} "
         "prevents that; end or release that first, build the model with a higher prefetch, or "
         "give one of the two units reshard_after_forward = false",
         spec_.units()[unit].label, spec_.units()[holder].label);
  }
  if (own.slot != kNone) return;
  const Plan::Ring& ring = plan_.shard_groups[planned.shard_group].gather_ring;
  for (const int tenant : std::span(unit_in_).subspan(ring.first, ring.size)) {
    if (tenant == kNone || !in_use(tenant)) return;
  }
  fail(ErrorCode::misuse,
       "{} cannot be gathered, because passes and Unit::gather hold all slots, of which there are "
       "{}; "
       "{} {}, give it reshard_after_forward = false, or raise prefetch",
       spec_.units()[unit].label, ring.size,
       units_[unit_in_[ring.first]].held ? "release" : "end the pass of",
       spec_.units()[unit_in_[ring.first]].label);
}

void GatherSchedule::evict(int unit) {
  if (units_[unit].slot != kNone) unit_in_[units_[unit].slot] = kNone;
  units_[unit].slot = kNone;
}

}  // namespace meshard::detail
