#pragma once

#include <span>

#include "comm/algorithms/coroutine.hpp"
#include "comm/algorithms/epilogue.hpp"
#include "comm/transports/message_header.hpp"

namespace meshard::detail {

/// The data of a call that takes one step: each member writes one message, and reads the messages
/// of those that it needs. The message of a call that scatters has a piece for each peer, starting
/// with the next member's. It says nothing of how messages travel.
struct EagerCall {
  EagerCall(const Call& of_call, const Members& of_members)
      : call(of_call),
        members(of_members),
        self(members.self),
        size(members.size()),
        dtype(call.sent_dtype()),
        is_scattered(scatters(call.collective)),
        sends(call.input.count() > 0 && call.sink() != self &&
              (!scans(call.collective) || self + 1 < size)),
        reads(call.needs_peers(self)),
        pitch(is_scattered ? pitch_of(call.longest_piece(size) * size_of(dtype)) : 0),
        bytes(is_scattered ? pitch * (size - 1) : call.longest_piece(size) * size_of(dtype)) {}

  /// Returns how much of the message it has used.
  std::size_t write(std::byte* message) const {
    if (!is_scattered) return write_piece(call.input, message);
    const Slices slices = call.input_slices(size);
    std::size_t used = 0;
    for (int distance = 1; distance < size; ++distance) {
      const int peer = self + distance - (self + distance < size ? 0 : size);
      const std::size_t start = (distance - 1) * pitch;
      used = start + write_piece(slices.of(call.input, peer), message + start);
    }
    return used;
  }

  /// The part of the output that needs no message. Do this while the messages travel.
  void copy_own() const {
    if (scans(call.collective) && self == 0) start_scan(call, members, call.input, call.output);
    if (reduces(call.collective) || call.input.count() == 0 || call.output.count() == 0) return;
    kernels::host::cast(own_piece(), call.output_slices(size).of(call.output, self));
  }

  /// `message_of(peer)` gives a peer's message. `terms` has room for a pointer for each member.
  template <class MessageOf>
  void read(const MessageOf& message_of, std::span<const void*> terms) const {
    if (!reads || call.output.count() == 0) return;
    const auto piece_from = [&](int peer) {
      return message_of(peer) + ((self - peer - 1 + (peer < self ? 0 : size)) * pitch);
    };
    if (reduces(call.collective)) {
      for (int peer = 0; peer < size; ++peer)
        terms[peer] = peer == self ? own_piece().data() : piece_from(peer);
      if (scans(call.collective)) terms = terms.first(terms_of_scan(call, self));
      kernels::host::reduce(epilogue_of(call, members, terms, dtype, call.output));
    } else if (call.source() != kNobody) {
      kernels::host::cast({piece_from(call.root), call.output.count(), dtype}, call.output);
    } else {
      const Slices slices = call.output_slices(size);
      for (int peer = 0; peer < size; ++peer) {
        if (peer == self) continue;
        const View target = slices.of(call.output, peer);
        kernels::host::cast({piece_from(peer), target.count(), dtype}, target);
      }
    }
  }

  const Call& call;
  const Members& members;
  int self;
  int size;
  DType dtype;  ///< In the messages.
  bool is_scattered;
  bool sends;
  bool reads;
  std::size_t pitch;  ///< Between the pieces of a message; 0 if all peers read the same piece.
  std::size_t bytes;  ///< The room for a message, which is equal on all members.

 private:
  [[nodiscard]] ConstView own_piece() const {
    return is_scattered ? call.input_slices(size).of(call.input, self) : call.input;
  }

  std::size_t write_piece(ConstView piece, std::byte* place) const {
    kernels::host::cast(piece, {place, piece.count(), dtype});
    return piece.count() * size_of(dtype);
  }
};

/// Runs a call on a NodeEager or a PairExchange, which have the same four steps. A blocking call
/// usually takes those steps without a coroutine, and comes here only to wait for a late peer, with
/// `is_posted`.
template <class Step>
Coroutine run_eagerly(Step& step, const Call& call, const Members& members, bool is_posted) {
  const EagerCall eager(call, members);
  if (!is_posted) {
    co_await step.room();
    step.post(eager);
    eager.copy_own();
  }
  co_await step.arrival(eager);
  step.read(eager);
}

}  // namespace meshard::detail
