#include <array>

#include "core/views.hpp"
#include "kernels/host/float_mode.hpp"
#include "kernels/host/kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/update.cpp"
#include <hwy/foreach_target.h>

#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace meshard::kernels::host::HWY_NAMESPACE {
namespace {

// No fused multiply-add: not every target has one, and all must give the same bits.
struct AdamWLanes {
  UpdateTensors tensors;
  AdamWStep step;

  template <class D, class Part>
  HWY_INLINE void operator()(D d, Part part) const {
    const auto grad = part.template load<float>(d, tensors.grad.data());
    auto mean = part.template load<float>(d, tensors.mean.data());
    auto variance = part.template load<float>(d, tensors.variance.data());
    auto value = part.template load<float>(d, tensors.value.data());

    mean = hn::Add(hn::Mul(mean, hn::Set(d, step.beta1)),
                   hn::Mul(grad, hn::Set(d, step.one_minus_beta1)));
    variance = hn::Add(hn::Mul(variance, hn::Set(d, step.beta2)),
                       hn::Mul(hn::Mul(grad, grad), hn::Set(d, step.one_minus_beta2)));
    const auto deviation =
        hn::Add(hn::Mul(hn::Sqrt(variance), hn::Set(d, step.variance_correction)),
                hn::Set(d, step.epsilon));
    value = hn::Sub(hn::Mul(value, hn::Set(d, step.decay)),
                    hn::Div(hn::Mul(hn::Set(d, step.step_size), mean), deviation));

    part.template store<float>(d, mean, tensors.mean.data());
    part.template store<float>(d, variance, tensors.variance.data());
    part.template store<float>(d, value, tensors.value.data());
    part.template store<float>(d, hn::Zero(d), tensors.grad.data());
  }
};

struct SgdLanes {
  UpdateTensors tensors;
  SgdStep step;

  template <class D, class Part>
  HWY_INLINE void operator()(D d, Part part) const {
    const auto value = part.template load<float>(d, tensors.value.data());
    auto slope = hn::Add(part.template load<float>(d, tensors.grad.data()),
                         hn::Mul(hn::Set(d, step.weight_decay), value));
    if (tensors.mean.count() > 0) {
      const auto momentum = hn::Set(d, step.momentum);
      const auto mean =
          hn::Add(hn::Mul(part.template load<float>(d, tensors.mean.data()), momentum),
                  hn::Mul(slope, hn::Set(d, step.one_minus_dampening)));
      part.template store<float>(d, mean, tensors.mean.data());
      slope = step.nesterov
                  ? hn::Add(hn::Mul(slope, hn::Set(d, step.slope_share)), hn::Mul(momentum, mean))
                  : mean;
    }
    part.template store<float>(d, hn::Sub(value, hn::Mul(hn::Set(d, step.learning_rate), slope)),
                               tensors.value.data());
    part.template store<float>(d, hn::Zero(d), tensors.grad.data());
  }
};

void adamw_in_f32(const UpdateTensors& tensors, const AdamWStep& step) {
  for_each_vector(hn::ScalableTag<float>(), tensors.value.count(), AdamWLanes{tensors, step});
}

void sgd_in_f32(const UpdateTensors& tensors, const SgdStep& step) {
  for_each_vector(hn::ScalableTag<float>(), tensors.value.count(), SgdLanes{tensors, step});
}

// Plain loops, which the compiler vectorises per target.
HWY_FLATTEN void round_run(std::span<float> values, DType dtype, RoundingNoise noise,
                           std::uint32_t first) {
  const auto count = static_cast<std::uint32_t>(values.size());
  float* value = values.data();
  if (dtype == DType::f16) {
    for (std::uint32_t at = 0; at < count; ++at, ++value)
      *value = round_stochastically<true>(*value, noise.at(first + at));
  } else {
    for (std::uint32_t at = 0; at < count; ++at, ++value)
      *value = round_stochastically<false>(*value, noise.at(first + at));
  }
}

}  // namespace
}  // namespace meshard::kernels::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshard::kernels::host {

HWY_EXPORT(adamw_in_f32);
HWY_EXPORT(sgd_in_f32);
HWY_EXPORT(round_run);

namespace {

/// `values` are those of the tensors from `offset` on, widened.
void round_values(std::span<float> values, const UpdateTensors& tensors, std::size_t offset,
                  RoundingNoise noise) {
  const PartPlace& part = *tensors.part;
  for (std::uint64_t index = tensors.first + offset; !values.empty();) {
    std::size_t length = values.size();
    if (part.gap_count > 0)
      length = std::min(length, part.gaps[0].run - (index % part.gaps[0].run));
    const auto round = HWY_DYNAMIC_DISPATCH(round_run);
    round(values.first(length), tensors.value.dtype(), noise,
          static_cast<std::uint32_t>(part.whole_index(index)));
    values = values.subspan(length);
    index += length;
  }
}

// 16-bit values are widened a block at a time, in the nearest cache, so memory is still passed
// once.
template <class Kernel>
void run_in_f32(const UpdateTensors& tensors, RoundingNoise noise, const Kernel& kernel) {
  const StandardFloatMode mode;
  if (tensors.value.dtype() == DType::f32 && tensors.grad.dtype() == DType::f32) {
    kernel(tensors);
    return;
  }
  constexpr std::size_t kBlock = 1024;
  std::array<std::array<float, kBlock>, 2> wide{};
  for (std::size_t done = 0; done < tensors.value.count(); done += kBlock) {
    const auto block_of = [&](View all) { return detail::clamp(all, done, kBlock); };
    const std::array stored = {block_of(tensors.value), block_of(tensors.grad)};
    std::array in_f32 = stored;
    for (const std::size_t which : {0, 1}) {
      if (stored[which].dtype() != DType::f32)
        in_f32[which] = {wide[which].data(), stored[which].count()};
      cast(stored[which], in_f32[which]);
    }
    kernel(UpdateTensors{in_f32[0], in_f32[1], block_of(tensors.mean), block_of(tensors.variance)});
    if (noise.is_on() && tensors.value.dtype() != DType::f32)
      round_values(in_f32[0].template as<float>(), tensors, done, noise);
    for (const std::size_t which : {0, 1}) cast(in_f32[which], stored[which]);
  }
}

}  // namespace

void adamw(const UpdateTensors& tensors, const AdamWStep& step) {
  run_in_f32(tensors, step.noise,
             [&](const UpdateTensors& wide) { HWY_DYNAMIC_DISPATCH(adamw_in_f32)(wide, step); });
}

void sgd(const UpdateTensors& tensors, const SgdStep& step) {
  run_in_f32(tensors, step.noise,
             [&](const UpdateTensors& wide) { HWY_DYNAMIC_DISPATCH(sgd_in_f32)(wide, step); });
}

}  // namespace meshard::kernels::host
#endif
