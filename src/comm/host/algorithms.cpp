#include "comm/host/algorithms.hpp"

#include "core/arithmetic.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::detail {
namespace {

using kernels::host::cast;
constexpr Wire::Pattern kBroadcast = Wire::Pattern::broadcast;
constexpr Wire::Pattern kScatter = Wire::Pattern::scatter;

// Elements between two pauses, in work that needs no round. Pauses let other streams advance.
constexpr std::size_t kPiece = std::size_t{64} * 1024;

// Up to this many bytes from all members together, a second round costs more than it saves.
constexpr std::size_t kSmallAllReduce = std::size_t{16} * 1024;

/// Copies or casts `data` into a message, and returns that.
View stage(ConstView data, std::byte* message, DType dtype) {
  const View staged(message, data.count(), dtype);
  cast(data, staged);
  return staged;
}

}  // namespace

Algorithms::Algorithms(Rounds& rounds, const Members& members, const Windows& windows)
    : rounds_(rounds),
      wire_(rounds.wire()),
      members_(members),
      windows_(windows),
      summation_(members),
      sources_(members.size()) {}

Routine Algorithms::run(const Call& call) {
  rounds_.begin(call);
  if (members_.size() == 1) {
    co_await run_alone(call);
  } else if (call.collective == Collective::all_gather) {
    co_await gather_slices(call.input, {call.input.count()}, call.output, false);
  } else if (call.collective == Collective::reduce_scatter) {
    co_await reduce_slices(call, call.input, {call.output.count()}, call.output);
  } else if (call.collective == Collective::shared_gather) {
    co_await shared_gather(call);
  } else if (is_small(call.input)) {
    co_await all_reduce_at_once(call);
  } else {
    co_await all_reduce_by_slices(call);
  }
  // A lender may touch its buffer again only when all have done reading it.
  if (rounds_.any_lent()) {
    rounds_.post_empty();
    co_await kPause;
    wire_.check_peers();
  }
}

Routine Algorithms::gather_slices(ConstView input, Slices slices, View output,
                                  bool into_node_copy) {
  // Data travels in the narrower dtype, so a narrowing cast is done once, by the sender.
  const bool widens = size_of(input.dtype()) < size_of(output.dtype());
  const DType staged_dtype = widens ? input.dtype() : output.dtype();
  const View own = slices.of(output, members_.self);

  Location lent = rounds_.offer(input);
  if (const Location own_place = rounds_.offer(own);
      own_place && (!lent || input.dtype() != staged_dtype)) {
    co_await cast_in_pieces(input, own);
    input = own;
    lent = own_place;
  }

  const std::size_t chunk = wire_.capacity(kBroadcast) / size_of(staged_dtype);
  bool needs_rounds = true;
  // Even a count of zero has its round, in which the members compare their calls.
  for (std::size_t done = 0; done == 0 || done < slices.length; done += chunk) {
    ConstView mine = clamp(input, done, chunk);
    if (lent) {
      if (needs_rounds) rounds_.post(kBroadcast, 0, lent, input.dtype());
    } else {
      mine = stage(mine, wire_.outbox(kBroadcast, 0), staged_dtype);
      rounds_.post(kBroadcast, mine.bytes(), {}, staged_dtype);
    }
    // Done while the peers are on their way.
    if (input.data() != own.data()) cast(mine, clamp(own, done, chunk));
    co_await kPause;
    needs_rounds = !rounds_.all_lent();
    collect(slices, output, done, chunk, into_node_copy);
  }
}

void Algorithms::collect(Slices slices, View output, std::size_t offset, std::size_t count,
                         bool into_node_copy) const {
  const int size = members_.size();
  const auto sharers = static_cast<int>(members_.neighbours().size());
  // Each member starts at another peer, so that they do not all read the same memory at once.
  for (int distance = 1; distance < size; ++distance) {
    const int peer = (members_.self + distance) % size;
    if (into_node_copy && (members_.node_of[peer] == members_.node_of[members_.self] ||
                           peer % sharers != members_.neighbour_index)) {
      continue;
    }
    const View target = slices.of(output, peer, offset, count);
    const DType dtype = wire_.note_from(peer).dtype;
    const std::byte* lent = rounds_.lent_by(peer);
    const std::byte* source =
        lent != nullptr ? lent + (offset * size_of(dtype)) : wire_.inbox(kBroadcast, peer);
    cast(ConstView(source, target.count(), dtype), target);
  }
}

Routine Algorithms::reduce_slices(const Call& call, ConstView input, Slices slices, View output) {
  const Location lent = rounds_.offer(input);
  std::size_t chunk = wire_.capacity(kScatter) / size_of(input.dtype());
  bool needs_rounds = true;
  for (std::size_t done = 0; done == 0 || done < slices.length; done += chunk) {
    if (needs_rounds) {
      for (int peer = 0; !lent && peer < members_.size(); ++peer) {
        if (peer == members_.self) continue;
        stage(slices.of(input, peer, done, chunk), wire_.outbox(kScatter, peer), input.dtype());
      }
      const std::size_t longest = lent ? 0 : slices.of(input, 0, done, chunk).bytes();
      rounds_.post(kScatter, longest, lent, input.dtype());
    }
    co_await kPause;
    // When all have lent, the rest needs no rounds, so no member waits for another's pace.
    needs_rounds = !rounds_.all_lent();
    if (!needs_rounds) chunk = kPiece;

    const ConstView mine = slices.of(input, members_.self, done, chunk);
    const std::ptrdiff_t offset =
        static_cast<const std::byte*>(mine.data()) - static_cast<const std::byte*>(input.data());
    for (int member = 0; member < members_.size(); ++member) {
      if (member == members_.self) {
        sources_[member] = mine.data();
      } else if (const std::byte* theirs = rounds_.lent_by(member)) {
        sources_[member] = theirs + offset;
      } else {
        sources_[member] = wire_.inbox(kScatter, member);
      }
    }
    add_sources(call, clamp(output, done, chunk));
  }
}

Routine Algorithms::all_reduce_at_once(const Call& call) {
  stage(call.input, wire_.outbox(kBroadcast, 0), call.input.dtype());
  rounds_.post(kBroadcast, call.input.bytes(), {}, call.input.dtype());
  co_await kPause;
  for (int member = 0; member < members_.size(); ++member) {
    sources_[member] =
        member == members_.self ? call.input.data() : wire_.inbox(kBroadcast, member);
  }
  add_sources(call, call.output);
}

// A block at a time, so that each slice is still in the cache when it is passed on.
Routine Algorithms::all_reduce_by_slices(const Call& call) {
  const std::size_t size = members_.size();
  const std::size_t element = size_of(call.input.dtype());
  const std::size_t block = wire_.capacity(kScatter) / element * size;
  for (std::size_t done = 0; done < call.input.count(); done += block) {
    const View output = clamp(call.output, done, block);
    const Slices slices{round_up(ceil_div(output.count(), size), kCacheLine / element)};
    const View own = slices.of(output, members_.self);
    co_await reduce_slices(call, clamp(call.input, done, block), slices, own);
    co_await gather_slices(own, slices, output, false);
  }
}

Routine Algorithms::shared_gather(const Call& call) {
  const bool one_copy = windows_.is_node_copy(call.output.data());
  const Slices slices{call.input.count()};
  // No one writes until all sharers have let go of the old contents.
  rounds_.post_empty();
  co_await kPause;
  if (one_copy && members_.nodes.size() == 1) {
    co_await cast_in_pieces(call.input, slices.of(call.output, members_.self));
  } else {
    co_await gather_slices(call.input, slices, call.output, one_copy);
  }
  // No one reads until all have written.
  rounds_.post_empty();
  co_await kPause;
}

Routine Algorithms::run_alone(const Call& call) {
  if (!call.accumulate) {
    co_await cast_in_pieces(call.input, call.output);
    co_return;
  }
  for (std::size_t done = 0; done < call.input.count(); done += kPiece) {
    sources_[0] = clamp(call.input, done, kPiece).data();
    add_sources(call, clamp(call.output, done, kPiece));
    co_await kPause;
  }
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): one of the routines above.
Routine Algorithms::cast_in_pieces(ConstView input, View output) {
  if (input.data() == output.data()) co_return;
  for (std::size_t done = 0; done < input.count(); done += kPiece) {
    if (done > 0) co_await kPause;
    cast(clamp(input, done, kPiece), clamp(output, done, kPiece));
  }
}

void Algorithms::add_sources(const Call& call, View output) {
  summation_.run({.inputs = sources_,
                  .input_dtype = call.input.dtype(),
                  .output = output,
                  .divisor = call.op == Op::avg ? members_.size() : 1.0,
                  .accumulate = call.accumulate});
}

bool Algorithms::is_small(ConstView input) const {
  return input.bytes() <= std::min(wire_.capacity(kBroadcast), kSmallAllReduce / members_.size());
}

}  // namespace meshard::detail
