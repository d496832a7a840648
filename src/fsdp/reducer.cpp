#include "fsdp/reducer.hpp"

#include <algorithm>

namespace meshard::detail {

Reducer::Reducer(Shards& shards)
    : shards_(shards),
      slots_(shards.plan.grad_slots.size()),
      slot_is_open_(slots_.size()),
      cursors_(shards.shard_groups.size()),
      locals_(shards.plan.units.size()),
      has_local_(shards.buckets.size()),
      gradients_(shards.plan.units.size()),
      touched_(shards.plan.params.size()),
      used_(touched_.size()),
      is_shared_sum_(touched_.size()),
      sums_(shards) {
  provide();
}

void Reducer::provide() {
  const auto grow = [&](Slot& slot, const Plan::Slot& planned) {
    if (planned.bytes <= bytes_in(slot.memory)) return;
    std::shared_ptr<Allocation> memory;
    // Another group of the mesh may be out of memory alone.
    shards_.everyone.bootstrap().all_or_none("allocating for the gradients of passes", [&] {
      memory = shards_.shard_groups[planned.shard_group]->allocate(
          shards_.compute.device(), {.count = planned.bytes, .symmetric = true});
    });
    slot = {.memory = memory, .done = shards_.device.make_event()};
  };
  const Plan& plan = shards_.plan;
  for (std::size_t slot = 0; slot < slots_.size(); ++slot)
    grow(slots_[slot], plan.grad_slots[slot]);
  for (std::size_t unit = 0; unit < locals_.size(); ++unit) {
    grow(locals_[unit], {plan.units[unit].shard_group, plan.units[unit].local_bytes});
  }
}

bool Reducer::trains(int bucket) const {
  return std::ranges::any_of(shards_.plan.buckets[bucket].params,
                             [&](int param) { return shards_.spec.params()[param].trainable; });
}

bool Reducer::needs_opening(int unit) const {
  return gradients_[unit].slot == kClosed &&
         std::ranges::any_of(shards_.plan.units[unit].buckets,
                             [&](int bucket) { return trains(bucket); });
}

// The owners of tied parameters have slots of their own.
void Reducer::check_room(int unit) const {
  const Plan::Unit& planned = shards_.plan.units[unit];
  if (planned.grad_slot || !needs_opening(unit)) return;
  const Plan::Ring& ring = shards_.plan.shard_groups[planned.shard_group].grad_ring;
  for (int slot = ring.first; slot < ring.first + ring.size; ++slot) {
    if (!slot_is_open_[slot]) return;
  }
  fail(ErrorCode::misuse,
       "a backward pass of {} runs inside {} others, which leaves no slot for its gradients; end "
       "one "
       "of them first, or give the outermost unit UnitOptions::encloses",
       shards_.label(unit), ring.size);
}

void Reducer::before_pass(int unit) {
  const std::vector<int>& needs = shards_.plan.units[unit].needs;
  for (const int needed : needs) {
    if (needs_opening(needed)) open(needed);
  }
  for (const int needed : needs) ++gradients_[needed].writers;
}

// If users run more or less often than once, a unit is reduced in parts or at finish. The shards
// add the parts up, so the result is the same.
void Reducer::after_pass(int unit) {
  for (const int needed : shards_.plan.units[unit].needs) {
    Gradient& gradient = gradients_[needed];
    --gradient.writers;
    ++gradient.passes;
    if (gradient.writers == 0 && gradient.passes >= shards_.plan.units[needed].users.size())
      close(needed);
  }
}

View Reducer::grad(int param, bool zero) {
  const ModelSpec::Param& described = shards_.spec.params()[param];
  used_[param] = true;
  if (described.room == 0) return {nullptr, 0, described.policy.grad, shards_.compute.device()};
  const View view = shards_.part_in(flat(shards_.plan.params[param].bucket), param);
  if (zero && !touched_[param]) shards_.kernels.zero(shards_.compute, view);
  touched_[param] = true;
  return view;
}

void Reducer::mark_zeroed(int param) {
  used_[param] = is_shared_sum_[param] = false;
  sums_.mark_zeroed(param);
}

void Reducer::finish() {
  for (int unit = 0; unit < std::ssize(gradients_); ++unit) close(unit);
  for (int bucket = 0; sync != GradSync::none && bucket < std::ssize(has_local_); ++bucket) {
    if (has_local_[bucket]) reduce_local(bucket);
  }
  if (sync == GradSync::all) sums_.complete_all();
  wait();
}

void Reducer::wait() {
  for (Slot& slot : slots_) slot.claim(shards_.compute);
  for (Slot& slot : locals_) slot.claim(shards_.compute);
  sums_.wait();
}

void Reducer::zero() {
  wait();
  std::ranges::fill(gradients_, Gradient());
  for (std::vector<bool>* flags : {&slot_is_open_, &has_local_, &touched_, &used_, &is_shared_sum_})
    flags->assign(flags->size(), false);
  sums_.zero();
}

void Reducer::read_state(StepState::Gradients& state) const {
  state.has_local = has_local_;
  state.used = used_;
  state.is_shared_sum = is_shared_sum_;
  sums_.read_state(state);
}

void Reducer::set_state(const StepState::Gradients& state) {
  std::ranges::fill(gradients_, Gradient());
  for (std::vector<bool>* flags : {&slot_is_open_, &touched_}) flags->assign(flags->size(), false);
  has_local_ = state.has_local;
  used_ = state.used;
  is_shared_sum_ = state.is_shared_sum;
  sums_.set_state(state);
}

void Reducer::count_memory(FsdpMemory& memory) const {
  for (const Slot& slot : slots_) memory.pass_grads += bytes_in(slot.memory);
  for (const Slot& slot : locals_) memory.local_grads += bytes_in(slot.memory);
  memory.staging += sums_.staging_bytes();
}

void Reducer::open(int unit) {
  const Plan::Unit& planned = shards_.plan.units[unit];
  const Plan::Ring& ring = shards_.plan.shard_groups[planned.shard_group].grad_ring;
  int slot = planned.grad_slot.value_or(kClosed);
  while (slot == kClosed) {
    int& cursor = cursors_[planned.shard_group];
    cursor = (cursor + 1) % ring.size;
    if (!slot_is_open_[ring.first + cursor]) slot = ring.first + cursor;
  }
  // A reduction ends only when all peers have done reading the slot.
  slots_[slot].claim(shards_.compute);
  slot_is_open_[slot] = true;
  gradients_[unit] = {.slot = slot};
}

void Reducer::close(int unit) {
  const int slot = gradients_[unit].slot;
  if (slot == kClosed) return;
  for (const int bucket : shards_.plan.units[unit].buckets) {
    if (!trains(bucket)) continue;
    zero_untouched(bucket);
    if (sync != GradSync::none && !has_local_[bucket]) {
      sums_.add(bucket, flat(bucket), slots_[slot], sync == GradSync::all);
      continue;
    }
    has_local_[bucket] ? shards_.kernels.add(shards_.compute, flat(bucket), local(bucket))
                       : shards_.kernels.cast(shards_.compute, flat(bucket), local(bucket));
    has_local_[bucket] = true;
    if (sync != GradSync::none) reduce_local(bucket);
  }
  slot_is_open_[slot] = false;
  gradients_[unit].slot = kClosed;
}

void Reducer::reduce_local(int bucket) {
  has_local_[bucket] = false;
  sums_.add(bucket, local(bucket), locals_[shards_.plan.buckets[bucket].unit],
            sync == GradSync::all);
}

// What no pass touched still holds the slot's last user's values. So does the padding, which is
// reduced too, but lies outside every piece and is never read. Neighbours are zeroed in one launch.
void Reducer::zero_untouched(int bucket) {
  const std::vector<int>& params = shards_.plan.buckets[bucket].params;
  const auto is_touched = [&](int param) { return touched(param); };
  for (auto first = std::find_if_not(params.begin(), params.end(), is_touched);
       first != params.end();) {
    const auto end = std::find_if(first, params.end(), is_touched);
    const std::size_t begin = shards_.plan.params[*first].offset;
    const int last = *(end - 1);
    const std::size_t stop = shards_.plan.params[last].offset + shards_.spec.params()[last].count;
    shards_.kernels.zero(shards_.compute, flat(bucket).slice(begin, stop - begin));
    first = std::find_if_not(end, params.end(), is_touched);
  }
  for (const int param : params) touched_[param] = false;
}

View Reducer::flat(int bucket) const {
  const Plan::Bucket& planned = shards_.plan.buckets[bucket];
  return slots_[gradients_[planned.unit].slot].at(planned.grad_offset, planned.count,
                                                  planned.policy.grad);
}

View Reducer::local(int bucket) const {
  const Plan::Bucket& planned = shards_.plan.buckets[bucket];
  return locals_[planned.unit].at(planned.local_offset, planned.count, DType::f32);
}

}  // namespace meshard::detail
