// all_gather, gather and broadcast on one node. Each member has at most one slice, which is the
// same for all readers.

#include "comm/algorithms/intra_node/round_loop.hpp"

namespace meshard::detail {

Coroutine IntraNodeCollectives::gather(const Call& call) {
  GatherPlan plan(call, call.output_slices(size_), stores_.for_output_of(call));
  plan.chunk = chunk_for(call, plan.slices, 1);
  if (call.sink() == self_) plan.input = {};
  const DType dtype = call.transfer_dtype();
  const std::size_t bytes = plan.slices.longest() * size_of(dtype);
  if (plan.input.count() == 0 || bytes <= zero_copy_.longest_copy()) return run_rounds(plan);

  // The operating system's single copy cannot cast. A gather does not use it either: its senders
  // have nothing else to do, so staging costs them nothing.
  if (call.input.dtype() == call.output.dtype() && call.collective != Collective::gather) {
    plan.exposed = zero_copy_.for_copying(
        call, bytes, ZeroCopy::Readers::all,
        call.root == self_ ? tuners_.broadcast : tuners_.all_gather, plan.sample);
    return run_rounds(plan);
  }
  // A sender whose data fits in its slots never waits for the gather's root. Its times would favour
  // streaming stores, which halve the speed of the root.
  if (call.collective == Collective::gather &&
      bytes <= NodeLayout::kSlots * channel_.layout().round_bytes) {
    plan.exposed = zero_copy_.in_shared_memory(call.input);
    return run_rounds(plan);
  }
  if (call.input.dtype() == dtype) {
    plan.exposed = zero_copy_.in_shared_memory_or_staged(call.input, bytes,
                                                         tuners_.gather_or_widened, plan.sample);
    return run_rounds(plan);
  }
  // A narrowing cast is done once, by the sender, which can then expose its own slice of the
  // output. If the output exceeds the cache, the peers then read from memory, which staging avoids;
  // so the tuner decides.
  const View own = plan.slices.of(call.output, self_);
  const Location in_shared_memory = zero_copy_.in_shared_memory(own);
  ProtocolTuner& tuner = in_shared_memory ? tuners_.narrowed_in_shared_memory : tuners_.narrowed;
  plan.exposed = in_shared_memory && plan.stores == Stores::cached
                     ? in_shared_memory
                     : zero_copy_.if_tuner_chooses(call, own, bytes, ZeroCopy::Readers::all, tuner,
                                                   plan.sample);
  return plan.exposed ? narrow_and_gather(plan) : run_rounds(plan);
}

Coroutine IntraNodeCollectives::narrow_and_gather(GatherPlan plan) {
  const View own = plan.slices.of(plan.call.output, self_);
  co_await cast_in_pieces(plan.input, own, Stores::cached);
  plan.input = own;
  co_await run_rounds(plan);
}

Coroutine IntraNodeCollectives::fill_node_copy(const Call& call) {
  // No rank writes until all ranks of the node have finished reading the old contents.
  co_await rounds_.barrier();
  co_await cast_in_pieces(call.input, call.output_slices(size_).of(call.output, self_),
                          Stores::cached);
  // No rank reads until all have written.
  co_await rounds_.barrier();
}

MessageHeader::Form IntraNodeCollectives::post_chunk(const GatherPlan& plan, Range range) {
  const DType dtype = plan.call.transfer_dtype();
  const ConstView piece = clamp(plan.input, range.offset, range.count);
  const std::size_t bytes = range.bytes_in(plan.slices, dtype);
  const View staged(channel_.outbox(bytes, Senders::any), piece.count(), dtype);
  kernels::host::cast(piece, staged, plan.sample.stores());
  rounds_.post(MessageHeader::kStaged, bytes, dtype);
  // Copy this rank's own slice now, while the peers are still posting.
  if (plan.call.output.count() > 0) {
    const bool reuses_cast = piece.dtype() != dtype && plan.sample.stores() == Stores::cached;
    kernels::host::cast(reuses_cast ? staged : piece,
                        plan.slices.of(plan.call.output, self_, range.offset, range.count),
                        plan.stores);
  }
  return MessageHeader::kStaged;
}

void IntraNodeCollectives::copy_own(const GatherPlan& plan, Range range) const {
  const Call& call = plan.call;
  if (call.output.count() == 0) return;
  kernels::host::cast(
      clamp(call.sink() == self_ ? call.input : plan.input, range.offset, range.count),
      plan.slices.of(call.output, self_, range.offset, range.count), plan.stores);
}

void IntraNodeCollectives::read_chunk(const GatherPlan& plan, Range range) const {
  const Call& call = plan.call;
  const DType dtype = call.transfer_dtype();
  // Each member starts at another peer, so that they do not all read the same memory at once.
  for (int peer = next(self_); peer != self_; peer = next(peer)) {
    const View target = plan.slices.of(call.output, peer, range.offset, range.count);
    if (target.count() == 0) continue;
    if (peers_[peer]) {
      zero_copy_.copy(peers_[peer], range.offset, target, plan.stores);
    } else {
      const std::byte* staged =
          channel_.inbox(peer, range.bytes_in(plan.slices, dtype), Senders::any);
      kernels::host::cast({staged, target.count(), dtype}, target, plan.stores);
    }
  }
}

}  // namespace meshard::detail
