// The long collectives on one node that add. Every sum is in the order of the members.

#include <algorithm>

#include "comm/algorithms/intra_node/round_loop.hpp"

namespace meshard::detail {

Coroutine IntraNodeCollectives::reduce(const Call& call) {
  const bool to_root = call.collective == Collective::reduce;
  ReducePlan plan(call,
                  to_root ? Slices::only(call.root, call.input.count()) : call.input_slices(size_),
                  stores_.for_output_of(call));
  plan.chunk = chunk_for(call, plan.slices, to_root ? 1 : size_ - 1);
  const std::size_t bytes = plan.slices.longest() * size_of(call.input.dtype());
  if (call.root == self_) {
    plan.input = {};
  } else if (bytes > zero_copy_.longest_copy() ||
             bytes > plan.chunk * size_of(call.input.dtype())) {
    plan.exposed = zero_copy_.in_shared_memory_or_staged(
        plan.input, bytes, to_root ? tuners_.reduce : tuners_.reduce_scatter, plan.sample);
  }
  return run_rounds(plan);
}

// A message has a piece for each peer, starting with the next member's, or one piece for the root.
MessageHeader::Form IntraNodeCollectives::post_chunk(const ReducePlan& plan, Range range) {
  const DType dtype = plan.input.dtype();
  const std::size_t pitch = pitch_of(range.bytes_in(plan.slices, dtype));
  const std::size_t bytes = plan.slices.has_one_owner() ? pitch : pitch * (size_ - 1);
  std::byte* place = channel_.outbox(bytes, Senders::any);
  for (int peer = next(self_); peer != self_; peer = next(peer)) {
    const ConstView piece = plan.slices.of(plan.input, peer, range.offset, range.count);
    kernels::host::cast(piece, {place, piece.count(), dtype}, plan.sample.stores());
    if (!plan.slices.has_one_owner()) place += pitch;
  }
  rounds_.post(MessageHeader::kStaged, bytes, dtype);
  return MessageHeader::kStaged;
}

void IntraNodeCollectives::read_chunk(const ReducePlan& plan, Range range) {
  const ConstView own = plan.slices.of(plan.call.input, self_, range.offset, range.count);
  add_terms(plan, range, own, clamp(plan.call.output, range.offset, range.count), plan.stores);
}

void IntraNodeCollectives::add_terms(const ReducePlan& plan, Range range, ConstView own,
                                     View output, Stores stores) {
  if (output.count() == 0) return;
  const std::ptrdiff_t offset = static_cast<const std::byte*>(own.data()) -
                                static_cast<const std::byte*>(plan.call.input.data());
  const std::size_t pitch = pitch_of(range.bytes_in(plan.slices, own.dtype()));
  const bool has_one_piece = plan.slices.has_one_owner();
  const std::size_t bytes = has_one_piece ? pitch : pitch * (size_ - 1);
  std::size_t piece = size_ - 1;
  for (int peer = next(self_); peer != self_; peer = next(peer)) {
    --piece;
    terms_[peer] = peers_[peer] ? peers_[peer].mapped + offset
                                : channel_.inbox(peer, bytes, Senders::any) +
                                      (has_one_piece ? 0 : piece * pitch);
  }
  terms_[self_] = own.data();
  kernels::host::reduce(epilogue_of(plan.call, members_, terms_, own.dtype(), output, stores));
}

/// Adds up this member's slice, posts it, and returns the message's size.
std::size_t IntraNodeCollectives::post_sums(const ReducePlan& plan, Range range, View output) {
  const DType dtype = plan.call.signature.output_dtype;
  const ConstView own = plan.slices.of(plan.input, self_);
  const std::size_t bytes = plan.slices.longest() * size_of(dtype);
  const View slot(channel_.outbox(bytes, Senders::all_alike), own.count(), dtype);
  const View sums =
      plan.sample.stores() == Stores::cached ? slot : View(sums_.get(), own.count(), dtype);
  add_terms(plan, range, own, sums, Stores::cached);
  kernels::host::cast(sums, slot, plan.sample.stores());
  rounds_.post(MessageHeader::kStaged, bytes, dtype);
  if (output.count() > 0) kernels::host::cast(sums, plan.slices.of(output, self_), plan.stores);
  return bytes;
}

// Works a chunk at a time, so that each slice's sum is still in the cache when it is passed on.
Coroutine IntraNodeCollectives::reduce_scatter_and_gather(const Call& call) {
  const DType dtype = call.signature.output_dtype;
  ReducePlan plan(call, Slices::even(0, 0), stores_.for_output_of(call));
  const std::size_t round_bytes = channel_.layout().round_bytes;
  const std::size_t longest =
      std::min(elements_in(round_down(round_bytes / (size_ - 1), kCacheLine), call.input.dtype()),
               elements_in(round_bytes, dtype));
  const Range range{.offset = 0, .count = longest};
  plan.exposed = zero_copy_.in_shared_memory(call.input);
  plan.sample = zero_copy_.staging_sample(
      call.input.bytes() / size_, plan.exposed ? tuners_.sums_alone : tuners_.terms_and_sums);
  Form forms = MessageHeader::kStaged;
  for (std::size_t done = 0; done < call.input.count(); done += longest * size_) {
    if (done > 0) co_await kPause;
    plan.input = clamp(call.input, done, longest * size_);
    const View output = clamp(call.output, done, longest * size_);
    plan.slices = Slices::even(
        std::min(longest, round_up(ceil_div(plan.input.count(), size_), kCacheLine / 2)),
        plan.input.count());
    if ((forms & MessageHeader::kStaged) != 0) {
      co_await rounds_.room();
      post_round(plan, range);
      if (done == 0) plan.sample.pause();
      co_await rounds_.all();
      if (done == 0) {
        plan.sample.resume();
        forms = peers_.note_all_posted();
      }
    }
    const std::size_t bytes = post_sums(plan, range, output);

    // A peer that has posted its sums has also finished reading this chunk of the exposed inputs.
    const bool needs_all = output.count() > 0 || forms != MessageHeader::kStaged;
    const Awaiter sums_posted = needs_all ? rounds_.all() : rounds_.sent();
    co_await sums_posted;
    for (int peer = next(self_); output.count() > 0 && peer != self_; peer = next(peer)) {
      kernels::host::cast(
          {channel_.inbox(peer, bytes, Senders::all_alike), plan.slices.count(peer), dtype},
          plan.slices.of(output, peer), plan.stores);
    }
  }
  if ((forms & MessageHeader::kZeroCopy) != 0) peers_.drop();
  plan.sample.finish();
}

// The two halves of the window take turns: a block is added up in one while the block before is
// copied from the other.
Coroutine IntraNodeCollectives::reduce_in_chain(const Call& call) {
  const DType wide = call.wide_dtype();
  const std::size_t count = call.input.count();
  // Enough that the start and the end of the chain take a few percent of a block's time.
  const std::size_t half = std::min(round_down(channel_.window().size() / 2, kCacheLine),
                                    round_up(4 * chunk_bytes_ * size_, kCacheLine));
  const std::size_t block = std::min(elements_in(half, wide), count);
  channel_.prepare_window(std::min(count * size_of(wide), 2 * half));
  const bool scattered = detail::scatters(call.collective);
  const bool would_expose =
      scattered && !chain_saves_traffic_ && zero_copy_.in_shared_memory(call.input);
  co_await rounds_.room();
  rounds_.post(would_expose ? MessageHeader::kZeroCopy : MessageHeader::kStaged, 0, wide);
  co_await rounds_.all();
  // If all inputs can be read in place, no sum needs to travel from rank to rank.
  if (rounds_.forms() == MessageHeader::kZeroCopy) {
    co_await reduce(call);
    co_return;
  }

  const std::size_t first = scattered ? call.input_slices(size_).start(self_) : 0;
  const std::size_t piece = chain_.piece_for(block, call.input.dtype(), wide);
  for (std::size_t done = 0; done < count; done += block) {
    const ConstView input = clamp(call.input, done, block);
    const View sums(&channel_.window()[done / block % 2 * half], input.count(), wide);
    co_await chain_.add(input, sums, call.op, piece);
    const std::size_t begin = std::max(first, done);
    const std::size_t end = std::min(first + call.output.count(), done + input.count());
    // After the last block, only those who copy from it need to wait.
    if (begin >= end && done + block >= count) {
      co_await rounds_.room();
      rounds_.post_nothing();
      break;
    }
    co_await rounds_.barrier();
    if (begin >= end) continue;
    co_await finish_in_pieces(call, members_, sums.slice(begin - done, end - begin),
                              call.output.slice(begin - first, end - begin),
                              stores_.for_output_of(call));
  }
  co_await rounds_.room();
  rounds_.leave_window();
}

}  // namespace meshard::detail
