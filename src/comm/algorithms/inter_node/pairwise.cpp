#include "comm/algorithms/inter_node/pairwise.hpp"

#include <algorithm>

#include "comm/algorithms/local_copy.hpp"

namespace meshard::detail {

struct Pairwise::Flow {
  const Call& call;
  Slices sent;
  Slices received;
  DirectAccess direct;
  std::span<std::byte> memory;
  std::size_t cell_bytes;
  std::size_t piece;  ///< The elements of a message.
  /// Whether the slices for this node's members go through shared memory.
  bool skips_node;
  /// Whether each sender of a gather waits until the root asks for its slice. Otherwise all would
  /// send at once, and the root's MPI would have to store their messages.
  bool is_paced;

  [[nodiscard]] View cell(std::size_t message, bool sends, std::size_t count) const {
    return {&memory[((message % kCells) + (sends ? kCells : 0)) * cell_bytes], count,
            call.transfer_dtype()};
  }
};

Pairwise::Pairwise(Scatters* on_node, const Members& members, const GroupChannel& channel,
                   const NetworkPlan& plan, StorePolicy stores)
    : on_node_(on_node),
      members_(members),
      channel_(channel),
      plan_(plan),
      stores_(stores),
      go_ahead_(channel, 1) {
  for (std::size_t cell = 0; cell < kCells; ++cell) {
    sends_.messages.emplace_back(channel, 1);
    receives_.messages.emplace_back(channel, 1);
  }
}

Coroutine Pairwise::run(const Call& call, DirectAccess direct, std::span<std::byte> memory) {
  const int size = members_.size();
  const std::size_t longest =
      call.root != kNobody ? plan_.messages.longest_one_way : plan_.messages.longest;
  const Flow flow{.call = call,
                  .sent = call.sink() != kNobody ? Slices::only(call.root, call.input.count())
                                                 : call.input_slices(size),
                  .received = call.output_slices(size),
                  .direct = direct,
                  .memory = memory,
                  .cell_bytes = plan_.cell_bytes,
                  .piece = elements_in(direct.on_all_members ? longest : plan_.cell_bytes,
                                       call.transfer_dtype()),
                  .skips_node = on_node_ != nullptr &&
                                (call.root == kNobody || has_pair_counts(call.collective)),
                  .is_paced = call.sink() != kNobody && size > 2 &&
                              call.signature.count * size * size_of(call.transfer_dtype()) >
                                  kMostUnexpectedBytes};
  if (flow.is_paced && call.root != members_.self) {
    go_ahead_.receive({memory.data(), 1, DType::u8}, call.root, Traffic::from_owner);
    co_await go_ahead_.finished();
  }
  for (Queue* queue : {&sends_, &receives_}) {
    queue->first_distance = queue->distance = 1;
    queue->offset = 0;
  }
  start_messages(flow);
  if (flow.skips_node) {
    node_part_.start([&] { return on_node_->run(call); });
  } else {
    const ConstView own = flow.sent.of(call.input, members_.self);
    const View target = flow.received.of(call.output, members_.self);
    for (std::size_t done = 0; done < own.count(); done += kLocalPiece) {
      if (done > 0) {
        finish_messages(flow);
        co_await kPause;
      }
      kernels::host::cast(clamp(own, done, kLocalPiece), clamp(target, done, kLocalPiece),
                          stores_.for_output_of(call));
    }
  }
  while (node_part_.busy() || !sends_.is_empty() || !receives_.is_empty()) {
    co_await Awaiter(*this);
    finish_messages(flow);
    const bool copies = node_part_.is_ready();
    if (copies) node_part_.resume();
    if (copies || sends_.is_full() || receives_.is_full()) co_await kPause;
  }
}

int Pairwise::next_peer(const Flow& flow, Queue& queue, bool sends) const {
  const int size = members_.size();
  const int self = members_.self;
  if ((sends ? flow.call.input : ConstView(flow.call.output)).count() == 0) return kNobody;
  while (queue.first_distance < size) {
    const int end = std::min(queue.first_distance + kPeersAtOnce, size);
    for (; queue.distance < end; ++queue.distance) {
      const int peer = (sends ? self + queue.distance : self + size - queue.distance) % size;
      if (flow.skips_node && members_.node_of[peer] == members_.node_of[self]) continue;
      const std::size_t count = (sends ? flow.sent : flow.received).count(peer);
      if (count > queue.offset + flow.piece) queue.has_further_piece = true;
      if (count > queue.offset) return peer;
    }
    queue.offset += flow.piece;
    if (!std::exchange(queue.has_further_piece, false)) {
      queue.first_distance = end;
      queue.offset = 0;
    }
    queue.distance = queue.first_distance;
  }
  return kNobody;
}

// A send waits only for receives that come before it in the common order, so this cannot deadlock.
bool Pairwise::is_far_ahead(const Flow& flow) const {
  const Receive& oldest = receive_in_cell_[receives_.finished % kCells];
  return !receives_.is_empty() && oldest.first_distance == sends_.first_distance &&
         sends_.offset > oldest.offset &&
         (sends_.offset - oldest.offset) / flow.piece >= plan_.messages.most_sends_ahead;
}

void Pairwise::start_messages(const Flow& flow) {
  const Call& call = flow.call;
  for (int peer = 0;
       !receives_.is_full() && (peer = next_peer(flow, receives_, false)) != kNobody;) {
    const std::size_t cell = receives_.started++ % kCells;
    const View target = flow.received.of(call.output, peer, receives_.offset, flow.piece);
    receive_in_cell_[cell] = {target, receives_.first_distance, receives_.offset};
    receives_.messages[cell].receive(
        flow.direct.output ? target : flow.cell(cell, false, target.count()), peer,
        Traffic::to_owner);
    static constexpr std::uint8_t kGoAhead = 1;
    if (flow.is_paced && receives_.offset == 0)
      channel_.signal(Traffic::from_owner, kGoAhead, peer);
    ++receives_.distance;
  }
  // All members together must not fill a receiver's queue of unexpected messages.
  const std::size_t between_waits =
      std::max<std::size_t>(kMostUnexpectedBytes / members_.size() / plan_.messages.longest, 1);
  for (int peer = 0; !sends_.is_full() && (peer = next_peer(flow, sends_, true)) != kNobody &&
                     !is_far_ahead(flow);) {
    const std::size_t cell = sends_.started++ % kCells;
    ConstView piece = flow.sent.of(call.input, peer, sends_.offset, flow.piece);
    if (!flow.direct.input) {
      const View staged = flow.cell(cell, true, piece.count());
      kernels::host::cast(std::exchange(piece, staged), staged);
    }
    ++sends_.distance;
    const bool waits =
        piece.count() == flow.piece && ((sends_.offset / flow.piece) + 1) % between_waits == 0;
    sends_.messages[cell].send(piece, peer, Traffic::to_owner, waits);
  }
}

void Pairwise::finish_messages(const Flow& flow) {
  for (; receives_.oldest_is_done(); ++receives_.finished) {
    if (flow.direct.output) continue;
    const View target = receive_in_cell_[receives_.finished % kCells].target;
    kernels::host::cast(flow.cell(receives_.finished, false, target.count()), target,
                        stores_.for_output_of(flow.call));
  }
  while (sends_.oldest_is_done()) ++sends_.finished;
  start_messages(flow);
}

bool Pairwise::is_met() {
  return receives_.oldest_is_done() || sends_.oldest_is_done() || node_part_.is_ready();
}

std::vector<int> Pairwise::missing_ranks() {
  if (WaitCondition* condition = node_part_.awaited().condition) return condition->missing_ranks();
  return (receives_.is_empty() ? sends_ : receives_).oldest().missing_ranks();
}

void Pairwise::abandon(const BufferKeeper& keeper) {
  node_part_.reset();
  go_ahead_.abandon(keeper);
  for (Queue* queue : {&sends_, &receives_}) {
    for (MessageBatch& message : queue->messages) message.abandon(keeper);
  }
}

}  // namespace meshard::detail
