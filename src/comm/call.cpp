#include "comm/call.hpp"

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "core/views.hpp"

namespace meshard::detail {
namespace {

bool reduces(Collective collective) {
  return collective == Collective::reduce_scatter || collective == Collective::all_reduce;
}

struct Side {
  std::string_view role;
  ConstView view;
};

/// For a call where each rank has one slice of a whole.
void check_slices(const Side& slice, const Side& whole, std::size_t rank, std::size_t size) {
  const std::size_t count = slice.view.count();
  if (whole.view.count() % size != 0 || whole.view.count() / size != count) {
    refuse("the {} holds {} elements, but {} x {} = {} are needed", whole.role, whole.view.count(),
           size, count, size * count);
  }
  if (overlap(slice.view, whole.view) &&
      !identical(slice.view, whole.view.slice(rank * count, count))) {
    refuse(
        "the input and the output overlap; keep them apart, or for a call in place give both one "
        "dtype and start the {} at element {} of the {}",
        slice.role, rank * count, whole.role);
  }
}

void check_pair(ConstView input, ConstView output) {
  if (input.count() != output.count()) {
    refuse("the output holds {} elements, but {} are needed, as in the input", output.count(),
           input.count());
  }
  if (overlap(input, output) && !identical(input, output)) {
    refuse(
        "the input and the output overlap; keep them apart, or for a call in place pass the same "
        "view as both");
  }
}

}  // namespace

Signature Call::signature() const {
  return {.input_count = input.count(),
          .subject = static_cast<std::uint32_t>(fingerprint(subject)),
          .line = caller.line(),
          .collective = collective,
          .op = op,
          .input_dtype = input.dtype(),
          .output_dtype = output.dtype(),
          .accumulate = accumulate};
}

std::uint64_t Call::hash(std::uint64_t before) const {
  const auto word = [](auto field) { return static_cast<std::uint64_t>(field); };
  for (const std::uint64_t field :
       {input.count(), fingerprint(subject), word(collective), word(op), word(input.dtype()),
        word(output.dtype()), word(accumulate), word(order)}) {
    before = mix(before, field);
  }
  return before;
}

std::string_view name_of(Collective collective) {
  switch (collective) {
    case Collective::all_gather: return "all_gather";
    case Collective::reduce_scatter: return "reduce_scatter";
    case Collective::all_reduce: return "all_reduce";
    case Collective::shared_gather: break;
  }
  return "shared_gather";
}

std::string describe(const Signature& signature) {
  std::string text(name_of(signature.collective));
  if (reduces(signature.collective)) text += signature.op == Op::avg ? " (avg)" : " (sum)";
  text += fmt::format(" of {} {}", signature.input_count, name_of(signature.input_dtype));
  if (signature.output_dtype != signature.input_dtype) {
    text += fmt::format(" into {}", name_of(signature.output_dtype));
  }
  if (signature.accumulate) text += ", accumulating";
  return text;
}

void check_arguments(const Call& call, int rank, int size) {
  check_view(call.input, "input");
  check_view(call.output, "output");
  check_castable(call.input.dtype(), call.output.dtype());
  if (call.op != Op::sum && call.op != Op::avg) refuse("the op is unknown");
  if (call.order > SumOrder::native) refuse("the order of the sum is unknown");
  if (call.input.device() != call.output.device()) {
    refuse("the input is {} memory, but the output {} memory; copy one of them with cast",
           name_of(call.input.device()), name_of(call.output.device()));
  }

  const Side input{.role = "input", .view = call.input};
  const Side output{.role = "output", .view = call.output};
  switch (call.collective) {
    case Collective::all_gather:
    case Collective::shared_gather: check_slices(input, output, rank, size); break;
    case Collective::reduce_scatter: check_slices(output, input, rank, size); break;
    case Collective::all_reduce: check_pair(call.input, call.output); break;
  }
  if (call.accumulate && overlap(call.input, call.output)) {
    refuse("a call in place cannot accumulate: the output's old value is already an input");
  }
}

}  // namespace meshard::detail
