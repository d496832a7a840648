#include "simulator/kernel.hpp"

#include <array>
#include <atomic>
#include <cstring>
#include <optional>

#include "simulator/graphs.hpp"
#include "simulator/memory.hpp"
#include "simulator/peer_memory.hpp"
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
  const Launch* waiting = nullptr;       ///< The kernel, if it is one that waits.
  std::shared_ptr<SharedMemory> polled;  ///< Where it has read flags.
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
        body({(std::size_t{block} * kBlockThreads) + thread, threads, block, row, grid.rows});
      }
      require(std::exchange(running.block_arrivals, 0) % kBlockThreads == 0,
              "only some threads of {} came to its block's sum", running.name);
    }
  }
}

/// The launch's status, unless it is to be enqueued.
std::optional<cudaError_t> refusal_of(cudaStream_t stream, const char* name, bool loaded) {
  if (const int status = injected("cudaLaunchKernel")) return static_cast<cudaError_t>(status);
  if (state().dropped_kernels && state().dropped_kernels(name)) return cudaSuccess;
  if (!loaded) refuse_beside_nccl(fmt::format("loading {} at its first launch", name));
  require(stream_of(stream).gpu == current_gpu(), "{} was launched with another GPU current", name);
  ++state().counts.kernels;
  return std::nullopt;
}

std::atomic_ref<std::uint64_t> flag_at(const std::uint64_t* flag) {
  const Region* region = region_of(flag);
  const bool is_valid = require(region != nullptr && region->gpu != kNoAccess,
                                "{} used a flag that is freed, or not mapped", running.name);
  return std::atomic_ref(
      *reinterpret_cast<std::uint64_t*>(is_valid ? bytes_at(flag) : running.nowhere.data()));
}

std::shared_ptr<SharedMemory> shared_memory_at(const void* address) {
  const Region* region = region_of(address);
  return region != nullptr ? region->shared : nullptr;
}

}  // namespace

cudaError_t start_kernel(cudaStream_t stream, const char* name, bool loaded, Grid grid,
                         const std::vector<Footprint>& declared,
                         const std::function<void(Thread)>& body) {
  const Locked locked;
  if (grid.blocks == 0 || grid.rows == 0 || grid.blocks > 65535)
    return cudaErrorInvalidConfiguration;
  if (const std::optional status = refusal_of(stream, name, loaded)) return *status;
  submit(stream_of(stream), [=](Stream& target) {
    enqueue(target, name, declared, [=, computes = state().machine.computes] {
      if (!computes) return true;
      running.name = name;
      running.footprints = unrolled(declared);
      running.bytes.clear();
      for (const Footprint& run : running.footprints) running.bytes.push_back(bytes_at(run.begin));
      run_grid(grid, body);
      return true;
    });
  });
  return cudaSuccess;
}

cudaError_t start_waiting_kernel(cudaStream_t stream, const char* name, bool loaded,
                                 const std::function<std::function<bool()>()>& start) {
  const Locked locked;
  if (const std::optional status = refusal_of(stream, name, loaded)) return *status;
  submit(stream_of(stream), [=](Stream& target) {
    const WorkPtr work = enqueue(target, name, {}, [] { return true; });
    work->run = [=, kernel = work.get(), is_over = std::function<bool()>()]() mutable {
      running.name = name;
      running.waiting = kernel;
      if (!is_over) is_over = start();
      const bool has_finished = is_over();
      const std::shared_ptr polled = std::exchange(running.polled, nullptr);
      if (has_finished && polled) polled->acquire(*kernel);
      return has_finished;
    };
    // Nothing tells this process that a peer waits for the kernel, so it runs as soon as it can.
    work->awaited = work->needs_peers = [] { return true; };
    work->polls = true;
    poke();
  });
  return cudaSuccess;
}

std::uint64_t load_flag(const std::uint64_t* flag) {
  if (auto memory = shared_memory_at(flag)) running.polled = std::move(memory);
  return flag_at(flag).load();
}

void store_flag(std::uint64_t* flag, std::uint64_t value) {
  if (const auto memory = shared_memory_at(flag)) {
    if (value == 0) SharedMemory::stop_checking();
    memory->release(*running.waiting);
  }
  flag_at(flag).store(value);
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
