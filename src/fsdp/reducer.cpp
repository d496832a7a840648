#include "fsdp/reducer.hpp"

#include <algorithm>

namespace meshard::detail {

Reducer::Reducer(Shards& shards)
    : shards_(shards),
      gradients_(shards.plan.units.size()),
      touched_(shards.plan.params.size()),
      stream_(shards, "fsdp.reduce", shards.plan.grad_slots.counts.size()) {
  shards.transport().prepare(shards.blueprint.order());
  for (const std::size_t count : shards.plan.grad_slots.counts) {
    slots_.push_back({.memory = shards.transport().allocate(count, shards.blueprint.grad_dtype(),
                                                            /*symmetric=*/true),
                      .done = shards.device.make_event()});
  }
}

void Reducer::before_pass(int unit) {
  for (const int needed : shards_.plan.units[unit].needs) {
    if (gradients_[needed].slot == kClosed) open(needed);
  }
}

// If users run more or less often than once, a unit is reduced in parts or at finish. The shards
// add the parts up, so the result is the same.
void Reducer::after_pass(int unit) {
  for (const int needed : shards_.plan.units[unit].needs) {
    if (++gradients_[needed].passes == shards_.plan.units[needed].users.size()) close(needed);
  }
}

View Reducer::grad(int param, bool zero) {
  const Plan::Param& place = shards_.plan.params[param];
  if (place.count == 0)
    return {nullptr, 0, shards_.blueprint.grad_dtype(), shards_.compute.device()};
  const View view = flat(shards_.blueprint.params()[param].unit).slice(place.offset, place.count);
  if (zero && !touched_[param]) shards_.kernels.zero(shards_.compute, view);
  touched_[param] = true;
  return view;
}

void Reducer::finish() {
  for (int unit = 0; unit < std::ssize(gradients_); ++unit) {
    if (gradients_[unit].slot != kClosed) close(unit);
  }
  for (Slot& slot : slots_) stream_.claim(slot);
}

void Reducer::open(int unit) {
  const std::optional<int>& own_slot = shards_.plan.units[unit].grad_slot;
  if (!own_slot) ring_cursor_ = (ring_cursor_ + 1) % shards_.plan.grad_slots.ring;
  const int slot = own_slot.value_or(ring_cursor_);
  // A reduction ends only when all peers have done reading the slot.
  stream_.claim(slots_[slot]);
  gradients_[unit] = {.slot = slot, .passes = 0};
}

void Reducer::close(int unit) {
  zero_untouched(unit);
  stream_.launch({.collective = Collective::reduce_scatter,
                  .input = flat(unit),
                  .output = shards_.of_unit(*shards_.grads, unit),
                  .op = Op::avg,
                  .accumulate = true,
                  .order = shards_.blueprint.order(),
                  .may_overwrite_input = true,
                  .subject = shards_.blueprint.units()[unit].label},
                 slots_[gradients_[unit].slot]);
  gradients_[unit].slot = kClosed;
}

// What no pass touched still holds the slot's last user's values. So does the padding, which is
// reduced too, but lies outside every piece and is never read. Neighbours are zeroed in one launch.
void Reducer::zero_untouched(int unit) {
  const std::vector<int>& params = shards_.blueprint.units()[unit].params;
  const auto is_touched = [&](int param) { return touched(param); };
  for (auto first = std::find_if_not(params.begin(), params.end(), is_touched);
       first != params.end();) {
    const auto end = std::find_if(first, params.end(), is_touched);
    const std::size_t begin = shards_.plan.params[*first].offset;
    const Plan::Param& last = shards_.plan.params[*(end - 1)];
    shards_.kernels.zero(shards_.compute,
                         flat(unit).slice(begin, last.offset + last.count - begin));
    first = std::find_if_not(end, params.end(), is_touched);
  }
  for (const int param : params) touched_[param] = false;
}

View Reducer::flat(int unit) const {
  return slots_[gradients_[unit].slot].memory->view().slice(0, shards_.plan.flat_count(unit));
}

}  // namespace meshard::detail
