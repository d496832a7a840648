// The receiving half of PointToPoint.

#include <algorithm>
#include <cstring>

#include "comm/algorithms/host/point_to_point.hpp"
#include "comm/descriptors/mismatch.hpp"

namespace meshard::detail {
namespace {

bool fills(const Signature& message, ConstView output) {
  return message.count == output.count() && message.input_dtype == output.dtype();
}

}  // namespace

bool PointToPoint::receive_at_once(const Call& call) {
  if (call.from == kNobody) return true;
  const View output = call.output;
  const bool is_next = !call.is_open_ended() && from_any_.is_empty() && !matching_.has_unexpected();
  ShmPeerChannel* const ring =
      is_next ? ring_for_short(output.bytes(), call.from, receives_[call.from]) : nullptr;
  const MessageHeader* const header =
      ring != nullptr ? ring->peek(spins_, output.bytes()) : nullptr;
  if (header == nullptr || !fills(header->signature, output) ||
      header->signature.root != call.from_tag || header->bytes != output.bytes() ||
      header->form != MessageHeader::kStaged) {
    has_sent_at_once_ = true;
    return false;
  }
  kernels::host::cast({ring->inbox(), output.count(), output.dtype()}, output);
  ring->take();
  return true;
}

bool PointToPoint::advance_receive(const Call& call, Half& half) {
  bool has_moved = false;
  matching_.find(half.id).has_started = true;
  if (!matching_.find(half.id).is_matched()) has_moved = listen(call, half.id);
  const MessageMatching::Receive& receive = matching_.find(half.id);
  if (!receive.is_matched()) {
    if (!has_moved && call.length == Length::if_arrived) finish_receive(call, half);
    return has_moved;
  }
  if (receive.is_probe) {
    *call.info = {receive.source, receive.message.root, receive.message.count,
                  receive.message.input_dtype};
    finish_receive(call, half);
    return true;
  }
  const View output = output_for(call, receive);
  if (receive.unexpected == nullptr) {
    const Progress progress =
        pull(receive.source, output, call.hints.is_blocking, stores_.for_output_of(call));
    if (progress != Progress::done) return has_moved || progress == Progress::advanced;
  } else if (receive.unexpected->is_complete) {
    kernels::host::cast({receive.unexpected->data.data(), output.count(), output.dtype()}, output);
  } else {
    return pull_unexpected(receive.source);
  }
  if (call.is_open_ended())
    late_balance_ -=
        hash_of_transfer(receive.source, members_.self, output.count(), output.dtype());
  if (call.info != nullptr)
    *call.info = {receive.source, receive.message.root, output.count() / call.record_size,
                  output.dtype()};
  finish_receive(call, half);
  return true;
}

void PointToPoint::finish_receive(const Call& call, Half& half) {
  matching_.remove(half.id);
  ++queue_of(call.from).finished;
  half.is_done = true;
}

/// The part of the call's output that its message fills.
View PointToPoint::output_for(const Call& call, const MessageMatching::Receive& receive) const {
  const Signature& message = receive.message;
  const bool takes_less = call.length == Length::up_to && message.count % call.record_size == 0;
  const View output = takes_less ? clamp(call.output, 0, message.count) : call.output;
  if (fills(message, output)) return output;
  if (call.length == Length::up_to && message.input_dtype == output.dtype()) {
    fail(ErrorCode::mismatch,
         "rank {} sends {} {}, but the output has room for {}, in records of {}",
         members_.ranks[receive.source], message.count, name_of(output.dtype()),
         call.output.count(), call.record_size);
  }
  report_mismatch(0, members_.ranks[receive.source], message, members_.ranks[members_.self],
                  call.half(Collective::recv));
}

/// Looks at the next message of each sender that the call may hear from, until one is its own.
bool PointToPoint::listen(const Call& call, std::uint64_t id) {
  if (call.from == kAnySource) return listen_to_all(call, id);
  // An MPI receive is posted only for a message that is sure to be taken.
  const bool may_open = call.length != Length::if_arrived || shares_memory_with(call.from) ||
                        inbound_[call.from].channel != nullptr ||
                        network_.probe(Traffic::message, call.from);
  return may_open && look_at(call, call.from);
}

bool PointToPoint::listen_to_all(const Call& call, std::uint64_t id) {
  bool has_moved = false;
  const auto finds_at = [&](int source) {
    has_moved = look_at(call, source) || has_moved;
    return matching_.find(id).is_matched();
  };
  // The first sender changes each time, so that a busy one cannot starve the others.
  ++turn_;
  const std::vector<int>& near = members_.local_members();
  const auto listen_near = [&] {
    for (std::size_t index = 0; rings_ && index < near.size(); ++index) {
      const int source = near[((turn_ / 2) + index) % near.size()];
      if (source != members_.self && finds_at(source)) return true;
    }
    return false;
  };
  const auto listen_far = [&] {
    if (!needs_mpi(call)) return false;
    // Looking at a sender can close its channel, which removes it from the list.
    for (std::size_t index = open_senders_.size(); index-- > 0;) {
      if (finds_at(open_senders_[index])) return true;
    }
    const int source = network_.probe_any(Traffic::message);
    if (source == kNobody) return false;
    if (inbound_[source].channel == nullptr) return finds_at(source);
    // MPI keeps showing that sender, whose stream is busy, so the others are asked in turn.
    const auto other = static_cast<int>(turn_ % members_.size());
    return network_.probe(Traffic::message, other) && finds_at(other);
  };
  const bool has_found =
      turn_ % 2 == 0 ? listen_near() || listen_far() : listen_far() || listen_near();
  return has_found || has_moved;
}

/// Gives the sender's next message to the receive that it fits, or else starts to copy it out.
bool PointToPoint::look_at(const Call& call, int source) {
  Inbound& stream = inbound_[source];
  if (stream.unexpected != nullptr) return pull_unexpected(source);
  if (stream.is_taken) return set_aside_for_late_receive(source);
  if (stream.channel == nullptr) {
    // Until the first message has shown the length and the way, no receive is posted for a second.
    stream.channel = &open(source, /*messages_expected=*/1);
    if (!shares_memory_with(source)) open_senders_.push_back(source);
  }
  const MessageHeader* const header = peek(*stream.channel, source);
  if (header == nullptr) return false;
  const MessageMatching::Receive* const receive = matching_.offer(source, header->signature);
  if (receive != nullptr) {
    stream.taker = receive->id;
  } else if (matching_.may_keep(source, header->signature, call.from == kAnySource)) {
    stream.unexpected = &matching_.keep(source, header->signature);
  } else if (call.from == source && call.hints.is_blocking && call.length != Length::if_arrived) {
    fail(ErrorCode::out_of_memory, "{}", matching_.describe_unexpected());
  } else {
    // It stays in its stream until a receive takes it, or frees enough room.
    return false;
  }
  stream.is_taken = receive == nullptr || !receive->is_probe;
  stream.way = shares_memory_with(source) ? Way::staged : Way::undecided;
  return true;
}

/// A receive that waits on its stream must not hold up the sender's later messages, on which that
/// stream may depend.
bool PointToPoint::set_aside_for_late_receive(int source) {
  // Most receives start at their next poll, and would gain only a second copy.
  constexpr int kLooksBeforeCopying = 64;
  Inbound& stream = inbound_[source];
  MessageMatching::Receive& taker = matching_.find(stream.taker);
  if (taker.has_started || ++stream.looks < kLooksBeforeCopying) return false;
  taker.unexpected = stream.unexpected = &matching_.keep(source, taker.message);
  taker.unexpected->is_matched = true;
  return true;
}

bool PointToPoint::pull_unexpected(int source) {
  MessageMatching::Unexpected& message = *inbound_[source].unexpected;
  const Progress progress =
      pull(source, {message.data.data(), message.signature.count, message.signature.input_dtype},
           /*may_be_direct=*/false, kernels::host::Stores::cached);
  message.is_complete = progress == Progress::done;
  return progress != Progress::blocked;
}

/// Between nodes, the first message may be an offer of DirectMessages, which has no data.
void PointToPoint::choose_way(int source, View output, bool is_offer, bool may_be_direct) {
  Inbound& stream = inbound_[source];
  stream.way = is_offer && may_be_direct ? Way::direct : Way::staged;
  if (stream.way == Way::direct) {
    direct_.accept(output, source);
    return;
  }
  static_cast<MpiPeerChannel*>(stream.channel)
      ->expect(std::max<std::size_t>(ceil_div(output.bytes(), mpi_capacity_), 1) +
               (is_offer ? 1 : 0));
  if (is_offer) direct_.decline(source);
}

/// Takes a piece of the message that is next in the sender's stream.
Progress PointToPoint::pull(int source, View output, bool may_be_direct,
                            kernels::host::Stores stores) {
  Inbound& stream = inbound_[source];
  if (stream.way == Way::direct) {
    if (direct_.receiving.is_met()) return close(source);
    return direct_.receiving.has_advanced() ? Progress::advanced : Progress::blocked;
  }
  const MessageHeader* header = peek(*stream.channel, source);
  if (header == nullptr) return Progress::blocked;
  const bool exposed = header->form == MessageHeader::kZeroCopy;
  if (stream.way == Way::undecided) {
    choose_way(source, output, /*is_offer=*/exposed, may_be_direct);
    if (exposed) {
      stream.channel->take();
      return Progress::advanced;
    }
  }
  const View piece = clamp(output, stream.done,
                           elements_in(exposed ? kZeroCopyPiece : header->bytes, output.dtype()));
  if (exposed) {
    Location location;
    std::memcpy(&location, stream.channel->inbox(), sizeof(location));
    zero_copy_.copy(zero_copy_.follow(location, members_.index_on_node(source), output.dtype()),
                    stream.done, piece, stores);
    check_peer(source);
  } else {
    kernels::host::cast({stream.channel->inbox(), piece.count(), piece.dtype()}, piece, stores);
  }
  stream.done += piece.count();
  if (!exposed || stream.done == output.count()) stream.channel->take();
  return stream.done == output.count() ? close(source) : Progress::advanced;
}

Progress PointToPoint::close(int source) {
  release(*inbound_[source].channel, source);
  if (!shares_memory_with(source)) std::erase(open_senders_, source);
  inbound_[source] = {};
  return Progress::done;
}

const MessageHeader* PointToPoint::peek(PeerChannel& channel, int from) const {
  const MessageHeader* header = channel.peek();
  if (header != nullptr) return header;
  try {
    check_peer(from);
  } catch (const Error&) {
    // The peer may have posted just before it gave up.
    header = channel.peek();
    if (header == nullptr) throw;
  }
  return header;
}

}  // namespace meshard::detail
