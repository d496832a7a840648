#pragma once

#include <list>
#include <memory>

#include "device/device.hpp"

namespace meshard::detail {

/// Where a kind of CUDA memory comes from. `take` returns null if there is not enough.
struct MemorySource {
  void* (*take)(std::size_t bytes);
  void (*give_back)(void* memory);
  Device place;
};

extern const MemorySource kGpuMemory;
extern const MemorySource kPinnedMemory;

/// All CUDA memory of a context. Freeing synchronises the GPU, which can deadlock beside a
/// collective, so a destructor only marks its allocation, and the owner frees it later.
/// Allocating and closing need the GPU current and idle, and one thread at a time.
class CudaMemory {
 public:
  /// Frees the marked allocations, then makes and zeroes a new one.
  std::shared_ptr<Allocation> allocate(const MemorySource& source, std::size_t count, DType dtype);

  [[nodiscard]] bool holds(const void* address) const;

  /// Ends all allocations. Without `free` their memory stays, for a GPU that never became idle.
  void close(bool free) noexcept;

 private:
  class Lease;

  struct Entry {
    void* data;
    std::size_t bytes;
    const MemorySource* source;
    std::weak_ptr<Lease> lease;
  };

  std::list<Entry> entries_;
};

}  // namespace meshard::detail
