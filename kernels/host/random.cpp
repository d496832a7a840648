#include <array>

#include "core/views.hpp"
#include "kernels/host/float_mode.hpp"
#include "kernels/host/kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/random.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace meshard::kernels::host::HWY_NAMESPACE {
namespace {

// Plain loops, which the compiler vectorises per target.
HWY_FLATTEN void draw(RandomFill fill, std::uint64_t first, double* values, std::size_t count) {
  if (fill.normal) {
    for (std::size_t at = 0; at < count; ++at) values[at] = fill.at<true>(first + at);
  } else {
    for (std::size_t at = 0; at < count; ++at) values[at] = fill.at<false>(first + at);
  }
}

}  // namespace
}  // namespace meshard::kernels::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshard::kernels::host {

HWY_EXPORT(draw);

void fill_random(View output, const BoxCopy& box, const RandomFill& fill) {
  const StandardFloatMode mode;
  std::array<double, 512> tile;  // NOLINT(*-member-init)
  const auto fill_row = [&](std::uint64_t index, View row) {
    for (std::size_t done = 0; done < row.count(); done += tile.size()) {
      const View piece = detail::clamp(row, done, tile.size());
      HWY_DYNAMIC_DISPATCH(draw)(fill, index + done, tile.data(), piece.count());
      cast({tile.data(), piece.count()}, piece);
    }
  };
  for_each_band(box, [&](BoxCopy::Offsets place, std::size_t rows, std::size_t length) {
    for (std::size_t row = 0; row < rows; ++row) {
      fill_row(place.input + (row * box.outer[0].input_stride),
               output.slice(place.output + (row * box.outer[0].output_stride), length));
    }
  });
}

}  // namespace meshard::kernels::host
#endif
