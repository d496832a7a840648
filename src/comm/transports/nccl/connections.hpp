#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace meshard::detail {

/// What NCCL has connected on a communicator. NCCL connects at first use, and waits for the peers
/// meanwhile. Each method notes a use, and returns whether it may be such a first one.
class Connections {
 public:
  explicit Connections(int ranks) : peers_(2 * static_cast<std::size_t>(ranks)) {
    collectives_.reserve(kMostCollectives);
  }

  /// NCCL chooses an algorithm, and with it the peers, from a call's kind, count, dtype and op,
  /// and from which of its buffers are registered. `call` is a hash of those.
  bool note_collective(std::uint64_t call) {
    if (std::ranges::binary_search(collectives_, call)) return false;
    if (collectives_.size() == kMostCollectives) collectives_.clear();
    collectives_.insert(std::ranges::lower_bound(collectives_, call), call);
    return true;
  }

  bool note_transfer(int peer, bool sends) {
    const std::size_t index = (2 * static_cast<std::size_t>(peer)) + (sends ? 1 : 0);
    const bool is_new = !peers_[index];
    peers_[index] = true;
    return is_new;
  }

 private:
  static constexpr std::size_t kMostCollectives = 4096;

  std::vector<std::uint64_t> collectives_;  ///< Sorted.
  std::vector<bool> peers_;
};

}  // namespace meshard::detail
