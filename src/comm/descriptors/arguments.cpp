#include "comm/descriptors/arguments.hpp"

#include "comm/descriptors/uneven_slices.hpp"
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

void list_input(Call& call, const UnevenCounts& counts, std::size_t* starts, int size) {
  list_slices(counts.of_input, counts.input_record, call.input, "input", starts, size);
  call.input_starts = starts;
  call.input_is_displaced = !counts.of_input.displacements().empty();
}

void list_output(Call& call, const UnevenCounts& counts, std::size_t* starts, int size) {
  list_slices(counts.of_output, counts.output_record, call.output, "output", starts, size);
  call.output_starts = starts;
  call.output_is_displaced = !counts.of_output.displacements().empty();
  if (call.output_is_displaced)
    check_disjoint(call.output_slices(size), counts.output_record, size);
}

/// For a view that is all for one member, or all from it.
const std::size_t* list_only(int member, ConstView whole, std::size_t* starts, int size) {
  std::fill_n(starts, member + 1, 0);
  std::fill_n(starts + member + 1, size - member, whole.count());
  return starts;
}

void check_uneven(const Side& slice, const Side& whole, const Slices& slices, int rank) {
  if (slice.view.count() != slices.count(rank)) {
    refuse("the {} holds {} elements, but the counts give this rank {}", slice.role,
           slice.view.count(), slices.count(rank));
  }
  check_in_place(slice, whole, slices.start(rank));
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

void check_op(Op op, DType dtype) {
  if (op == kMergeStatistics && dtype == DType::located_i64) return;
  if (op > Op::bit_xor) refuse("the op is unknown");
  const bool is_on_bits = is_logical(op) || is_bitwise(op);
  if (is_castable_float(dtype)) {
    if (is_on_bits)
      refuse("{} takes integers or bool, but the input is {}", name_of(op), name_of(dtype));
  } else if (is_complex(dtype)) {
    if (!adds(op))
      refuse("complex numbers can be summed and averaged, but have no {}", name_of(op));
  } else if (dtype == DType::boolean) {
    if (op < Op::min)
      refuse("bool has no {}; use logical_and or logical_or, or count in integers", name_of(op));
  } else if (is_located(dtype)) {
    if (op != Op::min && op != Op::max)
      refuse("values with a location have a min and a max, but no {}", name_of(op));
  } else if (!is_integer(dtype)) {
    refuse("{} can be moved, but not reduced, except by a custom op", name_of(dtype));
  }
}

[[gnu::noinline]] void check_custom(const Call& call) {
  const std::size_t record = call.custom->record_bytes;
  if (call.input.device() != Device::host)
    refuse("a custom op runs on the host, but the input is GPU memory");
  if (call.op != Op::sum || call.accumulate || call.has_factor)
    refuse("a call with a custom op takes no other op and no factor, and cannot accumulate");
  if (call.input.dtype() != call.output.dtype()) {
    refuse("a custom op does not cast, but the input is {} and the output {}",
           name_of(call.input.dtype()), name_of(call.output.dtype()));
  }
  if (const DType wanted = call.custom->dtype.value_or(call.input.dtype());
      wanted != call.input.dtype()) {
    refuse("the custom op is for {}, but the input is {}", name_of(wanted),
           name_of(call.input.dtype()));
  }
  if (record % size_of(call.input.dtype()) != 0 || call.input.bytes() % record != 0 ||
      call.output.bytes() % record != 0) {
    refuse("the custom op's records have {} bytes, but the input holds {} {} and the output {}",
           record, call.input.count(), name_of(call.input.dtype()), call.output.count());
  }
}

[[gnu::noinline]] void check_factor(const Call& call) {
  const DType dtype = call.input.dtype();
  if (!adds(call.op) || (!is_castable_float(dtype) && !is_complex(dtype))) {
    refuse("a factor is for a sum or an average of floats, but this is a {} of {}",
           name_of(call.op), name_of(dtype));
  }
}

void check_reduction(const Call& call) {
  call.custom != nullptr ? check_custom(call) : check_op(call.op, call.input.dtype());
  if (call.has_factor) check_factor(call);
  if (call.order > SumOrder::native) refuse("the order of the sum is unknown");
  if (scans(call.collective) && call.op == Op::avg) refuse("a scan has no avg; use a sum");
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
  const bool from_root =
      kind == Collective::broadcast || kind == Collective::scatter || kind == Collective::scatter_v;
  if (!from_root && kind != Collective::gather && kind != Collective::reduce &&
      kind != Collective::gather_v)
    return true;
  check_member("root", call.root, size);
  if (rank != call.root) from_root ? drop_input(call) : drop_output(call);
  // A root without a slice of its own may give any empty view. If that has a dtype which the call
  // could cast, it stands for the other ranks' dtype, as it would with elements in it.
  const ConstView own = from_root ? ConstView(call.output) : call.input;
  const ConstView whole = from_root ? call.input : ConstView(call.output);
  if (rank == call.root && has_pair_counts(kind) && own.count() == 0) {
    const bool keeps_dtype = own.has_dtype() && castable(own.dtype(), whole.dtype());
    const View none(nullptr, 0, (keeps_dtype ? own : whole).dtype(), whole.device());
    if (from_root) call.output = none;
    if (!from_root) call.input = none;
  }
  return rank == call.root || has_pair_counts(kind);
}

[[gnu::noinline]] void check_envelopes(const Call& call) {
  if (call.to_tag < 0) refuse("the tag of a send is {}, but must be 0 or more", call.to_tag);
  if (call.from_tag < 0 && call.from_tag != kAnyTag)
    refuse("the tag of a receive is {}, but must be 0 or more, or kAnyTag", call.from_tag);
  if (call.input.device() != Device::host || call.output.device() != Device::host) {
    refuse(
        "tags, kAnySource and unknown lengths are for host memory; on a GPU, send the length "
        "first, and use Group::duplicate for a second channel");
  }
  if (call.record_size == 0) refuse("the output's records have no elements, or more than 2^32");
}

void check_pairwise(Call& call, int rank, int size) {
  if (call.to != kNobody) check_member("receiver", call.to, size);
  if (call.from == kAnySource) {
    if (size == 1 && call.length != Length::if_arrived)
      refuse("it waits for any other rank, but the group has none");
  } else if (call.from != kNobody) {
    check_member("sender", call.from, size);
  }
  if (call.to == kNobody) drop_input(call);
  if (call.from == kNobody) drop_output(call);
  if (call.to_tag != 0 || call.from_tag != 0 || call.is_open_ended()) check_envelopes(call);
  if ((call.to == rank) != (call.from == rank)) {
    refuse("a rank can reach itself only by an exchange that both sends to and receives from it");
  }
  if (call.to == rank) check_same_count(call.input, call.output);
  if (call.to == rank && call.input.dtype() != call.output.dtype()) {
    refuse("it sends itself {}, but receives {}", name_of(call.input.dtype()),
           name_of(call.output.dtype()));
  }
  if (call.to == rank && call.from_tag != call.to_tag && call.from_tag != kAnyTag)
    refuse("it sends itself the tag {}, but receives the tag {}", call.to_tag, call.from_tag);
  check_apart(call.input, call.output);
}

[[gnu::noinline]] void check_custom_slices(const Call& call, int size) {
  for (int member = 0; member < size; ++member) {
    const std::size_t bytes = call.input_slices(size).count(member) * size_of(call.input.dtype());
    if (bytes % call.custom->record_bytes != 0) {
      refuse("slice {} of the input has {} bytes, but the custom op's records have {}", member,
             bytes, call.custom->record_bytes);
    }
  }
}

[[gnu::noinline]] void check_whole_records(ConstView input, std::size_t record_size, int size) {
  if (record_size != 0 && input.count() / size % record_size == 0) return;
  refuse("the input's {} elements cannot be cut into {} equal slices of whole records of {}",
         input.count(), size, record_size);
}

void check_shapes(Call& call, const UnevenCounts& counts, std::vector<std::size_t>& starts,
                  int rank, int size) {
  const Side input{.role = "input", .view = call.input};
  const Side output{.role = "output", .view = call.output};
  std::size_t* const of_input = starts.data();
  std::size_t* const of_output = of_input + (starts_needed(size) / 2);
  switch (call.collective) {
    case Collective::all_gather:
    case Collective::shared_gather:
    case Collective::gather: check_even(input, output, rank, size); break;
    case Collective::reduce_scatter:
    case Collective::scatter: check_even(output, input, rank, size); break;
    case Collective::gather_v:
      call.input_starts = list_only(call.root, call.input, of_input, size);
      call.output_starts = list_only(0, {}, of_output, size);
      if (rank != call.root) break;
      [[fallthrough]];
    case Collective::all_gather_v:
      list_output(call, counts, of_output, size);
      check_uneven(input, output, call.output_slices(size), rank);
      break;
    case Collective::scatter_v:
      call.input_starts = list_only(0, {}, of_input, size);
      call.output_starts = list_only(call.root, call.output, of_output, size);
      if (rank != call.root) break;
      list_input(call, counts, of_input, size);
      check_uneven(output, input, call.input_slices(size), rank);
      break;
    case Collective::reduce_scatter_v:
      list_input(call, counts, of_input, size);
      if (call.input_is_displaced) refuse("its slices lie side by side, and take no displacements");
      if (call.custom != nullptr) check_custom_slices(call, size);
      check_uneven(output, input, call.input_slices(size), rank);
      break;
    case Collective::all_to_all:
      check_same_count(call.input, call.output);
      if (call.input.count() % size != 0) {
        refuse("the input's {} elements cannot be cut into {} equal slices", call.input.count(),
               size);
      }
      if (counts.input_record != 1) check_whole_records(call.input, counts.input_record, size);
      check_pair(call.input, call.output);
      call.swaps_in_place = overlap(call.input, call.output);
      break;
    case Collective::all_to_all_v:
      list_input(call, counts, of_input, size);
      list_output(call, counts, of_output, size);
      if (const std::size_t sent = of_input[rank + 1] - of_input[rank],
          expected = of_output[rank + 1] - of_output[rank];
          sent != expected) {
        refuse("it sends itself {} elements, but expects {}", sent, expected);
      }
      check_apart(call.input, call.output);
      break;
    default: check_pair(call.input, call.output);
  }
}

}  // namespace

void check_arguments(Call& call, const UnevenCounts& counts, std::vector<std::size_t>& starts,
                     int rank, int size) {
  if (call.collective == Collective::neighbor_exchange) return;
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
