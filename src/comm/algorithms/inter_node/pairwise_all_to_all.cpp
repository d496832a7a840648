#include "comm/algorithms/inter_node/pairwise_all_to_all.hpp"

#include <algorithm>
#include <cstring>

#include "comm/descriptors/mismatch.hpp"

namespace meshard::detail {

struct PairwiseAllToAll::Plan {
  const Call& call;
  Slices sent;
  Slices received;
  DType dtype;
  /// With uneven slices, each pair's first message starts with the sender's count, which the
  /// receiver checks. That message is sent even if the count is zero.
  std::size_t count_prefix_bytes;
  std::size_t piece;

  [[nodiscard]] std::size_t prefix_bytes_of(Batch batch) const {
    return batch.offset == 0 ? count_prefix_bytes : 0;
  }
};

template <class Body>
void PairwiseAllToAll::for_each_pair(Batch batch, const Body& body) const {
  const int size = members_.size();
  const auto unless_local = [&](int member) {
    return members_.node_of[member] == members_.node_of[members_.self] ? kNobody : member;
  };
  const int end = std::min(size, batch.distance + static_cast<int>(ring_.rows()));
  for (int distance = batch.distance; distance < end; ++distance) {
    body((distance - batch.distance) * ring_.row_bytes(),
         unless_local((members_.self + distance) % size),
         unless_local((members_.self + size - distance) % size));
  }
}

Coroutine PairwiseAllToAll::run(const Call& call) {
  const int size = members_.size();
  const std::size_t prefix =
      call.collective == Collective::all_to_all_v ? sizeof(std::uint64_t) : 0;
  const Plan plan{.call = call,
                  .sent = call.input_slices(size),
                  .received = call.output_slices(size),
                  .dtype = call.transfer_dtype(),
                  .count_prefix_bytes = prefix,
                  .piece = (ring_.row_bytes() - prefix) / size_of(call.transfer_dtype())};
  Batch next;
  std::size_t started = 0;
  const auto start_next = [&] {
    if (next.distance >= size) return;
    start(plan, next, started++);
    next = after(plan, next);
  };
  for (std::size_t slot = 0; slot < StagingRing::kSlots; ++slot) start_next();
  co_await node_.scatter(call);

  Batch oldest;
  for (std::size_t finished = 0; finished < started; ++finished) {
    co_await ring_.slot_of(finished).inward.finished();
    finish(plan, oldest, ring_.slot_of(finished));
    oldest = after(plan, oldest);
    start_next();
    co_await kPause;
  }
}

PairwiseAllToAll::Batch PairwiseAllToAll::after(const Plan& plan, Batch batch) const {
  std::size_t longest = 0;
  for_each_pair(batch, [&](std::size_t /*row*/, int to, int from) {
    if (to != kNobody) longest = std::max(longest, plan.sent.count(to));
    if (from != kNobody) longest = std::max(longest, plan.received.count(from));
  });
  if (batch.offset + plan.piece < longest) return {batch.distance, batch.offset + plan.piece};
  return {batch.distance + static_cast<int>(ring_.rows()), 0};
}

void PairwiseAllToAll::start(const Plan& plan, Batch batch, std::size_t number) const {
  StagingRing::Slot& slot = ring_.slot_of(number);
  const std::size_t prefix = plan.prefix_bytes_of(batch);
  for_each_pair(batch, [&](std::size_t row, int to, int from) {
    // Room for the longest message, so that a peer with another count is reported, not cut off.
    if (from != kNobody && prefix + plan.received.count(from, batch.offset, plan.piece) > 0) {
      slot.inward.receive({slot.incoming + row, ring_.row_bytes(), DType::u8}, from,
                          Traffic::to_owner);
    }
    if (to == kNobody) return;
    const std::uint64_t announced = plan.sent.count(to);
    std::memcpy(slot.outgoing + row, &announced, prefix);
    const ConstView piece = plan.sent.of(plan.call.input, to, batch.offset, plan.piece);
    const View staged(slot.outgoing + row + prefix, piece.count(), plan.dtype);
    kernels::host::cast(piece, staged);
    slot.inward.send({slot.outgoing + row, prefix + staged.bytes(), DType::u8}, to,
                     Traffic::to_owner, ring_.waits_for_receivers(number));
  });
}

void PairwiseAllToAll::finish(const Plan& plan, Batch batch, const StagingRing::Slot& slot) const {
  const std::size_t prefix = plan.prefix_bytes_of(batch);
  for_each_pair(batch, [&](std::size_t row, int /*to*/, int from) {
    if (from == kNobody) return;
    std::uint64_t announced = plan.received.count(from);
    std::memcpy(&announced, slot.incoming + row, prefix);
    if (announced != plan.received.count(from)) {
      throw unequal_counts(members_.ranks[from], announced, members_.ranks[members_.self],
                           plan.received.count(from));
    }
    const View target = plan.received.of(plan.call.output, from, batch.offset, plan.piece);
    kernels::host::cast({slot.incoming + row + prefix, target.count(), plan.dtype}, target,
                        kernels::host::stores_for(plan.call.bytes_written()));
  });
}

}  // namespace meshard::detail
