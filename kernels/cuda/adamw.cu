#include <cmath>

#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/segments.cuh"

namespace meshard::kernels::cuda {
namespace {

// The build forbids fused multiply-add, so these are the host's operations one for one.
struct AdamWUpdate {
  float* values;
  float* grads;
  float* means;
  float* variances;
  std::size_t count;
  Segments segments;
  AdamWStep step;

  __device__ void update(float& value, float grad, float& mean, float& variance,
                         float decay) const {
    mean = (mean * step.beta1) + (grad * step.one_minus_beta1);
    variance = (variance * step.beta2) + (grad * grad * step.one_minus_beta2);
    const float deviation = (sqrtf(variance) * step.variance_correction) + step.epsilon;
    value = (value * decay) - (step.step_size * mean / deviation);
  }

  __device__ void operator()(Thread thread) const {
    segments.for_each(thread, values, count,
                      [&](auto width, std::size_t index, const Segment& segment) {
                        constexpr std::size_t kWidth = decltype(width)::value;
                        auto value = load_pack(values + index, width);
                        const auto grad = load_pack(grads + index, width);
                        auto mean = load_pack(means + index, width);
                        auto variance = load_pack(variances + index, width);
                        for (std::size_t lane = 0; lane < kWidth; ++lane) {
                          update(value.at[lane], grad.at[lane], mean.at[lane], variance.at[lane],
                                 segment.decays != 0 ? step.decay : 1);
                        }
                        store_pack(values + index, value);
                        store_pack(grads + index, Pack<float, kWidth>{});
                        store_pack(means + index, mean);
                        store_pack(variances + index, variance);
                      });
  }
};

}  // namespace

void adamw(cudaStream_t stream, const AdamWTensors& tensors, ConstView segments,
           const AdamWStep& step) {
  const auto floats = [](View view) { return static_cast<float*>(view.data()); };
  const std::size_t count = tensors.value.count();
  launch(stream, "adamw", grid_for(count, kPackWidth<float>),
         AdamWUpdate{floats(tensors.value), floats(tensors.grad), floats(tensors.mean),
                     floats(tensors.variance), count, Segments(segments), step},
         {writes(tensors.value), writes(tensors.grad), writes(tensors.mean),
          writes(tensors.variance), reads(segments)});
}

}  // namespace meshard::kernels::cuda
