// The GPU's kernels behind the host's signatures, so that both take the same tests.

#include <cmath>

#include "device/cuda/gpu_choice.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/loading.hpp"
#include "kernels/mirror.hpp"
#include "kernels/targets.hpp"

namespace meshard::test {
namespace {

void select_gpu(const Target& /*target*/) {
  detail::choose_gpu(std::nullopt, 0);
  kernels::cuda::preload();
}

void cast_on_gpu(ConstView input, View output, kernels::host::Stores /*stores*/) {
  kernels::cuda::cast(nullptr, Mirror(input).view(), Mirror(output).view());
}

void reduce_on_gpu(const kernels::host::Reduction& reduction) {
  const std::size_t count = reduction.output.count();
  const std::size_t element = size_of(reduction.input_dtype);
  const auto terms = static_cast<int>(reduction.inputs.size());
  // The terms' misalignments differ, unless this happens to be a whole vector.
  const std::size_t pitch = count + (terms % 3);
  std::vector<std::byte> rows(terms * pitch * element);
  const Mirror output(reduction.output);
  kernels::cuda::Reduction on_gpu{.first = {},
                                  .terms = terms,
                                  .pitch = pitch,
                                  .output = output.view(),
                                  .divisor = reduction.divisor,
                                  .accumulate = reduction.accumulate,
                                  .op = reduction.op};
  for (int term = 0; term < terms; ++term) {
    if (reduction.inputs[term] == reduction.output.data() && count > 0) {
      on_gpu.elsewhere = term;
      on_gpu.other_place = output.view().data();
    } else {
      std::copy_n(static_cast<const std::byte*>(reduction.inputs[term]), count * element,
                  rows.data() + (term * pitch * element));
    }
  }
  const Mirror inputs(ConstView(rows.data(), terms * pitch, reduction.input_dtype));
  on_gpu.first = inputs.view().slice(0, count);
  kernels::cuda::reduce(nullptr, on_gpu);
}

template <Norm kKind>
double measure_on_gpu(ConstView input) {
  std::vector<double> workspace(kernels::kNormWorkspace, std::nan(""));
  workspace[0] = 0;
  kernels::cuda::measure(nullptr, std::array{Mirror(input).view()}, kKind,
                         Mirror(View(workspace)).view());
  return workspace[0];
}

void scale_on_gpu(View values, float factor) {
  const double squared_norm = 4;
  kernels::cuda::clip(nullptr, std::array{Mirror(values).view()},
                      Mirror(ConstView(&squared_norm, 1)).view(), Norm::two, factor * (2 + 1e-6));
}

template <class Step>
void update_on_gpu(const kernels::UpdateTensors& tensors, const Step& step) {
  const kernels::UpdatePlan<Step> plan = {step};
  const Mirror on_gpu(ConstView(&plan, sizeof(plan), DType::u8));
  const Mirror part(
      ConstView(tensors.part, tensors.part != nullptr ? sizeof(*tensors.part) : 0, DType::u8));
  const auto* const place = static_cast<const kernels::PartPlace*>(part.view().data());
  kernels::cuda::update(nullptr,
                        std::array{kernels::Update<Step>{
                            {Mirror(tensors.value).view(), Mirror(tensors.grad).view(),
                             Mirror(tensors.mean).view(), Mirror(tensors.variance).view(),
                             tensors.part != nullptr ? place : nullptr, tensors.first},
                            static_cast<const kernels::UpdatePlan<Step>*>(on_gpu.view().data())}});
}

// As more boxes than one launch takes.
void copy_box_on_gpu(ConstView input, View output, const kernels::BoxCopy& copy,
                     kernels::host::Stores /*stores*/) {
  kernels::BoxTable table;
  const std::size_t step = detail::ceil_div(copy.count, copy.count % 2 == 0 ? 1 : 20);
  for (std::size_t done = 0; done < copy.count; done += step) {
    kernels::BoxCopy& piece = table.entries.emplace_back(kernels::BoxTable::Entry{copy, step}).all;
    piece.begin += done;
    piece.count -= done;
  }
  kernels::cuda::copy_boxes(nullptr, Mirror(input).view(), Mirror(output).view(), table, 0);
}

void fill_random_on_gpu(View output, const kernels::BoxCopy& box, const kernels::RandomFill& fill) {
  kernels::cuda::fill_random(nullptr, Mirror(output).view(), box, fill);
}

void quantize_on_gpu(ConstView values, const kernels::Quantized& output,
                     kernels::host::Stores /*stores*/) {
  kernels::cuda::quantize(
      nullptr, Mirror(values).view(),
      {Mirror(output.codes).view(), Mirror(output.scales).view(), output.block});
}

void dequantize_on_gpu(const kernels::Quantized& input, View values) {
  kernels::cuda::dequantize(
      nullptr,
      {Mirror(ConstView(input.codes)).view(), Mirror(ConstView(input.scales)).view(), input.block},
      Mirror(values).view());
}

}  // namespace

std::vector<Target> targets() {
  return {{"Gpu", 0, select_gpu, cast_on_gpu, reduce_on_gpu, measure_on_gpu<Norm::two>,
           measure_on_gpu<Norm::max>, scale_on_gpu, update_on_gpu<kernels::AdamWStep>,
           update_on_gpu<kernels::SgdStep>, copy_box_on_gpu, fill_random_on_gpu, quantize_on_gpu,
           dequantize_on_gpu}};
}

}  // namespace meshard::test
