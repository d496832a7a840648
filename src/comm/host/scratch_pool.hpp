#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <memory>

namespace meshard::detail {

/// Memory that a context's groups borrow for the length of a call, so that there is as much of it
/// as calls have run at once, however many groups there are. Its pages are touched at first use.
/// Guarded by the engine's lock.
class ScratchPool {
 public:
  struct Block {
    std::unique_ptr<std::byte[]> memory;  // NOLINT(*-c-arrays): a vector would touch it.
    std::size_t bytes = 0;
    bool in_use = false;  ///< It stays so if the call is given up, since MPI may still write to it.
  };

  /// An idle block, which it makes or enlarges if there is none that is large enough.
  Block& find(std::size_t bytes) {
    auto block = std::ranges::find_if(
        blocks_, [&](const Block& each) { return !each.in_use && each.bytes >= bytes; });
    if (block != blocks_.end()) return *block;
    block = std::ranges::find(blocks_, false, &Block::in_use);
    return enlarge(block != blocks_.end() ? *block : blocks_.emplace_back(), bytes);
  }

  /// So that this many calls can run at once without allocating.
  void reserve(std::size_t calls, std::size_t bytes) {
    if (blocks_.size() < calls) blocks_.resize(calls);
    for (Block& block : blocks_) {
      if (!block.in_use && block.bytes < bytes) enlarge(block, bytes);
    }
  }

  [[nodiscard]] std::size_t bytes() const {
    std::size_t all = 0;
    for (const Block& block : blocks_) all += block.bytes;
    return all;
  }

 private:
  static Block& enlarge(Block& block, std::size_t bytes) {
    block = {std::make_unique_for_overwrite<std::byte[]>(bytes), bytes};  // NOLINT(*-c-arrays)
    return block;
  }

  std::deque<Block> blocks_;
};

}  // namespace meshard::detail
