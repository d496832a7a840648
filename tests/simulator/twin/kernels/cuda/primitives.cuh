#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <chrono>
#include <cstring>

#include "simulator/kernel.hpp"
#include "simulator/state.hpp"

// The CPU twin of kernels/cuda/primitives.cuh, found before it on the include path.

#define MESHARD_UNROLL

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

inline std::uint64_t multiply_high(std::uint64_t left, std::uint64_t right) {
  __extension__ using Wide = unsigned __int128;
  return static_cast<std::uint64_t>((Wide{left} * right) >> 64);
}

using sim::load_flag;
using sim::store_flag;

/// The simulator's flags are sequentially consistent.
inline void fence() {}

inline std::uint64_t nanoseconds_now() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

template <class T>
void raise_to(T* place, std::type_identity_t<T> value) {
  if (load(place) < value) store(place, value);
}

inline void add_to(std::int64_t* place, std::int64_t value) { store(place, load(place) + value); }

/// Threads run one after the other here, so each does the work of its whole team.
template <class ValueOf>
std::int32_t largest_in_team(unsigned size, const ValueOf& value_of) {
  std::int32_t value = value_of(0);
  for (unsigned lane = 1; lane < size; ++lane) value = std::max(value, value_of(lane));
  return value;
}

template <class Measure>
void store_block_result(double* place, double value) {
  sim::add_to_block_result(place, value, Measure::combine);
}

template <class Body>
struct Waiting {
  Body body;
};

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

template <class Body>
cudaError_t start_waiting_kernel(cudaStream_t stream, const char* name, Waiting<Body> waiting) {
  const sim::Inside inside;
  return sim::start_waiting_kernel(stream, name, is_loaded<Waiting<Body>>, [body = waiting.body] {
    return [body, state = body.begin()]() mutable {
      // Other work gets its turn after a few polls.
      for (int poll = 0; poll < 16; ++poll) {
        if (body.is_over(state)) return true;
      }
      return false;
    };
  });
}

}  // namespace meshard::kernels::cuda
