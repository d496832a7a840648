#include <bit>

#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/pieces.cuh"

namespace meshard::kernels::cuda {
namespace {

/// Each thread stores one vector of codes, and a team of neighbouring threads shares a block.
template <class In>
struct Quantize {
  static constexpr std::size_t kWidth = kPackWidth<std::uint8_t>;
  static_assert(kMostBlock <= kWidth * kWarpThreads);

  const In* values;
  std::uint8_t* codes;
  BFloat16* scales;
  std::size_t packs;
  int team_shift;

  [[nodiscard]] __device__ Pack<float, kWidth> pack_at(std::size_t pack) const {
    return Floats::as<float>(load_pack(values + (pack * kWidth), Width<kWidth>{}));
  }

  __device__ void operator()(Thread thread) const {
    for (std::size_t pack = thread.index; pack < packs; pack += thread.count) {
      const std::size_t block = pack >> team_shift;
      const std::size_t first = block << team_shift;
      // The second load of the pack, below, comes from the nearest cache.
      const BlockScale scale(largest_in_team(1U << team_shift, [&](unsigned lane) {
        std::int32_t largest = 0;
        for (const float value : pack_at(first + lane).at)
          largest = magnitude_bits(value) > largest ? magnitude_bits(value) : largest;
        return largest;
      }));
      const Pack<float, kWidth> own = pack_at(pack);
      Pack<std::uint8_t, kWidth> result;
      for (std::size_t lane = 0; lane < kWidth; ++lane)
        result.at[lane] = scale.is_finite() ? scale.code_of(own.at[lane]) : kFloat8Nan;
      store_pack(codes + (pack * kWidth), result);
      if (pack == first) store(scales + block, scale.stored());
    }
  }
};

template <class Out>
struct Dequantize {
  static constexpr std::size_t kWidth = kPackWidth<Out>;

  const std::uint8_t* codes;
  const BFloat16* scales;
  Out* values;
  std::size_t count;
  int block_shift;

  __device__ void operator()(Thread thread) const {
    for (std::size_t index = thread.index * kWidth; index < count; index += thread.count * kWidth) {
      const auto pack = load_pack(codes + index, Width<kWidth>{});
      const BFloat16 scale = load(scales + (index >> block_shift));
      Pack<Out, kWidth> result;
      for (std::size_t lane = 0; lane < kWidth; ++lane)
        result.at[lane] = convert<Out>(dequantized({pack.at[lane]}, scale));
      store_pack(values + index, result);
    }
  }
};

}  // namespace

void quantize(cudaStream_t stream, ConstView values, const Quantized& output) {
  if (values.count() == 0) return;
  with_float_type(values.dtype(), [&]<class In>(In) {
    if constexpr (!std::is_same_v<In, double>) {
      constexpr std::size_t kWidth = Quantize<In>::kWidth;
      launch(stream, "quantize", grid_for(values.count(), kWidth),
             Quantize<In>{static_cast<const In*>(values.data()),
                          static_cast<std::uint8_t*>(output.codes.data()),
                          static_cast<BFloat16*>(output.scales.data()), values.count() / kWidth,
                          std::countr_zero(output.block / kWidth)},
             {reads(values), writes(output.codes), writes(output.scales)});
    }
  });
}

void dequantize(cudaStream_t stream, const Quantized& input, View values) {
  if (values.count() == 0) return;
  with_float_type(values.dtype(), [&]<class Out>(Out) {
    if constexpr (!std::is_same_v<Out, double>) {
      launch(stream, "dequantize", grid_for(values.count(), Dequantize<Out>::kWidth),
             Dequantize<Out>{static_cast<const std::uint8_t*>(input.codes.data()),
                             static_cast<const BFloat16*>(input.scales.data()),
                             static_cast<Out*>(values.data()), values.count(),
                             std::countr_zero(input.block)},
             {reads(input.codes), reads(input.scales), writes(values)});
    }
  });
}

}  // namespace meshard::kernels::cuda
