#include <cstring>

#include "kernels/host/float_mode.hpp"
#include "kernels/host/kernels.hpp"
#include "kernels/with_type.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/cast.cpp"
#include <hwy/foreach_target.h>

#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace meshard::kernels::host::HWY_NAMESPACE {
namespace {

template <class In, class Out>
struct Convert {
  const void* input;
  void* output;

  template <class D, class Part>
  HWY_INLINE void operator()(D d, Part part) const {
    part.template store<Out>(d, part.template load<In>(d, input), output);
  }
};

template <class In, class Out>
HWY_NOINLINE void convert_as(ConstView input, View output) {
  for_each_vector(hn::ScalableTag<LaneFor<In, Out>>(), input.count(),
                  Convert<In, Out>{input.data(), output.data()});
}

void convert(ConstView input, View output) {
  with_float_type(input.dtype(), [&]<class In>(In) {
    with_float_type(output.dtype(), [&]<class Out>(Out) {
      if constexpr (!std::is_same_v<In, Out>) convert_as<In, Out>(input, output);
    });
  });
}

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace meshard::kernels::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshard::kernels::host {

HWY_EXPORT(convert);
HWY_EXPORT(target_name);

void cast(ConstView input, View output) {
  if (input.dtype() != output.dtype()) {
    const StandardFloatMode mode;
    HWY_DYNAMIC_DISPATCH(convert)(input, output);
  } else if (input.count() > 0 && input.data() != output.data()) {
    std::memcpy(output.data(), input.data(), input.bytes());
  }
}

const char* simd_target() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace meshard::kernels::host
#endif
