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
};

/// Memory that a kernel touches.
struct Footprint {
  const void* begin;
  std::size_t bytes;
  bool writes;
};

using Footprints = std::span<const Footprint>;

inline Footprint reads(ConstView view) { return {view.data(), view.bytes(), false}; }

/// The kernel may read it too.
inline Footprint writes(ConstView view) { return {view.data(), view.bytes(), true}; }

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
