#include "comm/descriptors/arguments.hpp"

#include "core/arithmetic.hpp"
#include "core/fail.hpp"

namespace meshard::detail {
namespace {

struct Side {
  std::string_view role;
  ConstView view;
};

void check_member(std::string_view role, int member, int size) {
  if (member < 0 || member >= size) {
    refuse("the {} is {}, but the group's ranks run from 0 to {}", role, member, size - 1);
  }
}

void check_apart(ConstView input, ConstView output) {
  if (overlap(input, output)) {
    refuse("the input and the output overlap, but this call has no form in place");
  }
}

/// The views may overlap only in a call in place, where the slice begins at element `start` of the
/// whole.
void check_in_place(const Side& slice, const Side& whole, std::size_t start) {
  if (overlap(slice.view, whole.view) &&
      !identical(slice.view, whole.view.slice(start, slice.view.count()))) {
    refuse(
        "the input and the output overlap; keep them apart, or for a call in place give both one "
        "dtype and start the {} at element {} of the {}",
        slice.role, start, whole.role);
  }
}

void check_even(const Side& slice, const Side& whole, std::size_t rank, std::size_t size) {
  const std::size_t count = slice.view.count();
  std::size_t needed = 0;
  if (__builtin_mul_overflow(count, size, &needed) || whole.view.count() != needed) {
    refuse("the {} holds {} elements, but {} x {} = {} are needed", whole.role, whole.view.count(),
           size, count, needed);
  }
  check_in_place(slice, whole, rank * count);
}

/// Checks the counts, and writes their size + 1 prefix sums to `starts`.
const std::size_t* add_up(std::span<const std::size_t> counts, const Side& whole,
                          std::size_t* starts, std::size_t size) {
  if (counts.size() != size) {
    refuse("the counts of the {} list {} slices, but the group has {} ranks", whole.role,
           counts.size(), size);
  }
  starts[0] = 0;
  for (std::size_t member = 0; member < size; ++member) {
    if (counts[member] > kMaxCount - starts[member]) {
      refuse("slice {} of the {} claims {} elements; was its count negative?", member, whole.role,
             counts[member]);
    }
    starts[member + 1] = starts[member] + counts[member];
  }
  if (starts[size] != whole.view.count()) {
    refuse("the {} holds {} elements, but its counts add up to {}", whole.role, whole.view.count(),
           starts[size]);
  }
  return starts;
}

void check_uneven(const Side& slice, const Side& whole, const std::size_t* starts, int rank) {
  if (const std::size_t count = starts[rank + 1] - starts[rank]; slice.view.count() != count) {
    refuse("the {} holds {} elements, but the counts give this rank {}", slice.role,
           slice.view.count(), count);
  }
  check_in_place(slice, whole, starts[rank]);
}

void check_same_count(ConstView input, ConstView output) {
  if (input.count() != output.count()) {
    refuse("the output holds {} elements, but {} are needed, as in the input", output.count(),
           input.count());
  }
}

void check_pair(ConstView input, ConstView output) {
  check_same_count(input, output);
  if (overlap(input, output) && !identical(input, output)) {
    refuse(
        "the input and the output overlap; keep them apart, or for a call in place pass the same "
        "view as both");
  }
}

void check_reduction(const Call& call) {
  const DType dtype = call.input.dtype();
  if (call.op > Op::max) refuse("the op is unknown");
  if (call.order > SumOrder::native) refuse("the order of the sum is unknown");
  if (dtype > DType::c128) refuse("{} can be moved, but not reduced", name_of(dtype));
  if (is_complex(dtype) && !adds(call.op)) {
    refuse("complex numbers can be summed and averaged, but have no {}", name_of(call.op));
  }
  if (call.accumulate && !adds(call.op)) refuse("only a sum or an average can accumulate");
  if (call.accumulate && overlap(call.input, call.output)) {
    refuse("a call in place cannot accumulate: the output's old value is already an input");
  }
}

void drop_input(Call& call) {
  call.input = {nullptr, 0, call.output.dtype(), call.output.device()};
}

void drop_output(Call& call) {
  // A reduce takes its precision from the output's dtype on all ranks.
  const bool keeps_dtype =
      call.collective == Collective::reduce && castable(call.input.dtype(), call.output.dtype());
  call.output = {nullptr, 0, (keeps_dtype ? call.output : call.input).dtype(), call.input.device()};
}

/// Returns whether this rank uses both views.
bool drop_unused_view(Call& call, int rank, int size) {
  const Collective kind = call.collective;
  const bool from_root = kind == Collective::broadcast || kind == Collective::scatter;
  if (!from_root && kind != Collective::gather && kind != Collective::reduce) return true;
  check_member("root", call.root, size);
  if (rank != call.root) from_root ? drop_input(call) : drop_output(call);
  return rank == call.root;
}

void check_pairwise(Call& call, int rank, int size) {
  if (call.to != kNobody) check_member("receiver", call.to, size);
  if (call.from != kNobody) check_member("sender", call.from, size);
  if (call.to == kNobody) drop_input(call);
  if (call.from == kNobody) drop_output(call);
  if ((call.to == rank) != (call.from == rank)) {
    refuse("a rank can reach itself only by an exchange that both sends to and receives from it");
  }
  if (call.to == rank) check_same_count(call.input, call.output);
  if (call.to == rank && call.input.dtype() != call.output.dtype()) {
    refuse("it sends itself {}, but receives {}", name_of(call.input.dtype()),
           name_of(call.output.dtype()));
  }
  check_apart(call.input, call.output);
}

void check_shapes(Call& call, const UnevenCounts& counts, std::vector<std::size_t>& starts,
                  int rank, int size) {
  const Side input{.role = "input", .view = call.input};
  const Side output{.role = "output", .view = call.output};
  switch (call.collective) {
    case Collective::all_gather:
    case Collective::shared_gather:
    case Collective::gather: check_even(input, output, rank, size); break;
    case Collective::reduce_scatter:
    case Collective::scatter: check_even(output, input, rank, size); break;
    case Collective::all_gather_v:
      call.output_starts = add_up(counts.of_output, output, starts.data(), size);
      check_uneven(input, output, call.output_starts, rank);
      break;
    case Collective::reduce_scatter_v:
      call.input_starts = add_up(counts.of_input, input, starts.data(), size);
      check_uneven(output, input, call.input_starts, rank);
      break;
    case Collective::all_to_all:
      check_same_count(call.input, call.output);
      if (call.input.count() % size != 0) {
        refuse("the input's {} elements cannot be cut into {} equal slices", call.input.count(),
               size);
      }
      check_apart(call.input, call.output);
      break;
    case Collective::all_to_all_v:
      call.input_starts = add_up(counts.of_input, input, starts.data(), size);
      call.output_starts = add_up(counts.of_output, output, &starts[size + 1], size);
      if (counts.of_input[rank] != counts.of_output[rank]) {
        refuse("it sends itself {} elements, but expects {}", counts.of_input[rank],
               counts.of_output[rank]);
      }
      check_apart(call.input, call.output);
      break;
    default: check_pair(call.input, call.output);
  }
}

}  // namespace

void check_arguments(Call& call, const UnevenCounts& counts, std::vector<std::size_t>& starts,
                     int rank, int size) {
  const bool pairwise = is_pairwise(call.collective);
  if (pairwise) check_pairwise(call, rank, size);
  const bool has_both = drop_unused_view(call, rank, size);
  check_view(call.input, "input");
  check_view(call.output, "output");
  if (call.input.device() != call.output.device()) {
    refuse("the input is {} memory, but the output {} memory; copy one of them with cast",
           name_of(call.input.device()), name_of(call.output.device()));
  }
  if (pairwise) return;
  check_castable(call.input.dtype(), call.output.dtype());
  if (reduces(call.collective)) check_reduction(call);
  if (has_both) check_shapes(call, counts, starts, rank, size);
}

}  // namespace meshard::detail
