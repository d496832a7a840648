#pragma once

#include <cstddef>
#include <vector>

#include "comm/transports/descriptor_passing.hpp"

// CUDA's memory handles. Unlike NCCL's device API, they also reach a process on the same GPU.
// The GPU must be current, and a call that fails throws.

namespace meshard::detail {

struct ExportedMemory {
  FileDescriptor descriptor;
  std::size_t bytes = 0;  ///< Of the whole allocation, which CUDA has rounded up.
};

/// `start` is that of an allocation from ncclMemAlloc.
ExportedMemory export_memory(void* start);

/// GPU addresses for other processes' allocations of one size, which lie side by side. A mapping
/// keeps its memory alive, even if the owner dies. The GPU must be idle when this is destroyed.
class AddressRange {
 public:
  AddressRange(std::size_t places, std::size_t bytes_each);
  AddressRange(const AddressRange&) = delete;
  AddressRange& operator=(const AddressRange&) = delete;
  ~AddressRange();

  void map(std::size_t place, const FileDescriptor& exported, int gpu);

  [[nodiscard]] std::byte* start() const { return start_; }
  [[nodiscard]] std::size_t pitch() const { return pitch_; }

 private:
  std::size_t pitch_;
  std::vector<bool> is_mapped_;
  std::byte* start_ = nullptr;
};

}  // namespace meshard::detail
