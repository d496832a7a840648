#pragma once

#include "comm/algorithms/intra_node/rounds.hpp"

namespace meshard::detail {

/// Adds up the inputs of a node's members in the window, without staging them. The first member
/// writes a piece of its input there, the second adds its own to that piece, and so on, while the
/// first goes on to the next piece. So each input is read once, by its owner, the order of the sum
/// is the members' order, and a member waits on one flag. tests/models/chain.pml checks the
/// protocol.
///
/// Using it needs the HostBackend's lock.
class Chain final : public WaitCondition {
 public:
  Chain(Rounds& rounds, const Members& members, std::size_t chunk_bytes)
      : rounds_(rounds), members_(members), chunk_bytes_(chunk_bytes) {}

  /// The elements of a piece, if so many sums are made before the next round. The last member
  /// starts one piece late for each member before it, so pieces are short unless there are many.
  [[nodiscard]] std::size_t piece_for(std::size_t sums, DType input, DType wide) const;

  /// All members make the same calls, with the same `sums` in the window. The sums are complete
  /// once all have posted the next round.
  Coroutine add(ConstView input, View sums, Op op, std::size_t piece);

  bool is_met() override;
  void sleep() override { rounds_.channel().sleep_until_progress(rounds_.self() - 1, added_ + 1); }
  std::vector<int> missing_ranks() override;

 private:
  Rounds& rounds_;
  const Members& members_;
  std::size_t chunk_bytes_;
  /// The pieces of all calls so far: that this member has added, and that the member before is
  /// known to have added.
  std::uint64_t added_ = 0;
  std::uint64_t ready_ = 0;
};

}  // namespace meshard::detail
