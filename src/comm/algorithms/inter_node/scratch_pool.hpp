#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "core/shared_bytes.hpp"

namespace meshard::detail {

/// Staging memory that a context's groups take for the length of one call across nodes. The pool
/// grows with the number of calls that run at once, and not with the number of groups. Any thread
/// may use it, without a lock.
class ScratchPool {
 public:
  class Area {
   public:
    [[nodiscard]] std::byte* memory() const { return memory_.get(); }
    /// Release pairs with the acquire in ScratchPool::take.
    void give_back() { is_taken_.store(false, std::memory_order_release); }

   private:
    friend class ScratchPool;

    SharedBytes memory_;
    std::atomic<std::size_t> bytes_ = 0;
    std::atomic<bool> is_taken_ = true;
    Area* next_ = nullptr;
  };

  ScratchPool() = default;
  ScratchPool(const ScratchPool&) = delete;
  ScratchPool& operator=(const ScratchPool&) = delete;
  ~ScratchPool() {
    for (Area* area = first_; area != nullptr;) delete std::exchange(area, area->next_);
  }

  /// Takes an idle area. If none is large enough, one is enlarged or made.
  Area& take(std::size_t bytes) {
    Area* area = take_idle(bytes);
    if (area != nullptr) return *area;
    area = take_idle(0);
    if (area == nullptr) {
      area = new Area();
      area->next_ = first_;
      while (!first_.compare_exchange_weak(area->next_, area)) {
      }
    }
    if (area->bytes_ < bytes) {
      try {
        area->memory_ = make_shared_bytes(bytes);
      } catch (...) {
        area->give_back();
        throw;
      }
      area->bytes_ = bytes;
    }
    return *area;
  }

  /// Makes sure that this many calls can run at once without allocating. Areas that are in use
  /// count towards that number.
  void reserve(std::size_t calls, std::size_t bytes) {
    for (const Area* area = first_; area != nullptr && calls > 0; area = area->next_)
      calls -= area->is_taken_ ? 1 : 0;
    std::vector<Area*> taken;
    while (taken.size() < calls) taken.push_back(&take(bytes));
    for (Area* area : taken) area->give_back();
  }

  [[nodiscard]] std::size_t bytes() const {
    std::size_t all = 0;
    for (const Area* area = first_; area != nullptr; area = area->next_) all += area->bytes_;
    return all;
  }

 private:
  Area* take_idle(std::size_t least_bytes) {
    for (Area* area = first_; area != nullptr; area = area->next_) {
      if (area->bytes_ >= least_bytes && !area->is_taken_.exchange(true, std::memory_order_acquire))
        return area;
    }
    return nullptr;
  }

  std::atomic<Area*> first_ = nullptr;  ///< A list that only grows.
};

}  // namespace meshard::detail
