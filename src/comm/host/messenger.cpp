#include "comm/host/messenger.hpp"

#include <algorithm>
#include <cstring>

#include "comm/disagreement.hpp"
#include "comm/mpi/traffic.hpp"

namespace meshard::detail {
namespace {

// Bytes of a loan that one poll copies.
constexpr std::size_t kLoanPiece = std::size_t{512} * 1024;

}  // namespace

std::size_t Messenger::part_bytes(std::size_t chunk_bytes, std::size_t neighbours) {
  return (neighbours - 1) * ShmPipe::end_bytes(chunk_bytes, neighbours);
}

Messenger::Messenger(const Members& members, const std::vector<std::byte*>& parts, const Wire& wire,
                     const Loans& loans, MPI_Comm comm, std::size_t chunk_bytes, int spins)
    : members_(members),
      wire_(wire),
      loans_(loans),
      comm_(comm),
      mpi_capacity_(round_down(std::min(kLongestMessage, chunk_bytes), kCacheLine)),
      spins_(spins),
      sends_(members.size()),
      receives_(members.size()),
      flows_(members.size()) {
  const std::size_t self = members.neighbour_index;
  for (std::size_t peer = 0; peer < parts.size(); ++peer) {
    const std::size_t bytes = ShmPipe::end_bytes(chunk_bytes, parts.size());
    // The pipe to itself is never used, and gets some other's place.
    const auto end = [&](std::size_t owner, std::size_t towards) {
      return parts[owner] + ((towards < owner || towards == 0 ? towards : towards - 1) * bytes);
    };
    shm_pipes_.emplace_back(end(self, peer), end(peer, self), bytes);
  }
}

void Messenger::enrol(const Call& call, Transfer& transfer) {
  transfer.send.over = call.to == kNobody;
  transfer.receive.over = call.from == kNobody;
  if (!transfer.send.over) transfer.send.ticket = sends_[call.to].enrolled++;
  if (!transfer.receive.over) transfer.receive.ticket = receives_[call.from].enrolled++;
}

bool Messenger::shares_memory_with(int member) const {
  return !shm_pipes_.empty() && members_.node_of[member] == members_.node_of[members_.self];
}

bool Messenger::needs_mpi(const Call& call) const {
  const auto is_remote = [&](int member) {
    return member != kNobody && member != members_.self && !shares_memory_with(member);
  };
  return is_remote(call.to) || is_remote(call.from);
}

Progress Messenger::poll(const Call& call, Transfer& transfer) {
  bool moved = false;
  if (call.to == members_.self) {
    moved = keep_to_itself(call, transfer);
  } else {
    if (!transfer.send.over) moved = advance_send(call, transfer.send);
    if (!transfer.receive.over)
      moved = advance_receive(call, transfer.receive,
                              transfer.send.over && shares_memory_with(call.from)) ||
              moved;
  }
  if (transfer.send.over && transfer.receive.over) {
    transfer.send.trial.finish();
    return Progress::done;
  }
  return moved ? Progress::advanced : Progress::blocked;
}

bool Messenger::keep_to_itself(const Call& call, Transfer& transfer) {
  const std::size_t count = kLoanPiece / size_of(call.input.dtype());
  kernels::host::cast(clamp(call.input, transfer.send.done, count),
                      clamp(call.output, transfer.send.done, count));
  transfer.send.done += count;
  transfer.send.over = transfer.receive.over = transfer.send.done >= call.input.count();
  return true;
}

/// Says whether the leg has its pipe. A send expects no messages.
bool Messenger::open(Leg& leg, const Queue& queue, int member, std::size_t messages_expected) {
  if (leg.ticket != queue.finished) return false;
  if (shares_memory_with(member)) {
    leg.pipe = &shm_pipes_[members_.index_on_node(member)];
    return true;
  }
  if (idle_pipes_.empty()) idle_pipes_.push_back(&mpi_pipes_.emplace_back(comm_, mpi_capacity_));
  idle_pipes_.back()->open(member, flows_[member], messages_expected);
  leg.pipe = idle_pipes_.back();
  idle_pipes_.pop_back();
  return true;
}

void Messenger::finish(Leg& leg, Queue& queue, int member) {
  if (!shares_memory_with(member)) idle_pipes_.push_back(static_cast<MpiPipe*>(leg.pipe));
  ++queue.finished;
  leg.over = true;
}

bool Messenger::advance_send(const Call& call, Leg& leg) {
  if (leg.pipe == nullptr) {
    if (!open(leg, sends_[call.to], call.to, 0)) return false;
    if (call.input.bytes() > loans_.longest_copy() && shares_memory_with(call.to)) {
      leg.lent = loans_.for_copying(call, call.input.bytes(),
                                    choices_[call.from == kNobody ? 0 : 1], leg.trial);
    }
  }
  const bool posted = !leg.all_posted && post_next(call, leg);
  if (leg.all_posted && leg.pipe->flushed(/*taken=*/static_cast<bool>(leg.lent))) {
    finish(leg, sends_[call.to], call.to);
    return true;
  }
  if (!posted) check_peer(call.to);
  return posted;
}

bool Messenger::post_next(const Call& call, Leg& leg) {
  const ConstView input = call.input;
  const std::size_t longest = shares_memory_with(call.to)
                                  ? std::min(leg.pipe->capacity(), pipelined_bytes(input.bytes()))
                                  : mpi_capacity_;
  const ConstView piece = clamp(input, leg.done, elements_in(longest, input.dtype()));
  const std::size_t bytes = leg.lent ? sizeof(leg.lent) : piece.bytes();
  std::byte* message = leg.pipe->outbox(bytes);
  if (message == nullptr) return false;
  if (leg.lent) {
    std::memcpy(message, &leg.lent, bytes);
  } else {
    kernels::host::cast(piece, {message, piece.count(), piece.dtype()}, leg.trial.stores());
  }
  leg.pipe->post({.signature = call.half(Collective::send),
                  .bytes = static_cast<std::uint32_t>(bytes),
                  .form = leg.lent ? Note::Form::lent : Note::Form::staged});
  leg.done += piece.count();
  leg.all_posted = leg.lent || leg.done == input.count();
  return true;
}

bool Messenger::advance_receive(const Call& call, Leg& leg, bool may_spin) {
  const View output = call.output;
  const bool is_first_look = leg.pipe == nullptr;
  if (leg.pipe == nullptr &&
      !open(leg, receives_[call.from], call.from,
            shares_memory_with(call.from)
                ? 0
                : std::max<std::size_t>(ceil_div(output.bytes(), mpi_capacity_), 1))) {
    return false;
  }
  const Note* note = leg.pipe->peek();
  // Only once, and only when there is nothing to send meanwhile.
  for (int spin = may_spin && is_first_look ? spins_ : 0; note == nullptr && spin > 0; --spin) {
    note = leg.pipe->peek();
  }
  if (note == nullptr) {
    try {
      check_peer(call.from);
      return false;
    } catch (const Error&) {
      // It may have posted just before it gave up.
      note = leg.pipe->peek();
      if (note == nullptr) throw;
    }
  }
  if (note->signature.count != output.count() || note->signature.input_dtype != output.dtype()) {
    report_mismatch(0, members_.ranks[call.from], note->signature, members_.ranks[members_.self],
                    call.half(Collective::recv));
  }
  const bool lent = note->form == Note::Form::lent;
  const View piece =
      clamp(output, leg.done, elements_in(lent ? kLoanPiece : note->bytes, output.dtype()));
  const kernels::host::Stores stores = kernels::host::stores_for(output.bytes());
  if (lent) {
    Location location;
    std::memcpy(&location, leg.pipe->inbox(), sizeof(location));
    loans_.copy(loans_.follow(location, members_.index_on_node(call.from), output.dtype()),
                leg.done, piece, stores);
    check_peer(call.from);
  } else {
    kernels::host::cast({leg.pipe->inbox(), piece.count(), piece.dtype()}, piece, stores);
  }
  leg.done += piece.count();
  if (!lent || leg.done == output.count()) leg.pipe->take();
  if (leg.done == output.count()) finish(leg, receives_[call.from], call.from);
  return true;
}

void Messenger::check_peer(int member) const {
  if (shares_memory_with(member)) wire_.check_peer(members_.index_on_node(member));
}

std::vector<int> Messenger::absent(const Call& call, const Transfer& transfer) const {
  std::vector<int> ranks;
  if (transfer.send.has_its_turn()) ranks.push_back(members_.ranks[call.to]);
  if (transfer.receive.has_its_turn() && (ranks.empty() || call.to != call.from)) {
    ranks.push_back(members_.ranks[call.from]);
  }
  return ranks;
}

void Messenger::close() noexcept {
  for (MpiPipe& pipe : mpi_pipes_) pipe.close();
  for (FlowControl& flow : flows_) flow.close();
}

}  // namespace meshard::detail
