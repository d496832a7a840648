// A long scan of a few ranks on one node.

#include "comm/algorithms/intra_node/round_loop.hpp"

namespace meshard::detail {

Coroutine IntraNodeCollectives::scan(const Call& call) {
  ScanPlan plan(call, Slices::only(0, call.input.count()), stores_.for_output_of(call));
  const std::size_t bytes = call.input.bytes();
  plan.chunk = elements_in(
      std::min(round_down(channel_.layout().round_bytes, kCacheLine), pipelined_bytes(bytes)),
      call.input.dtype());
  if (self_ + 1 == size_) {
    plan.input = {};
  } else if (overlap(call.input, call.output)) {
    plan.sample = zero_copy_.staging_sample(bytes, tuners_.scan);
  } else {
    plan.exposed =
        zero_copy_.in_shared_memory_or_staged(call.input, bytes, tuners_.scan, plan.sample);
  }
  return run_rounds(plan);
}

MessageHeader::Form IntraNodeCollectives::post_chunk(const ScanPlan& plan, Range range) {
  const ConstView piece = clamp(plan.input, range.offset, range.count);
  kernels::host::cast(piece,
                      {channel_.outbox(piece.bytes(), Senders::any), piece.count(), piece.dtype()},
                      plan.sample.stores());
  rounds_.post(MessageHeader::kStaged, piece.bytes(), piece.dtype());
  copy_own(plan, range);
  return MessageHeader::kStaged;
}

void IntraNodeCollectives::copy_own(const ScanPlan& plan, Range range) const {
  if (self_ != 0) return;
  start_scan(plan.call, members_, clamp(plan.call.input, range.offset, range.count),
             clamp(plan.call.output, range.offset, range.count), plan.stores);
}

void IntraNodeCollectives::read_chunk(const ScanPlan& plan, Range range) {
  const ConstView own = clamp(plan.call.input, range.offset, range.count);
  for (int peer = 0; peer < self_; ++peer) {
    terms_[peer] = peers_[peer] ? peers_[peer].mapped + (range.offset * size_of(own.dtype()))
                                : channel_.inbox(peer, own.bytes(), Senders::any);
  }
  terms_[self_] = own.data();
  kernels::host::reduce(
      epilogue_of(plan.call, members_, std::span(terms_).first(terms_of_scan(plan.call, self_)),
                  own.dtype(), clamp(plan.call.output, range.offset, range.count), plan.stores));
}

}  // namespace meshard::detail
