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
    slope = step.nesterov ? (slope * step.slope_share) + (step.momentum * mean) : mean;
  }
  value -= step.learning_rate * slope;
}

template <class Step>
struct Updated {
  Floats values;
  Floats grads;
  float* means;
  float* variances;
  const UpdatePlan<Step>* plan;
  const PartPlace* part;
  std::uint64_t first;
};

/// As PartPlace::whole_index, without a copy of the place in registers.
__device__ std::uint32_t noise_index(const PartPlace* part, std::uint64_t index) {
  std::uint64_t whole = load(&part->start) + index;
  for (std::uint64_t gap = 0; gap < load(&part->gap_count); ++gap)
    whole += index / load(&part->gaps[gap].run) * load(&part->gaps[gap].length);
  return static_cast<std::uint32_t>(whole);
}

template <class Step, std::size_t kWidth>
__device__ void round_values(Pack<float, kWidth>& values, const Updated<Step>& piece,
                             std::size_t index, RoundingNoise noise) {
  MESHARD_UNROLL
  for (std::size_t lane = 0; lane < kWidth; ++lane) {
    const std::int32_t bits = noise.at(noise_index(piece.part, piece.first + index + lane));
    values.at[lane] = piece.values.dtype == DType::f16
                          ? round_stochastically<true>(values.at[lane], bits)
                          : round_stochastically<false>(values.at[lane], bits);
  }
}

template <class Step>
struct UpdatePieces {
  Pieces<Updated<Step>> pieces;

  __device__ void operator()(Thread thread) const {
    pieces.for_each(thread, [](auto width, std::size_t index, const Updated<Step>& piece) {
      constexpr std::size_t kWidth = decltype(width)::value;
      constexpr bool kHasVariance = std::is_same_v<Step, AdamWStep>;
      const UpdatePlan<Step> plan = load(piece.plan);
      if (plan.action == UpdateAction::zero_grad) piece.grads.put(index, Pack<float, kWidth>{});
      if (plan.action != UpdateAction::apply) return;
      const bool has_mean = kHasVariance || piece.means != nullptr;
      auto value = piece.values.get(index, width);
      const auto grad = piece.grads.get(index, width);
      Pack<float, kWidth> mean{};
      Pack<float, kWidth> variance{};
      if (has_mean) mean = load_pack(piece.means + index, width);
      if constexpr (kHasVariance) variance = load_pack(piece.variances + index, width);
      for (std::size_t lane = 0; lane < kWidth; ++lane) {
        update_element(plan.step, has_mean, value.at[lane], grad.at[lane], mean.at[lane],
                       variance.at[lane]);
      }
      if (plan.step.noise.is_on() && piece.values.dtype != DType::f32)
        round_values(value, piece, index, plan.step.noise);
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
        const auto& [value, grad, mean, variance, part, first] = job.tensors;
        batch.add({Floats::of(value), Floats::of(grad), floats(mean), floats(variance), job.plan,
                   part, first},
                  value.count());
        for (const View view : {value, grad, mean, variance}) batch.touch(writes(view));
        batch.touch(reads(job.plan));
        batch.touch(reads(part));
      },
      [&](const Batch<Updated<Step>>& batch) {
        launch(stream, name, batch.grid(), UpdatePieces<Step>{batch.pieces}, batch.footprints());
      });
}

template <class Rule>
struct PlanUpdates {
  Pieces<PlanRequest<Rule>> requests;  ///< Of one element each.
  const Culprits* culprits;

  __device__ void operator()(Thread thread) const {
    requests.for_each(
        thread, [&](auto /*width*/, std::size_t /*index*/, const PlanRequest<Rule>& request) {
          UpdatePlan<typename Rule::Step> plan;
          if (load(culprits).any()) {
            plan.action = UpdateAction::zero_grad;
          } else if (load(request.is_used) == 0) {
            plan.action = UpdateAction::leave;
          } else {
            StepCounts counts = request.steps != nullptr ? load(request.steps) : StepCounts();
            plan.step = next_step(load(request.rule), request.uses_moments, counts);
            if (request.steps != nullptr) store(request.steps, counts);
          }
          store(request.plan, plan);
        });
  }
};

template <class Rule>
void plan_all(cudaStream_t stream, std::span<const PlanRequest<Rule>> requests,
              const Culprits* culprits) {
  in_batches<PlanRequest<Rule>>(
      requests,
      [](Batch<PlanRequest<Rule>>& batch, const PlanRequest<Rule>& request) {
        batch.add(request, 1);
        batch.touch(reads(request.rule));
        batch.touch(reads(request.is_used));
        batch.touch(writes(request.steps));
        batch.touch(writes(request.plan));
      },
      [&](Batch<PlanRequest<Rule>>& batch) {
        batch.touch(reads(culprits));
        launch(stream, "plan_updates", batch.grid(), PlanUpdates<Rule>{batch.pieces, culprits},
               batch.footprints());
      });
}

}  // namespace

void plan(cudaStream_t stream, std::span<const PlanRequest<AdamWRule>> requests,
          const Culprits* culprits) {
  plan_all(stream, requests, culprits);
}

void plan(cudaStream_t stream, std::span<const PlanRequest<SgdRule>> requests,
          const Culprits* culprits) {
  plan_all(stream, requests, culprits);
}

void update(cudaStream_t stream, std::span<const Update<AdamWStep>> updates) {
  update_all(stream, "adamw", updates);
}

void update(cudaStream_t stream, std::span<const Update<SgdStep>> updates) {
  update_all(stream, "sgd", updates);
}

}  // namespace meshard::kernels::cuda
