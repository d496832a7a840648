#include "comm/algorithms/gpu/gpu_call.hpp"

namespace meshard::detail {
namespace {

/// What a rank sends to each member, and receives from each.
struct Pairs {
  Slices sent;
  Slices received;
  DType dtype;  ///< The dtype in transit: the input's or the output's.
};

/// Casts a piece of each slice into its row of the staging memory if `stages`, and out of that row
/// if not.
void cast_rows(const GpuCall& work, const Slices& slices, ConstView input, View output, bool stages,
               std::size_t offset, std::size_t row) {
  const int size = work.members.size();
  const auto cast = [&](int member, kernels::cuda::Rows rows) {
    const std::size_t count = slices.count(member, offset, row);
    if (count == 0) return;
    const std::size_t in_slices = slices.start(member) + offset;
    kernels::cuda::cast(work.group.stream, input.slice(stages ? in_slices : member * row, count),
                        output.slice(stages ? member * row : in_slices, count), rows);
  };
  const std::size_t pitch = slices.longest();
  if (pitch * size == slices.total() && !slices.has_one_owner() && !slices.is_displaced()) {
    cast(0, {static_cast<std::size_t>(size), stages ? pitch : row, stages ? row : pitch});
    return;
  }
  for (int member = 0; member < size; ++member) cast(member, {});
}

/// Moves the slices with ncclSend and ncclRecv, which also copy a rank's own slice.
void move_pairs(const GpuCall& work, const Pairs& pairs) {
  const Call& call = work.call;
  const int size = work.members.size();
  const std::size_t longest = std::max(pairs.sent.longest(), pairs.received.longest());
  // In a gather or scatter, the other ranks cannot know whether the root casts, so all cut the call
  // as if it did.
  const bool may_cast =
      call.swaps_in_place || call.root != kNobody || call.input.dtype() != call.output.dtype();
  const std::size_t row = may_cast ? work.longest_row(size, pairs.dtype) : longest;
  const View rows = work.stage(0, may_cast ? size * row : 0, pairs.dtype);
  const bool stages_input = call.input.dtype() != pairs.dtype || call.swaps_in_place;
  const bool stages_output = call.output.dtype() != pairs.dtype;
  const bool in_place = overlap(call.input, call.output);

  for (std::size_t done = 0; done < longest; done += row) {
    if (stages_input) cast_rows(work, pairs.sent, call.input, rows, true, done, row);
    work.group.exchange([&](auto& exchange) {
      for (int member = 0; member < size; ++member) {
        if (member == work.members.self && in_place) continue;
        const ConstView from = pairs.sent.of(call.input, member, done, row);
        const View to = pairs.received.of(call.output, member, done, row);
        exchange.send(stages_input ? rows.slice(member * row, from.count()) : from, member);
        exchange.receive(stages_output ? rows.slice(member * row, to.count()) : to, member);
      }
    });
    if (stages_output) cast_rows(work, pairs.received, rows, call.output, false, done, row);
  }
}

void gather_uneven(const GpuCall& work) {
  const Slices slices = work.call.output_slices(work.members.size());
  work.group.exchange([&](auto& exchange) {
    for (int member = 0; member < work.members.size(); ++member) {
      if (member == work.members.self) continue;
      exchange.send(slices.of(work.call.output, work.members.self), member);
      exchange.receive(slices.of(work.call.output, member), member);
    }
  });
}

}  // namespace

bool casts_into_its_slice(const Call& call) {
  return call.collective == Collective::all_gather || call.collective == Collective::all_gather_v ||
         call.collective == Collective::shared_gather || call.collective == Collective::broadcast;
}

void move_data(const GpuCall& work) {
  const Call& call = work.call;
  const Link& group = work.group;
  const int size = work.members.size();
  const Slices none = Slices::even(0, 0);
  const bool is_root = call.root == work.members.self;
  switch (call.collective) {
    case Collective::all_gather:
    case Collective::shared_gather:
      group.all_gather(call.output_slices(size).of(call.output, work.members.self), call.output);
      break;
    case Collective::all_gather_v: gather_uneven(work); break;
    case Collective::broadcast: group.broadcast(call.output, call.root); break;
    case Collective::gather:
      move_pairs(work, {Slices::only(call.root, call.input.count()),
                        is_root ? call.output_slices(size) : none, call.transfer_dtype()});
      break;
    case Collective::scatter:
      move_pairs(work, {is_root ? call.input_slices(size) : none, call.output_slices(size),
                        call.transfer_dtype()});
      break;
    case Collective::all_to_all:
    case Collective::all_to_all_v:
    case Collective::gather_v:
    case Collective::scatter_v:
      move_pairs(work, {call.input_slices(size), call.output_slices(size), call.transfer_dtype()});
      break;
    default: {
      // A barrier.
      const View token = work.stage(0, 1, DType::u8);
      group.reduce(token, token, Op::sum, kNobody);
    }
  }
}

}  // namespace meshard::detail
