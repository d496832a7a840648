#include "comm/algorithms/host/point_to_point.hpp"

#include <algorithm>
#include <cstring>

#include "comm/descriptors/mismatch.hpp"
#include "comm/transports/network/limits.hpp"

namespace meshard::detail {
namespace {

// The bytes of a zero-copy transfer that one poll copies.
constexpr std::size_t kZeroCopyPiece = std::size_t{512} * 1024;

bool matches(const MessageHeader& header, ConstView output) {
  return header.signature.count == output.count() && header.signature.input_dtype == output.dtype();
}

}  // namespace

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
      flows_(members.size()) {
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

bool PointToPoint::receive_at_once(const Call& call) {
  if (call.from == kNobody) return true;
  const View output = call.output;
  ShmPeerChannel* const ring = ring_for_short(output.bytes(), call.from, receives_[call.from]);
  const MessageHeader* const header =
      ring != nullptr ? ring->peek(spins_, output.bytes()) : nullptr;
  if (header == nullptr || !matches(*header, output) || header->bytes != output.bytes() ||
      header->form != MessageHeader::kStaged) {
    has_sent_at_once_ = true;
    return false;
  }
  kernels::host::cast({ring->inbox(), output.count(), output.dtype()}, output);
  ring->take();
  return true;
}

void PointToPoint::enqueue(const Call& call, Transfer& transfer) {
  transfer.send.is_done = std::exchange(has_sent_at_once_, false) || call.to == kNobody;
  transfer.receive.is_done = call.from == kNobody;
  if (!transfer.send.is_done) transfer.send.ticket = sends_[call.to].enqueued++;
  if (!transfer.receive.is_done) transfer.receive.ticket = receives_[call.from].enqueued++;
}

bool PointToPoint::shares_memory_with(int member) const {
  return rings_ && members_.node_of[member] == members_.node_of[members_.self];
}

bool PointToPoint::needs_mpi(const Call& call) const {
  const auto is_remote = [&](int member) {
    return member != kNobody && member != members_.self && !shares_memory_with(member);
  };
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

/// Gives the send or receive its channel, unless an earlier transfer still uses it, and returns
/// whether it did. `messages_expected` is 0 for a send.
bool PointToPoint::open(Half& half, const Queue& queue, int member, std::size_t messages_expected) {
  if (half.ticket != queue.finished) return false;
  if (rings_ && shares_memory_with(member)) {
    ShmPeerChannel& ring = rings_->channel(members_.index_on_node(member));
    ring.open();
    half.channel = &ring;
    return true;
  }
  // Two from the start, since timing decides whether the halves of an exchange overlap.
  while (idle_channels_.empty() || mpi_channels_.size() < 2)
    idle_channels_.push_back(&mpi_channels_.emplace_back(network_, mpi_capacity_));
  idle_channels_.back()->open(member, flows_[member], messages_expected);
  half.channel = idle_channels_.back();
  idle_channels_.pop_back();
  return true;
}

void PointToPoint::finish(Half& half, Queue& queue, int member) {
  if (!shares_memory_with(member))
    idle_channels_.push_back(static_cast<MpiPeerChannel*>(half.channel));
  ++queue.finished;
  half.is_done = true;
}

bool PointToPoint::advance_send(const Call& call, Half& half) {
  if (half.channel == nullptr) {
    if (!open(half, sends_[call.to], call.to, 0)) return false;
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
    finish(half, sends_[call.to], call.to);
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
    finish(half, sends_[call.to], call.to);
  } else {
    half.way = direct_.send_if_accepted(call.input, call.to) ? Way::direct : Way::staged;
  }
  return true;
}

/// Returns whether the first message was an offer, which has no data.
bool PointToPoint::choose_way_to_receive(const Call& call, Half& half, const MessageHeader& first) {
  const bool is_offer = first.form == MessageHeader::kZeroCopy;
  half.way = is_offer && call.hints.is_blocking ? Way::direct : Way::staged;
  if (half.way == Way::direct) {
    direct_.accept(call.output, call.from);
  } else {
    static_cast<MpiPeerChannel*>(half.channel)
        ->expect(ceil_div(call.output.bytes(), mpi_capacity_) + (is_offer ? 1 : 0));
    if (is_offer) direct_.decline(call.from);
  }
  if (is_offer) half.channel->take();
  return is_offer;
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

bool PointToPoint::advance_receive(const Call& call, Half& half) {
  const View output = call.output;
  if (half.channel == nullptr) {
    // Until the first message has shown the way, no receive may be posted for a second.
    const bool is_undecided = output.bytes() > longest_staged_ && !shares_memory_with(call.from);
    const std::size_t messages = output.bytes() <= mpi_capacity_ || is_undecided
                                     ? 1
                                     : ceil_div(output.bytes(), mpi_capacity_);
    if (!open(half, receives_[call.from], call.from, messages)) return false;
    if (is_undecided) half.way = Way::undecided;
  }
  if (half.way == Way::direct) {
    if (!direct_.receiving.is_met()) return direct_.receiving.has_advanced();
    finish(half, receives_[call.from], call.from);
    return true;
  }
  const MessageHeader* header = peek(*half.channel, call.from);
  if (header == nullptr) return false;
  if (!matches(*header, output)) {
    report_mismatch(0, members_.ranks[call.from], header->signature, members_.ranks[members_.self],
                    call.half(Collective::recv));
  }
  if (half.way == Way::undecided && choose_way_to_receive(call, half, *header)) return true;
  const bool exposed = header->form == MessageHeader::kZeroCopy;
  const View piece = clamp(output, half.done,
                           elements_in(exposed ? kZeroCopyPiece : header->bytes, output.dtype()));
  const kernels::host::Stores stores = stores_.for_output_of(call);
  if (exposed) {
    Location location;
    std::memcpy(&location, half.channel->inbox(), sizeof(location));
    zero_copy_.copy(zero_copy_.follow(location, members_.index_on_node(call.from), output.dtype()),
                    half.done, piece, stores);
    check_peer(call.from);
  } else {
    kernels::host::cast({half.channel->inbox(), piece.count(), piece.dtype()}, piece, stores);
  }
  half.done += piece.count();
  if (!exposed || half.done == output.count()) half.channel->take();
  if (half.done == output.count()) finish(half, receives_[call.from], call.from);
  return true;
}

void PointToPoint::check_peer(int member) const {
  if (shares_memory_with(member)) channel_->check_peer(members_.index_on_node(member));
}

std::vector<int> PointToPoint::missing_ranks(const Call& call, const Transfer& transfer) const {
  std::vector<int> ranks;
  if (transfer.send.is_active()) ranks.push_back(members_.ranks[call.to]);
  if (transfer.receive.is_active() && (ranks.empty() || call.to != call.from)) {
    ranks.push_back(members_.ranks[call.from]);
  }
  return ranks;
}

PointToPoint::~PointToPoint() {
  for (FlowControl& flow : flows_) flow.close(network_.endpoint());
}

}  // namespace meshard::detail
