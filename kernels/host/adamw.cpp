#include "kernels/host/float_mode.hpp"
#include "kernels/host/kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/adamw.cpp"
#include <hwy/foreach_target.h>

#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace meshard::kernels::host::HWY_NAMESPACE {
namespace {

// No fused multiply-add: not every target has one, and all must give the same bits.
struct Update {
  AdamWTensors tensors;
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

void update(const AdamWTensors& tensors, const AdamWStep& step) {
  for_each_vector(hn::ScalableTag<float>(), tensors.value.count(),
                  Update{.tensors = tensors, .step = step});
}

}  // namespace
}  // namespace meshard::kernels::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshard::kernels::host {

HWY_EXPORT(update);

void adamw(const AdamWTensors& tensors, const AdamWStep& step) {
  const StandardFloatMode mode;
  HWY_DYNAMIC_DISPATCH(update)(tensors, step);
}

}  // namespace meshard::kernels::host
#endif
