// The collectives on one node that add. Every sum is in the order of the members.

#include <algorithm>

#include "comm/algorithms/intra_node/round_loop.hpp"

namespace meshard::detail {
namespace {

/// Streaming stores gain nothing for an output that is also read, since it is in the cache already.
kernels::host::Stores stores_of(const Call& call) {
  return call.accumulate || overlap(call.input, call.output)
             ? kernels::host::Stores::cached
             : kernels::host::stores_for(call.bytes_written());
}

}  // namespace

Coroutine IntraNodeCollectives::reduce(const Call& call) { return run_rounds<ReducePlan>(call); }

IntraNodeCollectives::ReducePlan IntraNodeCollectives::make_plan(
    const Call& call, std::type_identity<ReducePlan> /*kind*/) {
  const bool to_all = call.collective == Collective::all_reduce;
  const bool to_root = call.collective == Collective::reduce;
  const bool sends = call.root != self_;
  // In an all_reduce, each rank treats the whole input as its own slice.
  ReducePlan plan(call,
                  to_all || to_root ? Slices::only(to_all ? self_ : call.root, call.input.count())
                                    : call.input_slices(size_),
                  sends);
  const DType dtype = call.input.dtype();
  const std::size_t bytes = plan.slices.longest() * size_of(dtype);
  plan.length = plan.slices.longest();
  plan.chunk = chunk_for(plan.pattern(), dtype, plan.length, to_root);
  plan.reads = !to_root || call.root == self_;
  // An all_reduce in place would overwrite the buffer that it exposes.
  plan.eager = to_all || is_eager(plan.pattern(), bytes);
  if (sends && !plan.eager && may_zero_copy_) {
    plan.exposed = zero_copy_.in_shared_memory_or_staged(
        plan.input, bytes, to_root ? tuners_.reduce : tuners_.reduce_scatter, plan.sample);
  }
  return plan;
}

MessageHeader::Form IntraNodeCollectives::post_chunk(const ReducePlan& plan, std::size_t offset,
                                                     std::size_t count) {
  return post_terms(plan.input, plan.slices, offset, count, plan.exposed, plan.sample.stores(),
                    offset == 0);
}

void IntraNodeCollectives::read_chunk(const ReducePlan& plan, std::size_t offset, std::size_t count,
                                      bool /*own_too*/) {
  const Call& call = plan.call;
  add_terms(call, plan.pattern(), plan.slices.of(call.input, self_, offset, count),
            clamp(call.output, offset, count), stores_of(call));
}

// Works a chunk at a time, so that each slice's sum is still in the cache when it is passed on.
Coroutine IntraNodeCollectives::reduce_scatter_and_gather(const Call& call) {
  const DType dtype = call.signature.output_dtype;
  const std::size_t longest = std::min(chunk_for(Pattern::scatter, call.input.dtype(), 0, false),
                                       chunk_for(Pattern::broadcast, dtype, 0, false));
  const Location exposed = may_zero_copy_ ? zero_copy_.in_shared_memory(call.input) : Location();
  ProtocolTuner::Sample sample;
  if (may_zero_copy_) {
    sample = zero_copy_.staging_sample(call.input.bytes() / size_,
                                       exposed ? tuners_.sums_alone : tuners_.terms_and_sums);
  }
  Protocols protocols;
  for (std::size_t done = 0; done < call.input.count(); done += longest * size_) {
    if (done > 0) co_await kPause;
    const ConstView input = clamp(call.input, done, longest * size_);
    const View output = clamp(call.output, done, longest * size_);
    const Slices slices = Slices::even(
        std::min(longest, round_up(ceil_div(input.count(), size_), kCacheLine / 2)), input.count());
    if (protocols.any_staged) {
      co_await rounds_.room();
      const MessageHeader::Form form =
          post_terms(input, slices, 0, longest, exposed, sample.stores(), done == 0);
      if (done == 0) sample.pause();
      co_await rounds_.all();
      if (done == 0) {
        sample.resume();
        protocols = read_protocols(form, Pattern::broadcast);
      }
    }
    post_sums(call, slices.of(input, self_), output.count() > 0 ? slices.of(output, self_) : View(),
              sample.stores());

    // A peer that has posted its sums has also finished reading this chunk of the exposed inputs.
    co_await rounds_.all();
    for (int peer = next(self_); output.count() > 0 && peer != self_; peer = next(peer)) {
      kernels::host::cast({channel_.inbox(Pattern::broadcast, peer), slices.count(peer), dtype},
                          slices.of(output, peer), stores_of(call));
    }
  }
  if (protocols.any_exposed) drop_peer_buffers();
  sample.finish();
}

void IntraNodeCollectives::post_sums(const Call& call, ConstView own, View output, Stores stores) {
  const DType dtype = call.signature.output_dtype;
  const std::size_t bytes = own.count() * size_of(dtype);
  const View slot(channel_.outbox(Pattern::broadcast, 0, bytes), own.count(), dtype);
  const View sums = stores == Stores::cached ? slot : View(sums_.data(), own.count(), dtype);
  add_terms(call, Pattern::scatter, own, sums, Stores::cached);
  kernels::host::cast(sums, slot, stores);
  rounds_.post(Pattern::broadcast, MessageHeader::Form::staged, bytes, dtype);
  if (output.count() > 0) kernels::host::cast(sums, output, stores_of(call));
}

MessageHeader::Form IntraNodeCollectives::post_terms(ConstView input, const Slices& slices,
                                                     std::size_t offset, std::size_t count,
                                                     Location exposed, Stores stores, bool first) {
  if (exposed && first) {
    post_location(exposed, input.dtype());
    return MessageHeader::Form::zero_copy;
  }
  if (exposed || input.count() == 0) {
    rounds_.post_nothing();
    return MessageHeader::Form::nothing;
  }
  const std::size_t bytes = std::min(slices.longest() - offset, count) * size_of(input.dtype());
  const auto stage = [&](Pattern pattern, int peer) {
    const ConstView piece = slices.of(input, peer, offset, count);
    kernels::host::cast(
        piece, {channel_.outbox(pattern, peer, bytes), piece.count(), piece.dtype()}, stores);
  };
  if (slices.has_one_owner()) {
    stage(Pattern::broadcast, slices.owner());
  } else {
    for (int peer = next(self_); peer != self_; peer = next(peer)) stage(Pattern::scatter, peer);
  }
  rounds_.post(slices.has_one_owner() ? Pattern::broadcast : Pattern::scatter,
               MessageHeader::Form::staged, bytes, input.dtype());
  return MessageHeader::Form::staged;
}

void IntraNodeCollectives::add_terms(const Call& call, Pattern pattern, ConstView own, View output,
                                     Stores stores) {
  if (output.count() == 0) return;
  const std::ptrdiff_t offset =
      static_cast<const std::byte*>(own.data()) - static_cast<const std::byte*>(call.input.data());
  for (int peer = next(self_); peer != self_; peer = next(peer)) {
    terms_[peer] =
        peer_buffers_[peer] ? peer_buffers_[peer].mapped + offset : channel_.inbox(pattern, peer);
  }
  terms_[self_] = own.data();
  kernels::host::reduce(epilogue_of(call, members_, terms_, own.dtype(), output, stores));
}

}  // namespace meshard::detail
