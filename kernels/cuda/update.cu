#include <cmath>

#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/pieces.cuh"

namespace meshard::kernels::cuda {
namespace {

// The build forbids fused multiply-add, so these are the host's operations one for one.
__device__ void update_element(const AdamWStep& step, bool /*has_mean*/, float& value, float grad,
                               float& mean, float& variance) {
  mean = (mean * step.beta1) + (grad * step.one_minus_beta1);
  variance = (variance * step.beta2) + (grad * grad * step.one_minus_beta2);
  const float deviation = (sqrtf(variance) * step.variance_correction) + step.epsilon;
  value = (value * step.decay) - (step.step_size * mean / deviation);
}

__device__ void update_element(const SgdStep& step, bool has_mean, float& value, float grad,
                               float& mean, float& /*variance*/) {
  float slope = grad + (step.weight_decay * value);
  if (has_mean) {
    mean = (mean * step.momentum) + (slope * step.one_minus_dampening);
    slope = step.nesterov ? slope + (step.momentum * mean) : mean;
  }
  value -= step.learning_rate * slope;
}

template <class Step>
struct Updated {
  Floats values;
  Floats grads;
  float* means;
  float* variances;
  Step step;
};

template <class Step>
struct UpdatePieces {
  Pieces<Updated<Step>> pieces;

  __device__ void operator()(Thread thread) const {
    pieces.for_each(thread, [](auto width, std::size_t index, const Updated<Step>& piece) {
      constexpr std::size_t kWidth = decltype(width)::value;
      constexpr bool kHasVariance = std::is_same_v<Step, AdamWStep>;
      const bool has_mean = kHasVariance || piece.means != nullptr;
      auto value = piece.values.get(index, width);
      const auto grad = piece.grads.get(index, width);
      Pack<float, kWidth> mean{};
      Pack<float, kWidth> variance{};
      if (has_mean) mean = load_pack(piece.means + index, width);
      if constexpr (kHasVariance) variance = load_pack(piece.variances + index, width);
      for (std::size_t lane = 0; lane < kWidth; ++lane) {
        update_element(piece.step, has_mean, value.at[lane], grad.at[lane], mean.at[lane],
                       variance.at[lane]);
      }
      piece.values.put(index, value);
      piece.grads.put(index, Pack<float, kWidth>{});
      if (has_mean) store_pack(piece.means + index, mean);
      if constexpr (kHasVariance) store_pack(piece.variances + index, variance);
    });
  }
};

template <class Step>
void update_all(cudaStream_t stream, const char* name, std::span<const Update<Step>> updates) {
  const auto floats = [](View view) {
    return view.count() > 0 ? static_cast<float*>(view.data()) : nullptr;
  };
  in_batches<Updated<Step>>(
      updates,
      [&](Batch<Updated<Step>>& batch, const Update<Step>& job) {
        const auto& [value, grad, mean, variance] = job.tensors;
        batch.add({Floats::of(value), Floats::of(grad), floats(mean), floats(variance), job.step},
                  value.count());
        for (const View view : {value, grad, mean, variance}) batch.touch(writes(view));
      },
      [&](const Batch<Updated<Step>>& batch) {
        launch(stream, name, batch.grid(), UpdatePieces<Step>{batch.pieces}, batch.footprints());
      });
}

}  // namespace

void update(cudaStream_t stream, std::span<const Update<AdamWStep>> updates) {
  update_all(stream, "adamw", updates);
}

void update(cudaStream_t stream, std::span<const Update<SgdStep>> updates) {
  update_all(stream, "sgd", updates);
}

}  // namespace meshard::kernels::cuda
