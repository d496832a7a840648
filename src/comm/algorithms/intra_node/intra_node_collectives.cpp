#include "comm/algorithms/intra_node/intra_node_collectives.hpp"

#include <algorithm>
#include <cstring>

namespace meshard::detail {

IntraNodeCollectives::IntraNodeCollectives(Rounds& rounds, const Members& members,
                                           const ZeroCopy& zero_copy)
    : rounds_(rounds),
      channel_(rounds.channel()),
      members_(members),
      zero_copy_(zero_copy),
      self_(rounds.self()),
      size_(rounds.size()),
      capacity_{channel_.capacity(Pattern::broadcast), channel_.capacity(Pattern::scatter)},
      may_zero_copy_(channel_.shares_memory()),
      peer_buffers_(size_),
      terms_(size_),
      sums_(may_zero_copy_ ? channel_.capacity(Pattern::broadcast) : 0) {}

Coroutine IntraNodeCollectives::run(const Call& call, Algorithm algorithm, bool into_node_copy) {
  if (algorithm == Algorithm::local_copy) return run_alone(call);
  rounds_.begin(call.signature, call.number);
  switch (algorithm) {
    case Algorithm::node_barrier: return barrier();
    case Algorithm::node_gather: return into_node_copy ? fill_node_copy(call) : gather(call);
    case Algorithm::node_scatter: return scatter(call);
    case Algorithm::node_reduce_scatter_gather: return reduce_scatter_and_gather(call);
    default: return reduce(call);
  }
}

Coroutine IntraNodeCollectives::barrier() {
  co_await rounds_.room();
  rounds_.post_nothing();
  co_await rounds_.all();
}

Coroutine IntraNodeCollectives::run_alone(const Call& call) {
  if (!call.accumulate && call.divisor_on(1) == 1) {
    co_await cast_in_pieces(call.input, call.output,
                            kernels::host::stores_for(call.bytes_written()));
    co_return;
  }
  for (std::size_t done = 0; done < call.input.count(); done += kPiece) {
    add_terms(call, Pattern::scatter, clamp(call.input, done, kPiece),
              clamp(call.output, done, kPiece), Stores::cached);
    co_await kPause;
  }
}

Coroutine IntraNodeCollectives::fill_node_copy(const Call& call) {
  // No rank writes until all ranks of the node have finished reading the old contents.
  co_await barrier();
  co_await cast_in_pieces(call.input, call.output_slices(size_).of(call.output, self_),
                          Stores::cached);
  // No rank reads until all have written.
  co_await barrier();
}

// A rank that has exposed its buffer must not return until all peers have finished reading it.
Coroutine IntraNodeCollectives::end_zero_copy(bool exposes_buffer) {
  drop_peer_buffers();
  co_await rounds_.room();
  rounds_.post_nothing();
  const Awaiter peers_are_done = exposes_buffer ? rounds_.all() : rounds_.sent();
  co_await peers_are_done;
}

Coroutine IntraNodeCollectives::cast_in_pieces(ConstView input, View output, Stores stores) {
  if (input.data() == output.data()) co_return;
  for (std::size_t done = 0; done < input.count(); done += kPiece) {
    if (done > 0) co_await kPause;
    kernels::host::cast(clamp(input, done, kPiece), clamp(output, done, kPiece), stores);
  }
}

void IntraNodeCollectives::post_location(Location location, DType dtype) {
  std::memcpy(channel_.outbox(Pattern::broadcast, 0, sizeof(location)), &location,
              sizeof(location));
  rounds_.post(Pattern::broadcast, MessageHeader::Form::zero_copy, sizeof(location), dtype);
}

IntraNodeCollectives::Protocols IntraNodeCollectives::read_protocols(MessageHeader::Form own,
                                                                     Pattern pattern) {
  Protocols protocols{.any_exposed = own == MessageHeader::Form::zero_copy,
                      .any_staged = own == MessageHeader::Form::staged};
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == self_) continue;
    const MessageHeader& header = rounds_.header_from(peer);
    protocols.any_staged = protocols.any_staged || header.form == MessageHeader::Form::staged ||
                           header.form == MessageHeader::Form::continued;
    if (header.form != MessageHeader::Form::zero_copy) continue;
    protocols.any_exposed = true;
    // A location is the last thing in its message.
    Location location;
    std::memcpy(&location, channel_.inbox(pattern, peer) + header.bytes - sizeof(location),
                sizeof(location));
    peer_buffers_[peer] = zero_copy_.follow(location, peer, header.dtype);
  }
  return protocols;
}

void IntraNodeCollectives::drop_peer_buffers() {
  for (int peer = 0; peer < size_; ++peer) {
    if (std::exchange(peer_buffers_[peer], {})) channel_.check_peer(peer);
  }
}

Awaiter IntraNodeCollectives::arrival(const RoundPlan& plan) {
  if (!plan.reads) return rounds_.sent();
  return plan.source != kNobody ? rounds_.from(plan.source) : rounds_.all();
}

bool IntraNodeCollectives::is_eager(Pattern pattern, std::size_t bytes) const {
  return bytes <= std::min(zero_copy_.longest_copy(), capacity_[static_cast<int>(pattern)]);
}

std::size_t IntraNodeCollectives::chunk_for(Pattern pattern, DType dtype, std::size_t count,
                                            bool one_way) const {
  std::size_t bytes = capacity_[static_cast<int>(pattern)];
  if (one_way) bytes = std::min(bytes, pipelined_bytes(count * size_of(dtype)));
  return elements_in(bytes, dtype);
}

}  // namespace meshard::detail
