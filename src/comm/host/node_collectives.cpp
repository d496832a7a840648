#include "comm/host/node_collectives.hpp"

#include <algorithm>
#include <cstring>

namespace meshard::detail {

NodeCollectives::NodeCollectives(Rounds& rounds, const Members& members, const Loans& loans)
    : rounds_(rounds),
      wire_(rounds.wire()),
      members_(members),
      loans_(loans),
      self_(rounds.self()),
      size_(rounds.size()),
      capacity_{wire_.capacity(Pattern::broadcast), wire_.capacity(Pattern::scatter)},
      may_lend_(wire_.shares_memory()),
      loan_of_(size_),
      terms_(size_),
      sums_(may_lend_ ? wire_.capacity(Pattern::broadcast) : 0) {}

Routine NodeCollectives::run(const Call& call, bool into_node_copy) {
  if (size_ == 1) return run_alone(call);
  rounds_.begin(call.signature, call.number);
  if (reduces(call.collective)) return reduce(call);
  if (into_node_copy) return fill_node_copy(call);
  switch (call.collective) {
    case Collective::barrier: return barrier();
    case Collective::scatter:
    case Collective::all_to_all:
    case Collective::all_to_all_v: return deal(call);
    default: return share(call);
  }
}

Routine NodeCollectives::barrier() {
  co_await rounds_.room();
  rounds_.post_nothing();
  co_await rounds_.all();
}

Routine NodeCollectives::run_alone(const Call& call) {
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

Routine NodeCollectives::fill_node_copy(const Call& call) {
  // No one writes until all sharers have let go of the old contents.
  co_await barrier();
  co_await cast_in_pieces(call.input, call.output_slices(size_).of(call.output, self_),
                          Stores::cached);
  // No one reads until all have written.
  co_await barrier();
}

// A lender may touch its buffer again only when all have done reading it.
Routine NodeCollectives::end_loans(bool lender) {
  forget_loans();
  co_await rounds_.room();
  rounds_.post_nothing();
  const Until over = lender ? rounds_.all() : rounds_.sent();
  co_await over;
}

Routine NodeCollectives::cast_in_pieces(ConstView input, View output, Stores stores) {
  if (input.data() == output.data()) co_return;
  for (std::size_t done = 0; done < input.count(); done += kPiece) {
    if (done > 0) co_await kPause;
    kernels::host::cast(clamp(input, done, kPiece), clamp(output, done, kPiece), stores);
  }
}

void NodeCollectives::post_location(Location location, DType dtype) {
  std::memcpy(wire_.outbox(Pattern::broadcast, 0, sizeof(location)), &location, sizeof(location));
  rounds_.post(Pattern::broadcast, Note::Form::lent, sizeof(location), dtype);
}

NodeCollectives::Offers NodeCollectives::read_offers(Note::Form own, Pattern pattern) {
  Offers offers{.any_lent = own == Note::Form::lent, .any_staged = own == Note::Form::staged};
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == self_) continue;
    const Note& note = rounds_.note_from(peer);
    offers.any_staged =
        offers.any_staged || note.form == Note::Form::staged || note.form == Note::Form::continued;
    if (note.form != Note::Form::lent) continue;
    offers.any_lent = true;
    // A location is the last thing in its message.
    Location location;
    std::memcpy(&location, wire_.inbox(pattern, peer) + note.bytes - sizeof(location),
                sizeof(location));
    loan_of_[peer] = loans_.follow(location, peer, note.dtype);
  }
  return offers;
}

void NodeCollectives::forget_loans() {
  for (int peer = 0; peer < size_; ++peer) {
    if (std::exchange(loan_of_[peer], {})) wire_.check_peer(peer);
  }
}

Until NodeCollectives::arrival(bool reads, const Slices& sources) {
  if (!reads) return rounds_.sent();
  return sources.has_one_owner() ? rounds_.from(sources.owner()) : rounds_.all();
}

bool NodeCollectives::is_eager(Pattern pattern, std::size_t bytes) const {
  return bytes <= std::min(loans_.longest_copy(), capacity_[static_cast<int>(pattern)]);
}

std::size_t NodeCollectives::chunk_for(Pattern pattern, DType dtype, std::size_t count,
                                       bool one_way) const {
  std::size_t bytes = capacity_[static_cast<int>(pattern)];
  if (one_way) bytes = std::min(bytes, pipelined_bytes(count * size_of(dtype)));
  return elements_in(bytes, dtype);
}

}  // namespace meshard::detail
