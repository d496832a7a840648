#include "comm/algorithms/host/point_to_point.hpp"

#include <algorithm>
#include <cstring>

#include "comm/transports/network/limits.hpp"

namespace meshard::detail {

PointToPoint::PointToPoint(const Members& members, const NodeChannel* channel,
                           const ZeroCopy& zero_copy, const GroupChannel& network,
                           std::size_t chunk_bytes, bool has_fast_network, int spins,
                           StorePolicy stores)
    : members_(members),
      channel_(channel),
      zero_copy_(zero_copy),
      network_(network),
      mpi_capacity_(MessageSizes(/*is_fast=*/false, chunk_bytes).longest),
      longest_staged_(MessageSizes(has_fast_network, chunk_bytes).longest_staged_send),
      spins_(spins),
      stores_(stores),
      direct_(network),
      sends_(members.size()),
      receives_(members.size()),
      inbound_(members.size()),
      flows_(members.size()),
      matching_(members) {
  open_senders_.reserve(2);
  if (channel != nullptr)
    rings_.emplace(channel->block(), channel->layout(), members.local_index, chunk_bytes);
}

// Zero-copy needs a task and an acknowledgement, which cost more than copying a message this short.
ShmPeerChannel* PointToPoint::ring_for_short(std::size_t bytes, int member, const Queue& queue) {
  if (!rings_ || bytes > 2 * zero_copy_.longest_copy() || member == members_.self ||
      !shares_memory_with(member) || !queue.is_empty()) {
    return nullptr;
  }
  ShmPeerChannel& ring = rings_->channel(members_.index_on_node(member));
  return ring.is_open() ? &ring : nullptr;
}

bool PointToPoint::send_at_once(const Call& call) {
  if (call.to == kNobody) return true;
  const ConstView input = call.input;
  ShmPeerChannel* const ring = ring_for_short(input.bytes(), call.to, sends_[call.to]);
  if (ring == nullptr || !ring->has_room_for(input.bytes())) return false;
  kernels::host::cast(input, {ring->outbox(input.bytes()).data(), input.count(), input.dtype()});
  ring->post({.signature = call.half(Collective::send),
              .bytes = static_cast<std::uint32_t>(input.bytes()),
              .form = MessageHeader::kStaged});
  return true;
}

void PointToPoint::enqueue(const Call& call, Transfer& transfer) {
  transfer.send.is_done = std::exchange(has_sent_at_once_, false) || call.to == kNobody;
  transfer.receive.is_done = call.from == kNobody;
  if (!transfer.send.is_done) transfer.send.ticket = sends_[call.to].enqueued++;
  if (transfer.receive.is_done || call.from == members_.self) return;
  transfer.receive.ticket = queue_of(call.from).enqueued++;
  transfer.receive.id = matching_.post(call);
}

bool PointToPoint::shares_memory_with(int member) const {
  return rings_ && members_.node_of[member] == members_.node_of[members_.self];
}

bool PointToPoint::needs_mpi(const Call& call) const {
  const auto is_remote = [&](int member) {
    return member >= 0 && member != members_.self && !shares_memory_with(member);
  };
  if (call.from == kAnySource && (!rings_ || members_.nodes.size() > 1)) return true;
  return is_remote(call.to) || is_remote(call.from);
}

Progress PointToPoint::poll(const Call& call, Transfer& transfer) {
  bool moved = false;
  if (call.to == members_.self) {
    moved = copy_to_self(call, transfer);
  } else {
    if (!transfer.send.is_done) moved = advance_send(call, transfer.send);
    if (!transfer.receive.is_done) moved = advance_receive(call, transfer.receive) || moved;
  }
  if (transfer.send.is_done && transfer.receive.is_done) {
    transfer.send.sample.finish();
    return Progress::done;
  }
  return moved ? Progress::advanced : Progress::blocked;
}

bool PointToPoint::copy_to_self(const Call& call, Transfer& transfer) {
  const std::size_t count = kZeroCopyPiece / size_of(call.input.dtype());
  kernels::host::cast(clamp(call.input, transfer.send.done, count),
                      clamp(call.output, transfer.send.done, count));
  transfer.send.done += count;
  transfer.send.is_done = transfer.receive.is_done = transfer.send.done >= call.input.count();
  return true;
}

/// `messages_expected` is 0 for a send.
PeerChannel& PointToPoint::open(int member, std::size_t messages_expected) {
  if (rings_ && shares_memory_with(member)) {
    ShmPeerChannel& ring = rings_->channel(members_.index_on_node(member));
    ring.open();
    return ring;
  }
  // Two from the start, since timing decides whether the halves of an exchange overlap.
  while (idle_channels_.empty() || mpi_channels_.size() < 2)
    idle_channels_.push_back(&mpi_channels_.emplace_back(network_, mpi_capacity_));
  idle_channels_.back()->open(member, flows_[member], messages_expected);
  MpiPeerChannel& channel = *idle_channels_.back();
  idle_channels_.pop_back();
  return channel;
}

void PointToPoint::release(PeerChannel& channel, int member) {
  if (!shares_memory_with(member)) idle_channels_.push_back(static_cast<MpiPeerChannel*>(&channel));
}

void PointToPoint::finish_send(const Call& call, Half& half) {
  release(*half.channel, call.to);
  ++sends_[call.to].finished;
  half.is_done = true;
}

bool PointToPoint::advance_send(const Call& call, Half& half) {
  if (half.channel == nullptr) {
    if (half.ticket != sends_[call.to].finished) return false;
    half.channel = &open(call.to, 0);
    if (call.input.bytes() > zero_copy_.longest_copy() && shares_memory_with(call.to)) {
      half.exposed = zero_copy_.for_copying(call, call.input.bytes(), ZeroCopy::Readers::one,
                                            tuners_[call.from == kNobody ? 0 : 1], half.sample);
    }
    if (call.input.bytes() > longest_staged_ && call.hints.is_blocking &&
        !shares_memory_with(call.to)) {
      half.way = Way::undecided;
    }
  }
  if (half.way != Way::staged) return advance_direct_send(call, half);
  const bool posted = !half.all_posted && post_next(call, half);
  if (half.all_posted && half.channel->flushed(/*taken=*/static_cast<bool>(half.exposed))) {
    finish_send(call, half);
    return true;
  }
  if (!posted) check_peer(call.to);
  return posted;
}

bool PointToPoint::advance_direct_send(const Call& call, Half& half) {
  if (half.way == Way::undecided) {
    if (half.channel->outbox(0).data() == nullptr) return false;
    half.channel->post(
        {.signature = call.half(Collective::send), .form = MessageHeader::kZeroCopy});
    direct_.await_answer(call.to);
    half.way = Way::offered;
    return true;
  }
  if (!direct_.sending.is_met()) return direct_.sending.has_advanced();
  if (!half.channel->flushed(/*taken=*/false)) return false;
  if (half.way == Way::direct) {
    finish_send(call, half);
  } else {
    half.way = direct_.send_if_accepted(call.input, call.to) ? Way::direct : Way::staged;
  }
  return true;
}

bool PointToPoint::post_next(const Call& call, Half& half) {
  const ConstView input = call.input;
  const std::size_t left = input.bytes() - (half.done * size_of(input.dtype()));
  // In an exchange, both ranks are busy from the start.
  const std::size_t staged = shares_memory_with(call.to) && call.from == kNobody
                                 ? std::min(left, pipelined_bytes(input.bytes()))
                                 : left;
  const std::span room = half.channel->outbox(half.exposed ? sizeof(half.exposed) : staged);
  std::byte* const message = room.data();
  if (message == nullptr) return false;
  const ConstView piece = clamp(input, half.done, elements_in(room.size(), input.dtype()));
  const std::size_t bytes = room.size();
  if (half.exposed) {
    std::memcpy(message, &half.exposed, bytes);
  } else {
    kernels::host::cast(piece, {message, piece.count(), piece.dtype()}, half.sample.stores());
  }
  half.channel->post({.signature = call.half(Collective::send),
                      .bytes = static_cast<std::uint32_t>(bytes),
                      .form = half.exposed ? MessageHeader::kZeroCopy : MessageHeader::kStaged});
  half.done += piece.count();
  half.all_posted = half.exposed || half.done == input.count();
  return true;
}

void PointToPoint::check_peer(int member) const {
  if (shares_memory_with(member)) channel_->check_peer(members_.index_on_node(member));
}

// Receives can finish out of order, but when the oldest is left, all with lower tickets have.
bool PointToPoint::waits_for_a_peer(const Call& call, const Transfer& transfer) {
  if (!transfer.send.is_done && transfer.send.channel != nullptr) return true;
  return !transfer.receive.is_done && call.from != members_.self &&
         static_cast<std::int32_t>(queue_of(call.from).finished - transfer.receive.ticket) >= 0;
}

std::vector<int> PointToPoint::missing_ranks(const Call& call, const Transfer& transfer) {
  std::vector<int> ranks;
  if (!transfer.send.is_done) ranks.push_back(members_.ranks[call.to]);
  if (transfer.receive.is_done) return ranks;
  const MessageMatching::Receive& receive = matching_.find(transfer.receive.id);
  const int from = receive.is_matched() ? receive.source : call.from;
  for (int member = 0; member < members_.size(); ++member) {
    if (member == from || (from == kAnySource && member != members_.self))
      ranks.push_back(members_.ranks[member]);
  }
  return ranks;
}

PointToPoint::~PointToPoint() {
  for (FlowControl& flow : flows_) flow.close(network_.endpoint());
}

}  // namespace meshard::detail
