#include "comm/algorithms/intra_node/chain.hpp"

#include "kernels/host/kernels.hpp"

namespace meshard::detail {

std::size_t Chain::piece_for(std::size_t sums, DType input, DType wide) const {
  constexpr std::size_t kPiecesForAMember = 8;
  const std::size_t least = elements_in(NodeLayout::least_piece_bytes(chunk_bytes_), input);
  // Ranks that share cores cannot all work at once, and each piece may wake the next rank.
  if (rounds_.channel().shares_cores()) return std::max(least, round_up(sums / 4, least));
  return std::clamp(round_down(sums / kPiecesForAMember / rounds_.size(), least), least,
                    std::max(least, elements_in(chunk_bytes_, wide)));
}

Coroutine Chain::add(ConstView input, View sums, Op op, std::size_t piece) {
  const bool is_first = rounds_.self() == 0;
  for (std::size_t done = 0; done < input.count(); done += piece) {
    if (done > 0) co_await kPause;
    if (!is_first) co_await Awaiter(*this);
    const std::array term = {clamp(input, done, piece).data()};
    kernels::host::reduce({.inputs = term,
                           .input_dtype = input.dtype(),
                           .output = clamp(sums, done, piece),
                           .accumulate = !is_first,
                           .op = op});
    rounds_.channel().set_progress(++added_);
  }
}

bool Chain::is_met() {
  const int before = rounds_.self() - 1;
  for (int spins = rounds_.spins(); ready_ == added_ && spins >= 0; --spins)
    ready_ = rounds_.channel().progress_of(before);
  if (ready_ == added_) rounds_.channel().check_peer(before);
  return ready_ > added_;
}

// The member before may itself be waiting, so this names the first that has not added the piece.
std::vector<int> Chain::missing_ranks() {
  int first = 0;
  while (first + 1 < rounds_.self() && rounds_.channel().progress_of(first) > added_) ++first;
  return {members_.rank_of_local(first)};
}

}  // namespace meshard::detail
