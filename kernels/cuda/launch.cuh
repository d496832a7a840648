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

/// The same for rows of `count` elements. The grid has at most `most` blocks in all, so it may
/// have fewer rows.
inline Grid grid_for_rows(std::size_t rows, std::size_t count, std::size_t width,
                          unsigned most = kMostBlocks) {
  const auto grid_rows = static_cast<unsigned>(std::min<std::size_t>(rows, most));
  return {grid_for(count, width, most / grid_rows).blocks, grid_rows};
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

/// Launches one thread that waits for other GPUs. It calls `body.begin()`, and then
/// `body.is_over(state)` with the result until that says so.
template <class Body>
void launch_waiting(cudaStream_t stream, const char* name, const Body& body) {
  static_cast<void>(&kListed<Waiting<Body>>);
  check_launch(start_waiting_kernel(stream, name, Waiting<Body>{body}), name);
}

template <class Body>
void launch(cudaStream_t stream, const char* name, Grid grid, const Body& body,
            std::initializer_list<Footprint> footprints) {
  launch(stream, name, grid, body, Footprints(footprints.begin(), footprints.size()));
}

}  // namespace meshard::kernels::cuda
