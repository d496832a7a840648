#include "tensor/packing.hpp"

#include <algorithm>
#include <map>

#include "kernels/launch.hpp"

namespace meshard::detail {

std::size_t step_of(std::size_t count, std::size_t rounds) {
  // Long steps start on whole vectors, at the cost of a sixteenth more.
  const std::size_t step = ceil_div(count, rounds);
  return step < 256 ? step : std::min(round_up(step, 16), count);
}

Packing::Packing(std::vector<Stretch> stretches, const Members& group, const TensorState& tensor,
                 Packed packed)
    : table_{.entries = {}, .packed = packed},
      counts_(group.size()),
      contiguous_(packed != Packed::neither || stretches.empty()),
      scratch_(tensor.memory.slice(0, 0)) {
  std::vector<int> member_of(std::ranges::max(group.ranks) + 1);
  for (int member = 0; member < group.size(); ++member) member_of[group.ranks[member]] = member;
  // Both ends list a pair's stretches in one order, which a multimap keeps.
  std::multimap<int, Stretch> by_member;
  for (Stretch& stretch : stretches) {
    const int member = stretch.peer == Stretch::kAll ? Stretch::kAll : member_of[stretch.peer];
    by_member.emplace(member, std::move(stretch));
  }

  std::optional<std::size_t> end;
  for (const auto& [member, stretch] : by_member) {
    const std::vector dense = strides_of(stretch.box.shape);
    const kernels::Placing flat = {0, dense};
    const kernels::Placing held = packed == Packed::neither ? flat : tensor.placing_of(stretch.box);
    const bool packs = packed == Packed::output;
    kernels::BoxCopy copy =
        kernels::BoxCopy::of(stretch.box.shape, packs ? held : flat, packs ? flat : held);
    copy.begin = stretch.range.begin;
    copy.count = stretch.range.count;
    contiguous_ = contiguous_ && copy.dims == 0 && end.value_or(start_of(copy)) == start_of(copy);
    end = start_of(copy) + copy.count;
    table_.entries.push_back({copy});
    members_.push_back(member);
    results_.push_back(stretch.result);
  }
}

std::size_t Packing::start_of(const kernels::BoxCopy& stretch) const {
  return (table_.packed == Packed::output ? stretch.start.input : stretch.start.output) +
         stretch.begin;
}

bool Packing::needs_scratch(std::size_t rounds) const {
  return !contiguous_ || (rounds > 1 && stretches() > 1);
}

std::size_t Packing::bytes() const {
  std::size_t count = 0;
  for (const kernels::BoxTable::Entry& entry : table_.entries) count += entry.all.count;
  return count * size_of(scratch_.dtype());
}

std::size_t Packing::cut_into(std::size_t rounds) {
  std::size_t count = 0;
  for (kernels::BoxTable::Entry& entry : table_.entries) {
    entry.step = step_of(entry.all.count, rounds);
    count += entry.step;
  }
  uses_scratch_ = needs_scratch(rounds);
  return uses_scratch_ ? count * size_of(scratch_.dtype()) : 0;
}

void Packing::lay_on(View bytes) {
  scratch_ = {bytes.data(), elements_in(bytes.count(), scratch_.dtype()), scratch_.dtype(),
              bytes.device()};
}

View Packing::view_in(std::size_t round, View memory) {
  std::ranges::fill(counts_, 0);
  std::size_t all = 0;
  for_each(round, [&](int member, std::size_t /*result*/, std::size_t count) {
    if (member != Stretch::kAll) counts_[member] += count;
    all += count;
  });
  if (uses_scratch_ || all == 0) return scratch_.slice(0, all);
  const kernels::BoxTable::Entry& first = table_.entries[0];
  return memory.slice(start_of(first.all) + (round * first.step), all);
}

void Packing::copy(DeviceStream& stream, std::size_t round, View memory) const {
  if (!uses_scratch_) return;
  const bool packs = table_.packed == Packed::output;
  kernels::launcher_for(stream).copy_boxes(stream, packs ? memory : scratch_,
                                           packs ? scratch_ : memory, table_, round);
}

}  // namespace meshard::detail
