#pragma once

#include <cuda_runtime.h>

#include <cstring>

#include "simulator/kernel.hpp"
#include "simulator/state.hpp"

// The CPU twin of kernels/cuda/primitives.cuh, found before it on the include path.

namespace meshard::kernels::cuda {

/// Few, so that small inputs go round the grid-stride loops.
inline constexpr unsigned kMostBlocks = 3;

template <class T>
T load(const T* place) {
  T value;
  std::memcpy(&value, sim::reach(place, sizeof(T), alignof(T), /*writes=*/false), sizeof(T));
  return value;
}

template <class T>
void store(T* place, T value) {
  std::memcpy(sim::reach(place, sizeof(T), alignof(T), /*writes=*/true), &value, sizeof(T));
}

inline void raise_to(std::int32_t* place, std::int32_t value) {
  if (load(place) < value) store(place, value);
}

template <class Measure>
void store_block_result(double* place, double value) {
  sim::add_to_block_result(place, value, Measure::combine);
}

template <class Body>
inline bool is_loaded = false;

template <class Body>
cudaError_t load_kernel() {
  const sim::Locked locked;
  is_loaded<Body> = true;
  return static_cast<cudaError_t>(sim::injected("cudaFuncGetAttributes"));
}

template <class Body>
cudaError_t start_kernel(cudaStream_t stream, const char* name, Grid grid, Body body,
                         Footprints footprints) {
  const sim::Inside inside;
  return sim::start_kernel(stream, name, is_loaded<Body>, grid,
                           {footprints.begin(), footprints.end()}, body);
}

}  // namespace meshard::kernels::cuda
