#pragma once

#include <cstddef>
#include <map>
#include <memory>

#include "kernels/cuda/grid.hpp"
#include "simulator/state.hpp"

// GPU memory has addresses that the host cannot touch. Its bytes lie elsewhere.

namespace meshard::sim {

/// NaN in every float dtype.
inline constexpr std::byte kPoison{0xFF};

enum class Kind { gpu, nccl, pinned, peer };

/// As the GPU of a peer's memory, until cuMemSetAccess.
inline constexpr int kNoAccess = -1;

class SharedMemory;

struct Region {
  std::byte* address = nullptr;
  std::size_t size = 0;
  Kind kind = Kind::gpu;
  int gpu = 0;
  std::vector<std::byte> bytes{};
  std::shared_ptr<SharedMemory> shared{};  ///< It has the bytes once they have been exported.
  int registrations = 0;

  struct Access {
    Launch by;
    std::size_t begin;
    std::size_t end;
    bool writes;
  };
  std::vector<Access> accesses{};
};

/// By address.
std::map<const std::byte*, Region>& regions();

/// The driver maps memory in multiples of this.
std::size_t whole_granules(std::size_t bytes);

/// No address is given twice, so a use after free is found.
std::byte* take_addresses(std::size_t bytes);

/// Poisoned. Null if the machine has not that much.
void* allocate(std::size_t bytes, Kind kind);
void release(void* address, Kind kind);

/// Null for pageable host memory.
Region* region_of(const void* address);

/// Where the bytes at an address of any kind are.
std::byte* bytes_at(const void* address);

/// Whether this is pinned memory on which no work is pending.
bool is_pinned_and_idle(const void* address, std::size_t bytes);

/// The runs of bytes, one by one.
std::vector<kernels::cuda::Footprint> unrolled(
    const std::vector<kernels::cuda::Footprint>& footprints);

/// Checks work that is being enqueued against the bounds, and against all work before it.
void note_access(const Launch& work, const kernels::cuda::Footprint& footprint);

}  // namespace meshard::sim
