#pragma once

#include <cstddef>
#include <span>

#include "meshard/view.hpp"

// What a launch is made of, on a GPU and in its simulator.

namespace meshard::kernels::cuda {

inline constexpr unsigned kBlockThreads = 256;
inline constexpr unsigned kWarpThreads = 32;

struct Grid {
  unsigned blocks = 1;
  unsigned rows = 1;
};

/// What a kernel's body knows of its place.
struct Thread {
  std::size_t index;  ///< In its row of the grid.
  std::size_t count;  ///< Of threads in that row.
  unsigned block;
  unsigned row;
  unsigned rows;
};

/// Memory that a kernel touches: a run of bytes, which may repeat in two dimensions.
struct Footprint {
  struct Repeat {
    std::size_t times = 1;
    std::size_t pitch = 0;  ///< In bytes.
  };

  const void* begin;
  std::size_t bytes;
  bool writes;
  Repeat rows{};
  Repeat terms{};
};

using Footprints = std::span<const Footprint>;

inline Footprint reads(ConstView view) { return {view.data(), view.bytes(), false}; }

/// The kernel may read it too.
inline Footprint writes(ConstView view) { return {view.data(), view.bytes(), true}; }

/// `pitch` counts elements.
inline Footprint in_rows(Footprint first, DType dtype, std::size_t rows, std::size_t pitch) {
  first.rows = {rows, pitch * size_of(dtype)};
  return first;
}

// The same for one object, or for none if the pointer is null.

template <class T>
Footprint reads(const T* object) {
  return {object, object != nullptr ? sizeof(T) : 0, false};
}

template <class T>
Footprint writes(T* object) {
  return {object, object != nullptr ? sizeof(T) : 0, true};
}

}  // namespace meshard::kernels::cuda
