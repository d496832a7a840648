#include <cstring>

#include "core/views.hpp"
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
HWY_NOINLINE void convert_as(ConstView input, View output, Stores stores) {
  for_each_vector<Out>(hn::ScalableTag<LaneFor<In, Out>>(), input.count(), output.data(),
                       stores == Stores::streaming, Convert<In, Out>{input.data(), output.data()});
}

void convert(ConstView input, View output, Stores stores) {
  with_float_type(input.dtype(), [&]<class In>(In) {
    with_float_type(output.dtype(), [&]<class Out>(Out) {
      if constexpr (!std::is_same_v<In, Out>) convert_as<In, Out>(input, output, stores);
    });
  });
}

// memcpy streams by the size of one call, and a collective makes many small ones.
void copy_lines(const std::byte* from, std::byte* to, std::size_t bytes, Stores stores) {
  const std::size_t head = std::min(bytes, (64 - (reinterpret_cast<std::uintptr_t>(to) % 64)) % 64);
  const std::size_t end = bytes - ((bytes - head) % 64);
  std::memcpy(to, from, head);
  for (std::size_t line = head; line < end; line += 64) {
    fetch_ahead(from + line);
    copy_line(from + line, to + line, stores == Stores::streaming);
  }
  std::memcpy(to + end, from + end, bytes - end);
  if (stores == Stores::streaming) hwy::FlushStream();
}

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace meshard::kernels::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshard::kernels::host {

HWY_EXPORT(convert);
HWY_EXPORT(copy_lines);
HWY_EXPORT(target_name);

void cast_in_lanes(ConstView input, View output, Stores stores) {
  if (input.dtype() == output.dtype()) {
    const auto copy = HWY_DYNAMIC_DISPATCH(copy_lines);
    copy(static_cast<const std::byte*>(input.data()), static_cast<std::byte*>(output.data()),
         input.bytes(), stores);
  } else if (detail::is_float8(input.dtype()) || detail::is_float8(output.dtype())) {
    cast_float8(input, output);
  } else {
    const StandardFloatMode mode;
    HWY_DYNAMIC_DISPATCH(convert)(detail::as_real(input), detail::as_real(output), stores);
  }
}

const char* simd_target() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace meshard::kernels::host
#endif
