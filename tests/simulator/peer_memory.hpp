#pragma once

#include <memory>

#include "simulator/streams.hpp"

// GPU memory that several processes have mapped, and the order among their accesses to it.
//
// Each access is logged in the memory itself when its work runs. A kernel that stores a peer's flag
// releases the accesses before it, and one that has waited on its own flags acquires what the peers
// have released. Two processes' accesses to the same bytes, one of them a write, need that order.

namespace meshard::sim {

class SharedMemory {
 public:
  /// Makes the file of an allocation that is exported.
  explicit SharedMemory(std::size_t bytes);
  /// Maps another process's.
  SharedMemory(int descriptor, std::size_t file_bytes);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] std::size_t size() const;
  [[nodiscard]] std::byte* data() const;

  void note_access(const Launch& work, std::size_t begin, std::size_t end, bool writes) const;

  /// `kernel` is about to store a flag in this memory.
  void release(const Launch& kernel) const;
  /// `kernel` has waited for flags in this memory.
  void acquire(const Launch& kernel) const;

  /// This process has given up a barrier, so its work and that of its peers is in no order.
  static void stop_checking();

 private:
  struct Header;

  int descriptor_;
  std::size_t file_bytes_;
  Header* header_;
};

}  // namespace meshard::sim
