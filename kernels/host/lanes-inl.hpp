// Loads and stores between any float format in memory and f32 or f64 lanes.
// Highway compiles this once per SIMD target, hence the toggling guard.

#if defined(MESHARD_KERNELS_LANES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef MESHARD_KERNELS_LANES_INL
#undef MESHARD_KERNELS_LANES_INL
#else
#define MESHARD_KERNELS_LANES_INL
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "meshard/dtype.hpp"

HWY_BEFORE_NAMESPACE();
namespace meshard::kernels::host::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Highway's emulation of f16 loses infinities and truncates, as does its bf16 in older versions.
// So only the F16C instructions are taken from it, and the rest is done on the bits.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)
inline constexpr bool kHardwareF16 = true;
#else
inline constexpr bool kHardwareF16 = false;
#endif

inline constexpr std::int32_t kF32Infinity = 0x7F800000;
inline constexpr std::int32_t kF16Infinity = 0x7C00;
inline constexpr std::int32_t kF16Rebias = (127 - 15) << 23;

/// f16 bits in i32 lanes, as f32.
template <class D, class Bits>
HWY_INLINE hn::Vec<D> widen_f16(D d, Bits half) {
  const hn::RebindToSigned<D> di;
  const auto magnitude = hn::And(half, hn::Set(di, 0x7FFF));
  const auto rebias = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, kF16Infinity)),
                                     hn::Set(di, kF16Rebias), hn::Set(di, 2 * kF16Rebias));
  const auto normal = hn::Add(hn::ShiftLeft<13>(magnitude), rebias);
  const auto subnormal = hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, 0x1p-24F));
  const auto bits =
      hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 0x400)), hn::BitCast(di, subnormal), normal);
  return hn::BitCast(d, hn::Or(bits, hn::ShiftLeft<16>(hn::Xor(half, magnitude))));
}

/// Drops the low kBits, to nearest even. A carry runs on into the exponent, as it should.
template <int kBits, class DU>
HWY_INLINE hn::Vec<DU> round_off(DU du, hn::Vec<DU> bits) {
  const auto odd = hn::And(hn::ShiftRight<kBits>(bits), hn::Set(du, 1));
  return hn::ShiftRight<kBits>(hn::Add(hn::Add(bits, odd), hn::Set(du, (1U << (kBits - 1)) - 1)));
}

/// f32 as f16 bits in i32 lanes.
template <class D>
HWY_INLINE auto narrow_f16(D d, hn::Vec<D> value) {
  const hn::RebindToSigned<D> di;
  const hn::RebindToUnsigned<D> du;
  const auto magnitude = hn::BitCast(di, hn::Abs(value));
  const auto rebiased = hn::BitCast(du, hn::Sub(magnitude, hn::Set(di, kF16Rebias)));
  const auto normal =
      hn::Min(hn::BitCast(di, round_off<13>(du, rebiased)), hn::Set(di, kF16Infinity));
  // One ulp of 0.5 is f16's smallest subnormal, so the addition does the rounding.
  const auto half = hn::Set(d, 0.5F);
  const auto subnormal =
      hn::Sub(hn::BitCast(di, hn::Add(hn::Abs(value), half)), hn::BitCast(di, half));
  auto bits =
      hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, kF16Rebias + (1 << 23))), subnormal, normal);
  bits = hn::IfThenElse(hn::Gt(magnitude, hn::Set(di, kF32Infinity)), hn::Set(di, 0x7FFF), bits);
  return hn::Or(bits, hn::And(hn::ShiftRight<16>(hn::BitCast(di, value)), hn::Set(di, 0x8000)));
}

/// f32 as bf16 bits in i32 lanes.
template <class D>
HWY_INLINE auto narrow_bf16(D /*d*/, hn::Vec<D> value) {
  const hn::RebindToSigned<D> di;
  const hn::RebindToUnsigned<D> du;
  const auto rounded = hn::BitCast(di, round_off<16>(du, hn::BitCast(du, value)));
  return hn::IfThenElse(hn::RebindMask(di, hn::Eq(value, value)), rounded, hn::Set(di, 0x7FFF));
}

/// Keeps 13 significant bits of an f64, and sets the last if any was dropped. That is exact in f32
/// wherever a 16-bit format tells values apart, so the way through f32 still rounds only once.
template <class D>
HWY_INLINE hn::Vec<D> round_to_odd(D d, hn::Vec<D> value) {
  const hn::RebindToUnsigned<D> du;
  const auto dropped = hn::Set(du, (std::uint64_t{1} << 40) - 1);
  const auto bits = hn::BitCast(du, value);
  const auto sticky = hn::Add(hn::And(bits, dropped), dropped);
  return hn::BitCast(d, hn::AndNot(dropped, hn::Or(bits, sticky)));
}

template <class D>
HWY_INLINE auto narrow_f32(D d, hn::Vec<D> value) {
  const hn::Rebind<float, D> df;
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
  // On these targets Highway saturates where the result must be infinite.
  std::array<double, 2> wide{};
  hn::StoreU(value, d, wide.data());
  const std::array narrow = {static_cast<float>(wide[0]), static_cast<float>(wide[1])};
  return hn::LoadU(df, narrow.data());
#else
  static_cast<void>(d);
  return hn::DemoteTo(df, value);
#endif
}

template <class T, class D>
HWY_INLINE hn::Vec<D> load_vector(D d, const void* from) {
  using Lane = hn::TFromD<D>;
  if constexpr (std::is_same_v<T, Lane>) {
    return hn::LoadU(d, static_cast<const T*>(from));
  } else if constexpr (std::is_same_v<Lane, double>) {
    return hn::PromoteTo(d, load_vector<T>(hn::Rebind<float, D>(), from));
  } else if constexpr (std::is_same_v<T, Float16> && kHardwareF16) {
    const hn::Rebind<hwy::float16_t, D> dh;
    return hn::PromoteTo(d, hn::LoadU(dh, static_cast<const hwy::float16_t*>(from)));
  } else {
    const hn::Rebind<std::uint16_t, D> dh;
    const auto bits = hn::PromoteTo(hn::RebindToSigned<D>(),
                                    hn::LoadU(dh, static_cast<const std::uint16_t*>(from)));
    if constexpr (std::is_same_v<T, Float16>) {
      return widen_f16(d, bits);
    } else {
      return hn::BitCast(d, hn::ShiftLeft<16>(bits));
    }
  }
}

template <class T, class D>
HWY_INLINE void store_vector(D d, hn::Vec<D> value, void* to) {
  using Lane = hn::TFromD<D>;
  if constexpr (std::is_same_v<T, Lane>) {
    hn::StoreU(value, d, static_cast<T*>(to));
  } else if constexpr (std::is_same_v<Lane, double>) {
    if constexpr (sizeof(T) == 2) value = round_to_odd(d, value);
    store_vector<T>(hn::Rebind<float, D>(), narrow_f32(d, value), to);
  } else if constexpr (std::is_same_v<T, Float16> && kHardwareF16) {
    const hn::Rebind<hwy::float16_t, D> dh;
    hn::StoreU(hn::DemoteTo(dh, value), dh, static_cast<hwy::float16_t*>(to));
  } else {
    const hn::Rebind<std::uint16_t, D> dh;
    const auto bits = std::is_same_v<T, Float16> ? narrow_f16(d, value) : narrow_bf16(d, value);
    hn::StoreU(hn::DemoteTo(dh, bits), dh, static_cast<std::uint16_t*>(to));
  }
}

/// The address may lie past its buffer, where no pointer may.
HWY_INLINE void fetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
}

/// The CPU's own prefetching stops at each page's end, and is slow to start on a short chunk.
HWY_INLINE void fetch_ahead(const std::byte* place) {
  constexpr std::uintptr_t kAhead = 2048;
  fetch(reinterpret_cast<std::uintptr_t>(place) + kAhead);
}

/// One whole vector of a buffer's elements.
struct Whole {
  std::size_t index;
  bool fetches = true;

  template <class T, class D>
  HWY_INLINE hn::Vec<D> load(D d, const void* buffer) const {
    const std::byte* place = static_cast<const std::byte*>(buffer) + (index * sizeof(T));
    if (fetches) fetch_ahead(place);
    return load_vector<T>(d, place);
  }
  template <class T, class D>
  HWY_INLINE void store(D d, hn::Vec<D> value, void* buffer) const {
    store_vector<T>(d, value, static_cast<std::byte*>(buffer) + (index * sizeof(T)));
  }
};

/// The same, but stored into a tile on its way past the cache.
struct InTile : Whole {
  std::byte* place;

  template <class T, class D>
  HWY_INLINE void store(D d, hn::Vec<D> value, void* /*buffer*/) const {
    store_vector<T>(d, value, place);
  }
};

/// The elements after the last whole vector. They go through the same arithmetic, padded with
/// zeros, so that no result depends on where in a buffer its element lies.
struct Tail {
  std::size_t index;
  std::size_t count;

  template <class T, class D>
  HWY_INLINE hn::Vec<D> load(D d, const void* buffer) const {
    alignas(8) std::array<std::byte, HWY_MAX_BYTES> padded{};
    std::memcpy(padded.data(), static_cast<const std::byte*>(buffer) + (index * sizeof(T)),
                count * sizeof(T));
    return load_vector<T>(d, padded.data());
  }
  template <class T, class D>
  HWY_INLINE void store(D d, hn::Vec<D> value, void* buffer) const {
    alignas(8) std::array<std::byte, HWY_MAX_BYTES> padded{};
    store_vector<T>(d, value, padded.data());
    std::memcpy(static_cast<std::byte*>(buffer) + (index * sizeof(T)), padded.data(),
                count * sizeof(T));
  }
};

/// Calls body(d, part) for each Whole and then the Tail of `count` elements. The body is a copy,
/// so the compiler knows that stores do not change it, and keeps its fields in registers.
template <class D, class Body>
HWY_INLINE void for_each_vector(D d, std::size_t count, const Body body) {
  const std::size_t lanes = hn::Lanes(d);
  const std::size_t whole = count - (count % lanes);
  for (std::size_t index = 0; index < whole; index += lanes) body(d, Whole{index});
  if (whole < count) body(d, Tail{.index = whole, .count = count - whole});
}

/// Copies whole cache lines past the cache. `to` is aligned to them.
HWY_INLINE void stream_lines(const std::byte* from, std::byte* to, std::size_t bytes) {
  const hn::CappedTag<std::uint32_t, 16> d;
  for (std::size_t done = 0; done < bytes; done += hn::Lanes(d) * sizeof(std::uint32_t)) {
    hn::Stream(hn::LoadU(d, reinterpret_cast<const std::uint32_t*>(from + done)), d,
               reinterpret_cast<std::uint32_t*>(to + done));
  }
}

/// `to` is aligned to a cache line.
HWY_INLINE void copy_line(const std::byte* from, std::byte* to, bool streaming) {
  if (streaming) {
    stream_lines(from, to, 64);
  } else {
    std::memcpy(to, from, 64);
  }
}

/// Calls body(d, part) as for_each_vector does. The body stores T to `output`, once for each part.
template <class T, class D, class Body>
HWY_INLINE void for_each_vector(D d, std::size_t count, void* output, bool streaming,
                                const Body body) {
  // Narrow vectors are put together a few lines at a time: loading one line straight after its
  // parts were stored would stall.
  constexpr std::size_t kTileBytes = sizeof(T) < sizeof(hn::TFromD<D>) ? 512 : 64;
  constexpr std::size_t kPerTile = kTileBytes / sizeof(T);
  const std::size_t lanes = hn::Lanes(d);
  const auto address = reinterpret_cast<std::uintptr_t>(output);
  std::size_t index = 0;
  if (streaming && address % sizeof(T) == 0 && count >= 2 * kPerTile && kPerTile % lanes == 0) {
    for (const std::size_t head = (64 - (address % 64)) % 64 / sizeof(T); index < head;) {
      const Tail part{.index = index, .count = std::min(lanes, head - index)};
      body(d, part);
      index += part.count;
    }
    for (; index + kPerTile <= count; index += kPerTile) {
      alignas(64) std::array<std::byte, kTileBytes> tile;  // NOLINT(*-member-init)
      for (std::size_t lane = 0; lane < kPerTile; lane += lanes) {
        body(d, InTile{{index + lane}, &tile[lane * sizeof(T)]});
      }
      stream_lines(tile.data(), static_cast<std::byte*>(output) + (index * sizeof(T)), kTileBytes);
    }
    hwy::FlushStream();
  }
  // Prefetches compete with loads, and two vectors of up to 32 bytes need only one.
  for (; index + (2 * lanes) <= count; index += 2 * lanes) {
    body(d, Whole{index});
    body(d, Whole{index + lanes, lanes * sizeof(hn::TFromD<D>) > 32});
  }
  for (; index + lanes <= count; index += lanes) body(d, Whole{index});
  if (index < count) body(d, Tail{.index = index, .count = count - index});
}

}  // namespace meshard::kernels::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
