#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/cuda/primitives.cuh"

// Walking over elements in packs, which move as 16-byte vectors.

namespace meshard::kernels::cuda {

inline constexpr std::size_t kVectorBytes = sizeof(uint4);

template <std::size_t kWidth>
using Width = std::integral_constant<std::size_t, kWidth>;

/// The elements of one vector. Kernels take this from the type that they store, because a warp
/// whose stores leave gaps writes each 32-byte sector in two halves.
template <class T>
inline constexpr std::size_t kPackWidth = kVectorBytes / sizeof(T);

template <class T, std::size_t kWidth>
struct Pack {
  T at[kWidth];  // NOLINT(modernize-avoid-c-arrays): std::array's members are host code.
};

/// What a pack of that many bytes moves as.
template <std::size_t kBytes>
using Vector = std::conditional_t<(kBytes >= sizeof(uint4)), uint4,
                                  std::conditional_t<kBytes == sizeof(uint2), uint2, unsigned>>;

template <class Unit>
__device__ std::size_t misalignment(const void* place) {
  return reinterpret_cast<std::uintptr_t>(place) % sizeof(Unit);
}

/// A pack as it was loaded. Until it is unpacked nothing waits for the load, so a thread can have
/// several of them in flight.
template <class T, std::size_t kWidth>
struct LoadedPack {
  using Unit = std::conditional_t<kWidth == 1, T, Vector<kWidth * sizeof(T)>>;

  /// `first` is aligned to Unit.
  __device__ void load_from(const T* first) {
    for (std::size_t unit = 0; unit < sizeof(units) / sizeof(Unit); ++unit) {
      units.at[unit] = load(reinterpret_cast<const Unit*>(first) + unit);
    }
  }

  [[nodiscard]] __device__ Pack<T, kWidth> unpack() const {
    Pack<T, kWidth> pack;
    memcpy(static_cast<void*>(&pack), &units, sizeof(pack));
    return pack;
  }

  Pack<Unit, kWidth * sizeof(T) / sizeof(Unit)> units;
};

// A kernel's buffers need not be aligned alike, so each access looks at its own address. All
// threads find the same, because packs are whole vectors.
template <class T, std::size_t kWidth>
__device__ Pack<T, kWidth> load_pack(const T* first, Width<kWidth> /*width*/) {
  if constexpr (kWidth > 1) {
    if (misalignment<Vector<kWidth * sizeof(T)>>(first) == 0) {
      LoadedPack<T, kWidth> loaded;
      loaded.load_from(first);
      return loaded.unpack();
    }
  }
  Pack<T, kWidth> pack;
  for (std::size_t lane = 0; lane < kWidth; ++lane) pack.at[lane] = load(first + lane);
  return pack;
}

template <class T, std::size_t kWidth>
__device__ void store_pack(T* first, const Pack<T, kWidth>& pack) {
  if constexpr (kWidth > 1) {
    using Unit = Vector<sizeof(pack)>;
    if (misalignment<Unit>(first) == 0) {
      for (std::size_t lane = 0; lane < kWidth; lane += sizeof(Unit) / sizeof(T)) {
        Unit vector;
        memcpy(&vector, &pack.at[lane], sizeof(Unit));
        store(reinterpret_cast<Unit*>(first + lane), vector);
      }
      return;
    }
  }
  for (std::size_t lane = 0; lane < kWidth; ++lane) store(first + lane, pack.at[lane]);
}

/// Calls body(Width, index) for this thread's share of `count` elements: packs that start where
/// `anchor` is aligned, in strides of the grid, and one of the elements before and after them.
template <std::size_t kWidth, class T, class Body>
__device__ void for_each_pack(Thread thread, const T* anchor, std::size_t count, Body body) {
  const std::size_t past = misalignment<Pack<T, kWidth>>(anchor) / sizeof(T);
  const std::size_t before = (kWidth - past) % kWidth;
  const std::size_t head = before < count ? before : count;
  const std::size_t packed = (count - head) / kWidth * kWidth;
  for (std::size_t done = thread.index * kWidth; done < packed; done += thread.count * kWidth) {
    body(Width<kWidth>{}, head + done);
  }
  if (thread.index < count - packed) {
    body(Width<1>{}, thread.index < head ? thread.index : thread.index + packed);
  }
}

}  // namespace meshard::kernels::cuda
