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
    Block& spare = block != blocks_.end() ? *block : blocks_.emplace_back();
    spare = {std::make_unique_for_overwrite<std::byte[]>(bytes), bytes};  // NOLINT(*-c-arrays)
    return spare;
  }

  [[nodiscard]] std::size_t bytes() const {
    std::size_t all = 0;
    for (const Block& block : blocks_) all += block.bytes;
    return all;
  }

 private:
  std::deque<Block> blocks_;
};

}  // namespace meshard::detail
