#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "meshard/view.hpp"

namespace meshard::detail {

/// The live host buffers of a context's groups, by address. Any thread may use it.
class LibraryBuffers {
 public:
  void add(ConstView buffer, const std::shared_ptr<void>& memory) {
    const std::lock_guard lock(mutex_);
    buffers_[address_of(buffer)] = {buffer.bytes(), memory};
  }

  void remove(ConstView buffer) {
    const std::lock_guard lock(mutex_);
    buffers_.erase(address_of(buffer));
  }

  /// What keeps the view's memory from being freed. Null if it lies in no such buffer.
  [[nodiscard]] std::shared_ptr<void> owner_of(ConstView view) const {
    const std::lock_guard lock(mutex_);
    auto found = buffers_.upper_bound(address_of(view));
    if (found == buffers_.begin()) return nullptr;
    --found;
    const bool is_inside = address_of(view) + view.bytes() <= found->first + found->second.bytes;
    return is_inside ? found->second.memory.lock() : nullptr;
  }

 private:
  struct Entry {
    std::size_t bytes;
    std::weak_ptr<void> memory;
  };

  static std::uintptr_t address_of(ConstView view) {
    return reinterpret_cast<std::uintptr_t>(view.data());
  }

  mutable std::mutex mutex_;
  std::map<std::uintptr_t, Entry> buffers_;
};

}  // namespace meshard::detail
