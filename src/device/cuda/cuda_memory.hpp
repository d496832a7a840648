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

  /// Keeps an object whose destructor needs an idle GPU. It is marked when the result is dropped.
  std::shared_ptr<void> keep_until_idle(std::shared_ptr<void> object);

  /// Frees what has been marked.
  void free_unused();

  [[nodiscard]] bool holds(const void* address) const;
  /// Null unless one that has not been dropped holds the address.
  [[nodiscard]] std::shared_ptr<Allocation> allocation_at(const void* address) const;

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

  struct Kept {
    std::shared_ptr<void> object;
    std::weak_ptr<void> user;
  };

  [[nodiscard]] const Entry* entry_at(const void* address) const;

  std::list<Entry> entries_;
  std::list<Kept> kept_;
};

}  // namespace meshard::detail
