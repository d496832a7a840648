#include <optional>

#include "comm/algorithms/gpu/gpu_call.hpp"
#include "core/arithmetic.hpp"
#include "core/views.hpp"

namespace meshard::detail {
namespace {

/// `sum` has the dtype that NCCL adds in, and may be the output.
void reduce_through(const GpuCall& reduction, ConstView input, View sum, View output) {
  const Link& group = reduction.group;
  if (input.dtype() != sum.dtype()) {
    kernels::cuda::cast(group.stream, input, sum);
    input = sum;
  }
  group.reduce(input, sum, reduction.call.op, reduction.call.root);
  kernels::cuda::reduce(group.stream, reduction.epilogue(sum.slice(0, output.count()), output));
}

void reduce_whole_natively(const GpuCall& reduction, DType dtype) {
  const Call& call = reduction.call;
  if (call.root == kNobody && call.output.dtype() == dtype) {
    reduce_through(reduction, call.input, call.output, call.output);
    return;
  }
  const std::size_t piece = reduction.longest_row(1, dtype);
  for (std::size_t done = 0; done < call.input.count(); done += piece) {
    const ConstView input = clamp(call.input, done, piece);
    reduce_through(reduction, input, reduction.stage(0, input.count(), dtype),
                   clamp(call.output, done, piece));
  }
}

/// Where NCCL can put this rank's whole sum, if it can read the input as it lies.
std::optional<View> place_for_sum(const GpuCall& reduction, DType dtype) {
  const Call& call = reduction.call;
  const std::size_t count = call.output.count();
  if (call.input.dtype() != dtype) return std::nullopt;
  if (call.hints.may_overwrite_input) {
    const ConstView own = call.input.slice(reduction.members.self * count, count);
    return View(const_cast<void*>(own.data()), count, dtype, Device::cuda);
  }
  if (call.output.dtype() == dtype && !call.accumulate) return call.output;
  if (count <= reduction.longest_row(1, dtype)) return reduction.stage(0, count, dtype);
  return std::nullopt;
}

void reduce_scatter_natively(const GpuCall& reduction, DType dtype) {
  const Call& call = reduction.call;
  const Link& group = reduction.group;
  if (const std::optional<View> sum = place_for_sum(reduction, dtype)) {
    group.reduce_scatter(call.input, *sum, call.op);
    kernels::cuda::reduce(group.stream, reduction.epilogue(*sum, call.output));
    return;
  }
  // NCCL wants the slices side by side, so the cast also packs a piece of each.
  const std::size_t rows = reduction.members.size();
  const std::size_t piece = reduction.longest_row(rows, dtype);
  for (std::size_t done = 0; done < call.output.count(); done += piece) {
    const View output = clamp(call.output, done, piece);
    const std::size_t count = output.count();
    const std::size_t pitch = round_up(count, kRowAlignment);
    const View packed = reduction.stage(0, rows * pitch, dtype);
    const View own = packed.slice(reduction.members.self * pitch, pitch);
    kernels::cuda::cast(group.stream, call.input.slice(done, count), packed.slice(0, count),
                        {.count = rows, .input_pitch = call.output.count(), .output_pitch = pitch});
    group.reduce_scatter(packed, own, call.op);
    kernels::cuda::reduce(group.stream, reduction.epilogue(own.slice(0, count), output));
  }
}

}  // namespace

void reduce_natively(const GpuCall& reduction, DType dtype) {
  if (reduction.call.collective <= Collective::reduce) {
    reduce_whole_natively(reduction, dtype);
  } else {
    reduce_scatter_natively(reduction, dtype);
  }
}

}  // namespace meshard::detail
