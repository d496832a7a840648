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

/// The elements of a pack that is one vector in the narrower type.
template <class First, class Second = First>
inline constexpr std::size_t kPackWidth =
    kVectorBytes / (sizeof(First) < sizeof(Second) ? sizeof(First) : sizeof(Second));

template <class T, std::size_t kWidth>
struct Pack {
  T at[kWidth];  // NOLINT(modernize-avoid-c-arrays): std::array's members are host code.
};

__device__ inline std::size_t misalignment(const void* place) {
  return reinterpret_cast<std::uintptr_t>(place) % kVectorBytes;
}

// A kernel's buffers need not be aligned alike, so each access looks at its own address. All
// threads find the same, because packs are whole vectors.
template <class T, std::size_t kWidth>
__device__ Pack<T, kWidth> load_pack(const T* first, Width<kWidth> /*width*/) {
  Pack<T, kWidth> pack;
  if constexpr (kWidth > 1) {
    if (misalignment(first) == 0) {
      for (std::size_t lane = 0; lane < kWidth; lane += kPackWidth<T>) {
        const uint4 vector = load(reinterpret_cast<const uint4*>(first + lane));
        memcpy(&pack.at[lane], &vector, kVectorBytes);
      }
      return pack;
    }
  }
  for (std::size_t lane = 0; lane < kWidth; ++lane) pack.at[lane] = load(first + lane);
  return pack;
}

template <class T, std::size_t kWidth>
__device__ void store_pack(T* first, const Pack<T, kWidth>& pack) {
  if constexpr (kWidth > 1) {
    if (misalignment(first) == 0) {
      for (std::size_t lane = 0; lane < kWidth; lane += kPackWidth<T>) {
        uint4 vector;
        memcpy(&vector, &pack.at[lane], kVectorBytes);
        store(reinterpret_cast<uint4*>(first + lane), vector);
      }
      return;
    }
  }
  for (std::size_t lane = 0; lane < kWidth; ++lane) store(first + lane, pack.at[lane]);
}

/// Calls body(Width, index) for this thread's share of `count` elements: packs that start where
/// `anchor` is aligned, in strides of the grid, and one of the elements before and after them.
template <class T, class Body>
__device__ void for_each_pack(Thread thread, const T* anchor, std::size_t count, Body body) {
  constexpr std::size_t kWidth = kPackWidth<T>;
  const std::size_t before = (kVectorBytes - misalignment(anchor)) % kVectorBytes / sizeof(T);
  const std::size_t head = before < count ? before : count;
  const std::size_t packed = (count - head) / kWidth * kWidth;
  for (std::size_t done = thread.index * kWidth; done < packed; done += thread.count * kWidth) {
    body(Width<kWidth>{}, head + done);
  }
  if (thread.index < count - packed) {
    body(Width<1>{}, thread.index < head ? thread.index : thread.index + packed);
  }
}

/// The anchor for two buffers. If any head aligns both, the one that aligns the narrower does.
template <class In, class Out>
__device__ auto narrower_of(const In* input, const Out* output) {
  if constexpr (sizeof(In) < sizeof(Out)) {
    return input;
  } else {
    return output;
  }
}

}  // namespace meshard::kernels::cuda
