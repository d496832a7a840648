#pragma once

#include "comm/algorithms/coroutine.hpp"
#include "comm/algorithms/epilogue.hpp"

// Work that needs no peer. It pauses now and then, so that other streams can advance.

namespace meshard::detail {

/// The elements between two pauses.
inline constexpr std::size_t kLocalPiece = std::size_t{128} * 1024;

inline Coroutine cast_in_pieces(ConstView input, View output, kernels::host::Stores stores) {
  if (input.data() == output.data()) co_return;
  for (std::size_t done = 0; done < input.count(); done += kLocalPiece) {
    if (done > 0) co_await kPause;
    kernels::host::cast(clamp(input, done, kLocalPiece), clamp(output, done, kLocalPiece), stores);
  }
}

/// Turns finished sums into a call's output: divides an average, accumulates, and rounds.
inline Coroutine finish_in_pieces(const Call& call, const Members& members, ConstView sums,
                                  View output, kernels::host::Stores stores) {
  if (!call.accumulate && call.divisor_on(members.size()) == 1 && !call.has_factor &&
      !is_logical(call.op)) {
    co_await cast_in_pieces(sums, output, stores);
    co_return;
  }
  for (std::size_t done = 0; done < sums.count(); done += kLocalPiece) {
    if (done > 0) co_await kPause;
    const std::array term = {clamp(sums, done, kLocalPiece).data()};
    kernels::host::reduce(
        epilogue_of(call, members, term, sums.dtype(), clamp(output, done, kLocalPiece), stores));
  }
}

/// A whole call of a group of one rank.
inline Coroutine run_alone(const Call& call, const Members& members, kernels::host::Stores stores) {
  if (call.collective != Collective::exclusive_scan) {
    co_await finish_in_pieces(call, members, call.own_input(), call.own_output(), stores);
  } else if (call.custom == nullptr) {
    start_scan(call, members, call.input, call.output);
  }
}

}  // namespace meshard::detail
