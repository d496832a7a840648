// The arithmetic of BlockScale::code_of and of dequantized, in lanes. The compiler's own vectors of
// those functions are up to three times as slow.

#include "kernels/host/float_mode.hpp"
#include "kernels/host/kernels.hpp"
#include "kernels/with_type.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/quantize.cpp"
#include <hwy/foreach_target.h>

#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace meshard::kernels::host::HWY_NAMESPACE {
namespace {

/// Two of these vectors divide every block.
using BlockLanes = hn::CappedTag<float, kLeastBlock / 2>;
using E4M3 = Float8Format<Float8E4M3>;

/// Into the second cache, which has room for more pending reads than the first. That makes this
/// kernel, which mostly reads, a third faster than with fetch_ahead.
HWY_INLINE void fetch_far_ahead(const std::byte* place) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(place) + 16384;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie past the buffer.
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

template <class In>
HWY_INLINE BlockScale scale_of(const std::byte* values, std::size_t count) {
  const BlockLanes d;
  const hn::RebindToSigned<BlockLanes> di;
  const std::size_t step = hn::Lanes(d) * sizeof(In);
  auto largest = hn::Zero(di);
  for (const std::byte* place = values; place < values + (count * sizeof(In)); place += 2 * step) {
    const auto first = hn::BitCast(di, hn::Abs(load_vector<In>(d, place)));
    const auto second = hn::BitCast(di, hn::Abs(load_vector<In>(d, place + step)));
    largest = hn::Max(largest, hn::Max(first, second));
  }
  return BlockScale(hn::GetLane(hn::MaxOfLanes(di, largest)));
}

/// The codes are the lanes' lowest bytes.
HWY_INLINE auto codes_of(hn::Vec<BlockLanes> scaled) {
  const BlockLanes d;
  const hn::RebindToSigned<BlockLanes> di;
  const auto bits = hn::BitCast(di, scaled);
  const auto exponent =
      hn::Max(hn::And(bits, hn::Set(di, kExponentBits)), hn::Set(di, E4M3::kLeastNormal));
  // As in float8_magnitude. The rounder's lowest byte also takes away the bias of its exponent.
  constexpr std::int32_t kUp = E4M3::kDropped << 23;
  constexpr std::int32_t kUnbias = -((E4M3::kLeastNormal + kUp) >> E4M3::kDropped) & 0xFF;
  const auto rounder = hn::BitCast(d, hn::Add(exponent, hn::Set(di, kUp + kUnbias)));
  const auto sum = hn::BitCast(di, hn::Add(hn::Abs(scaled), rounder));
  const auto magnitude = hn::Add(sum, hn::ShiftRight<E4M3::kDropped>(sum));
  return hn::BitCast(hn::RebindToUnsigned<BlockLanes>(),
                     hn::OrAnd(magnitude, hn::ShiftRight<24>(bits), hn::Set(di, 0x80)));
}

template <class In>
HWY_NOINLINE void quantize_as(const std::byte* values, const Quantized output, bool streams) {
  const BlockLanes d;
  const hn::Rebind<std::uint8_t, BlockLanes> d8;
  const std::size_t block = output.block;
  const std::size_t count = output.codes.count();
  auto* const all_codes = static_cast<std::byte*>(output.codes.data());
  auto* scales = static_cast<std::byte*>(output.scales.data());
  // Codes go past the cache in whole tiles of several lines.
  alignas(detail::kCacheLine) std::array<std::byte, kMostBlock> tile;  // NOLINT(*-member-init)
  streams = streams && reinterpret_cast<std::uintptr_t>(all_codes) % detail::kCacheLine == 0;
  const std::size_t streamed = streams ? detail::round_down(count, tile.size()) : 0;

  BlockScale next = scale_of<In>(values, block);
  for (std::size_t done = 0; done < count; done += block, values += block * sizeof(In)) {
    const BlockScale scale = next;
    // One block ahead, so that its chain of dependent steps runs beside this block's codes.
    if (done + block < count) next = scale_of<In>(values + (block * sizeof(In)), block);
    auto* const codes = reinterpret_cast<std::uint8_t*>(done < streamed ? &tile[done % tile.size()]
                                                                        : all_codes + done);
    const auto inverse = hn::Set(d, scale.inverse());
    for (std::size_t at = 0; at < block; at += hn::Lanes(d)) {
      fetch_far_ahead(values + (at * sizeof(In)));
      const auto scaled = hn::Mul(load_vector<In>(d, values + (at * sizeof(In))), inverse);
      hn::StoreU(hn::TruncateTo(d8, codes_of(scaled)), d8, codes + at);
    }
    if (!scale.is_finite()) std::memset(codes, kFloat8Nan, block);
    if (done < streamed && (done + block) % tile.size() == 0)
      stream_lines(tile.data(), all_codes + done + block - tile.size(), tile.size());
    const BFloat16 stored = scale.stored();
    std::memcpy(scales, &stored, sizeof(stored));
    scales += sizeof(stored);
  }
  if (streams) hwy::FlushStream();
}

// A code that is NaN needs no care, because its scale is NaN too.
template <class Out>
HWY_NOINLINE void dequantize_as(const Quantized input, std::byte* values) {
  const BlockLanes d;
  const hn::RebindToSigned<BlockLanes> di;
  const hn::Rebind<std::int8_t, BlockLanes> d8;
  const auto* const codes = static_cast<const std::int8_t*>(input.codes.data());
  for (std::size_t index = 0; index < input.scales.count(); ++index) {
    const std::uint32_t scale_bits = element_at<BFloat16>(input.scales.data(), index).bits;
    const auto scale = hn::Set(d, same_bits<float>(scale_bits << 16));
    for (std::size_t at = index * input.block; at < (index + 1) * input.block; at += hn::Lanes(d)) {
      const auto moved =
          hn::ShiftLeft<E4M3::kDropped>(hn::PromoteTo(di, hn::LoadU(d8, codes + at)));
      const auto normal =
          hn::BitCast(d, hn::Add(hn::And(moved, hn::Set(di, 0x7F << E4M3::kDropped)),
                                 hn::Set(di, E4M3::kLeastNormal - (1 << 23))));
      // A subnormal code lacks the leading 1. For such a code alone, this is the smaller number.
      const auto subnormal = hn::Sub(hn::Add(normal, normal), hn::Set(d, 0x1p-6F));
      const auto signed_scale = hn::CopySignToAbs(scale, hn::BitCast(d, moved));
      store_vector<Out>(d, hn::Mul(hn::Min(normal, subnormal), signed_scale),
                        values + (at * sizeof(Out)));
    }
  }
}

void quantize_any(ConstView values, const Quantized& output, Stores stores) {
  with_float_type(values.dtype(), [&]<class In>(In) {
    if constexpr (sizeof(In) <= sizeof(float))
      quantize_as<In>(static_cast<const std::byte*>(values.data()), output,
                      stores == Stores::streaming);
  });
}

void dequantize_any(const Quantized& input, View values) {
  with_float_type(values.dtype(), [&]<class Out>(Out) {
    if constexpr (sizeof(Out) <= sizeof(float))
      dequantize_as<Out>(input, static_cast<std::byte*>(values.data()));
  });
}

}  // namespace
}  // namespace meshard::kernels::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshard::kernels::host {

HWY_EXPORT(quantize_any);
HWY_EXPORT(dequantize_any);

void quantize(ConstView values, const Quantized& output, Stores stores) {
  const StandardFloatMode mode;
  if (values.count() > 0) HWY_DYNAMIC_DISPATCH(quantize_any)(values, output, stores);
}

void dequantize(const Quantized& input, View values) {
  const StandardFloatMode mode;
  HWY_DYNAMIC_DISPATCH(dequantize_any)(input, values);
}

}  // namespace meshard::kernels::host
#endif
