#include "simulator/kernel.hpp"

#include <array>
#include <cstring>

#include "simulator/memory.hpp"
#include "simulator/streams.hpp"

namespace meshard::sim {
namespace {

using kernels::cuda::Grid;
using kernels::cuda::kBlockThreads;
using kernels::cuda::kWarpThreads;
using kernels::cuda::Thread;

struct RunningKernel {
  const char* name = "";
  std::vector<Footprint> footprints;
  std::vector<std::byte*> bytes;  ///< By footprint.
  std::array<double, kBlockThreads> block_values{};
  unsigned block_arrivals = 0;
  /// Takes the accesses that were reported.
  alignas(32) std::array<std::byte, 32> nowhere{};
};

RunningKernel running;

void run_grid(Grid grid, const std::function<void(Thread)>& body) {
  const std::size_t threads = std::size_t{grid.blocks} * kBlockThreads;
  for (unsigned row = 0; row < grid.rows; ++row) {
    // Backwards, since no kernel may count on the order of blocks.
    for (unsigned block = grid.blocks; block-- > 0;) {
      for (std::size_t thread = 0; thread < kBlockThreads; ++thread) {
        body({(std::size_t{block} * kBlockThreads) + thread, threads, block, row});
      }
      require(std::exchange(running.block_arrivals, 0) % kBlockThreads == 0,
              "only some threads of {} came to its block's sum", running.name);
    }
  }
}

}  // namespace

cudaError_t start_kernel(cudaStream_t stream, const char* name, bool loaded, Grid grid,
                         const std::vector<Footprint>& declared,
                         const std::function<void(Thread)>& body) {
  const Locked locked;
  if (const int status = injected("cudaLaunchKernel")) return static_cast<cudaError_t>(status);
  if (grid.blocks == 0 || grid.rows == 0 || grid.rows > 65535) return cudaErrorInvalidConfiguration;
  if (!loaded) refuse_beside_nccl(fmt::format("loading {} at its first launch", name));
  require(stream_of(stream).gpu == current_gpu(), "{} was launched with another GPU current", name);
  ++state().counts.kernels;
  enqueue(stream_of(stream), name, declared, [=] {
    running.name = name;
    running.footprints = declared;
    running.bytes.clear();
    for (const Footprint& footprint : declared) running.bytes.push_back(bytes_at(footprint.begin));
    run_grid(grid, body);
    return true;
  });
  return cudaSuccess;
}

void* reach(const void* address, std::size_t bytes, std::size_t alignment, bool writes) {
  const auto place = reinterpret_cast<std::uintptr_t>(address);
  if (place % alignment != 0) {
    report(fmt::format("{} made a misaligned access of {} bytes", running.name, bytes));
    return running.nowhere.data();
  }
  for (std::size_t index = 0; index < running.footprints.size(); ++index) {
    const Footprint& footprint = running.footprints[index];
    const auto begin = reinterpret_cast<std::uintptr_t>(footprint.begin);
    if (place >= begin && place + bytes <= begin + footprint.bytes &&
        (footprint.writes || !writes)) {
      return running.bytes[index] + (place - begin);
    }
  }
  report(fmt::format("{} {} outside its footprints", running.name, writes ? "wrote" : "read"));
  return running.nowhere.data();
}

void add_to_block_result(double* place, double value, double (*combine)(double, double)) {
  auto& values = running.block_values;
  values[running.block_arrivals++ % kBlockThreads] = value;
  if (running.block_arrivals != kBlockThreads) return;
  double sum = 0;
  for (unsigned warp = 0; warp < kBlockThreads; warp += kWarpThreads) {
    for (unsigned distance = kWarpThreads / 2; distance > 0; distance /= 2) {
      for (unsigned lane = warp; lane < warp + distance; ++lane) {
        values[lane] = combine(values[lane], values[lane + distance]);
      }
    }
    sum = combine(sum, values[warp]);
  }
  std::memcpy(reach(place, sizeof(sum), alignof(double), /*writes=*/true), &sum, sizeof(sum));
}

}  // namespace meshard::sim
