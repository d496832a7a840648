#pragma once

#include <algorithm>

#include "core/arithmetic.hpp"
#include "kernels/cuda/loading.hpp"
#include "kernels/cuda/primitives.cuh"

namespace meshard::kernels::cuda {

/// Enough blocks for a thread per `width` elements, as far as they go.
inline Grid grid_for(std::size_t count, std::size_t width, unsigned most = kMostBlocks) {
  const std::size_t blocks = detail::ceil_div(count, width * kBlockThreads);
  return {static_cast<unsigned>(std::clamp<std::size_t>(blocks, 1, std::min(most, kMostBlocks))),
          1};
}

/// Lists each kernel that the program can launch, when the program starts.
template <class Body>
const bool kListed = list_kernel(load_kernel<Body>);

/// The one way to launch: calls body(Thread) on each thread of the grid. The simulator holds the
/// body to its footprints, and the stream's order to what they need.
template <class Body>
void launch(cudaStream_t stream, const char* name, Grid grid, const Body& body,
            Footprints footprints) {
  static_assert(sizeof(Body) <= 4096, "kernel arguments beyond this need newer drivers");
  static_cast<void>(&kListed<Body>);
  check_launch(start_kernel(stream, name, grid, body, footprints), name);
}

template <class Body>
void launch(cudaStream_t stream, const char* name, Grid grid, const Body& body,
            std::initializer_list<Footprint> footprints) {
  launch(stream, name, grid, body, Footprints(footprints.begin(), footprints.size()));
}

}  // namespace meshard::kernels::cuda
