#pragma once

#include <array>
#include <span>

#include "comm/descriptors/call.hpp"

namespace meshard::test {

using detail::Collective;

inline constexpr std::array kEvenCollectives = {Collective::all_reduce, Collective::reduce_scatter,
                                                Collective::reduce,     Collective::all_gather,
                                                Collective::gather,     Collective::broadcast,
                                                Collective::scatter,    Collective::all_to_all};

/// A rank's call, in which a slice has `count` elements. It uses the start of each
/// buffer.
inline detail::Call call_on(Collective collective, int rank, int size, std::size_t count,
                            std::span<const int> input, std::span<int> output, int root = 0) {
  using enum Collective;
  const bool is_gathered =
      collective == all_gather || collective == gather || collective == all_to_all;
  const bool from_root = collective == broadcast || collective == scatter;
  const bool to_root = collective == reduce || collective == gather;
  return {.collective = collective,
          .input = input.first(
              from_root && rank != root ? 0 : count * (scatters(collective) ? size : 1)),
          .output = output.first(to_root && rank != root ? 0 : count * (is_gathered ? size : 1)),
          .root = from_root || to_root ? root : kNobody};
}

}  // namespace meshard::test
