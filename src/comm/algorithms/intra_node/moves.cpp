// The collectives on one node that move data without adding it.

#include <algorithm>
#include <cstring>

#include "comm/algorithms/intra_node/round_loop.hpp"
#include "comm/descriptors/mismatch.hpp"

namespace meshard::detail {
namespace {

using Form = MessageHeader::Form;

/// The first message of an all_to_all_v starts with the sender's count, which the receiver checks
/// against its own.
std::size_t count_prefix_bytes(bool uneven, std::size_t offset) {
  return uneven && offset == 0 ? sizeof(std::uint64_t) : 0;
}

}  // namespace

// all_gather, gather and broadcast: each member has at most one slice, the same for all readers.
Coroutine IntraNodeCollectives::gather(const Call& call) { return run_rounds<GatherPlan>(call); }

IntraNodeCollectives::GatherPlan::GatherPlan(const Call& call, int self, int size)
    : slices(call.output_slices(size)),
      input(call.input),
      output(call.output),
      own(slices.of(output, self)),
      dtype(call.transfer_dtype()),
      stores(kernels::host::stores_for(call.bytes_written())),
      sends(input.count() > 0 && (call.collective != Collective::gather || call.root != self)) {
  length = slices.longest();
  reads = call.root == kNobody || (call.root == self) == (call.collective == Collective::gather);
  if (slices.has_one_owner()) source = slices.owner();
}

IntraNodeCollectives::GatherPlan IntraNodeCollectives::make_plan(
    const Call& call, std::type_identity<GatherPlan> /*kind*/) {
  GatherPlan plan(call, self_, size_);
  plan.chunk = chunk_for(Pattern::broadcast, plan.dtype, plan.length, call.root != kNobody);
  const std::size_t bytes = plan.slices.longest() * size_of(plan.dtype);
  plan.eager = is_eager(Pattern::broadcast, bytes);
  if (plan.eager || !plan.sends || !may_zero_copy_) return plan;

  // The operating system's single copy cannot cast. A gather does not use it either: its senders
  // have nothing else to do, so staging costs them nothing.
  if (call.input.dtype() == call.output.dtype() && call.collective != Collective::gather) {
    plan.exposed = zero_copy_.for_copying(
        call, bytes, call.root == self_ ? tuners_.broadcast : tuners_.all_gather, plan.sample);
    return plan;
  }
  if (call.input.dtype() == plan.dtype) {
    plan.exposed = zero_copy_.in_shared_memory_or_staged(call.input, bytes,
                                                         tuners_.gather_or_widened, plan.sample);
    return plan;
  }
  // A narrowing cast is done once, by the sender, which can then expose its own slice of the
  // output. If the output exceeds the cache, the peers then read from memory, which staging avoids;
  // so the tuner decides.
  const Location in_shared_memory = zero_copy_.in_shared_memory(plan.own);
  ProtocolTuner& tuner = in_shared_memory ? tuners_.narrowed_in_shared_memory : tuners_.narrowed;
  plan.exposed = in_shared_memory && plan.stores == Stores::cached
                     ? in_shared_memory
                     : zero_copy_.if_tuner_chooses(call, plan.own, bytes, tuner, plan.sample);
  if (plan.exposed) plan.input = plan.own;
  return plan;
}

Form IntraNodeCollectives::post_chunk(const GatherPlan& plan, std::size_t offset,
                                      std::size_t count) {
  if (plan.exposed && offset == 0) {
    post_location(plan.exposed, plan.input.dtype());
    return Form::zero_copy;
  }
  if (plan.exposed || !plan.sends) {
    rounds_.post_nothing();
    return Form::nothing;
  }
  const ConstView piece = clamp(plan.input, offset, count);
  const std::size_t bytes = piece.count() * size_of(plan.dtype);
  const View staged(channel_.outbox(Pattern::broadcast, 0, bytes), piece.count(), plan.dtype);
  kernels::host::cast(piece, staged, plan.sample.stores());
  rounds_.post(Pattern::broadcast, Form::staged, bytes, plan.dtype);
  // Copy this rank's own slice now, while the peers are still posting.
  if (plan.own.count() > 0) {
    const bool reuses_cast = piece.dtype() != plan.dtype && plan.sample.stores() == Stores::cached;
    kernels::host::cast(reuses_cast ? staged : piece, clamp(plan.own, offset, count), plan.stores);
  }
  return Form::staged;
}

void IntraNodeCollectives::read_chunk(const GatherPlan& plan, std::size_t offset, std::size_t count,
                                      bool own_too) const {
  if (own_too && plan.own.count() > 0) {
    kernels::host::cast(clamp(plan.input, offset, count), clamp(plan.own, offset, count),
                        plan.stores);
  }
  // Each member starts at another peer, so that they do not all read the same memory at once.
  for (int peer = next(self_); plan.reads && peer != self_; peer = next(peer)) {
    receive(peer, Pattern::broadcast, 0, offset, plan.slices.of(plan.output, peer, offset, count),
            plan.stores);
  }
}

Coroutine IntraNodeCollectives::scatter(const Call& call) { return run_rounds<ScatterPlan>(call); }

IntraNodeCollectives::ScatterPlan::ScatterPlan(const Call& scatter_call, const Members& members)
    : call(scatter_call),
      sent(call.input_slices(members.size())),
      received(call.output_slices(members.size())),
      dtype(call.transfer_dtype()),
      stores(kernels::host::stores_for(call.bytes_written())),
      uneven(call.collective == Collective::all_to_all_v) {
  for (const int member : members.local_members()) {
    if (member != members.self) longest_sent = std::max(longest_sent, sent.count(member));
    length = std::max(length, received.count(member));
  }
  reads = call.root != members.self;
  if (received.has_one_owner()) source = received.owner();
  location_pattern = Pattern::scatter;
}

IntraNodeCollectives::ScatterPlan IntraNodeCollectives::make_plan(
    const Call& call, std::type_identity<ScatterPlan> /*kind*/) {
  ScatterPlan plan(call, members_);
  plan.chunk = chunk_for(Pattern::scatter, plan.dtype, plan.longest_sent, plan.source != kNobody);
  // This leaves room for the count that starts the first message, in whole cache lines.
  if (plan.uneven) plan.chunk -= elements_in(kCacheLine, plan.dtype);
  const std::size_t bytes = plan.longest_sent * size_of(plan.dtype);
  const bool is_short = is_eager(Pattern::scatter, bytes);
  // With uneven slices, no member knows what the others have to send.
  plan.eager = is_short && !plan.uneven;
  if (is_short || !may_zero_copy_ || call.input.count() == 0) return plan;

  if (call.input.dtype() == call.output.dtype()) {
    ProtocolTuner& tuner = call.root == self_ ? tuners_.scatter : tuners_.all_to_all;
    plan.exposed = zero_copy_.for_copying(call, bytes, tuner, plan.sample);
  } else {
    plan.exposed = zero_copy_.in_shared_memory_or_staged(call.input, bytes,
                                                         tuners_.scattered_with_cast, plan.sample);
  }
  return plan;
}

Form IntraNodeCollectives::post_chunk(const ScatterPlan& plan, std::size_t offset,
                                      std::size_t count) {
  const ConstView input = plan.call.input;
  if (plan.exposed ? offset > 0 : input.count() == 0 && !plan.uneven) {
    rounds_.post_nothing();
    return Form::nothing;
  }
  const std::size_t prefix = count_prefix_bytes(plan.uneven, offset);
  const std::size_t left = plan.longest_sent - std::min(offset, plan.longest_sent);
  const std::size_t bytes =
      prefix + (plan.exposed ? sizeof(Location) : std::min(left, count) * size_of(plan.dtype));
  for (int peer = next(self_); peer != self_; peer = next(peer)) {
    const int member = members_.local_members()[peer];
    std::byte* message = channel_.outbox(Pattern::scatter, peer, bytes);
    const std::uint64_t announced = plan.sent.count(member);
    if (prefix > 0) std::memcpy(message, &announced, sizeof(announced));
    if (plan.exposed) {
      const Location slice = {plan.exposed.kind, plan.exposed.offset + (plan.sent.start(member) *
                                                                        size_of(input.dtype()))};
      std::memcpy(message + prefix, &slice, sizeof(slice));
    } else {
      const ConstView piece = plan.sent.of(input, member, offset, count);
      kernels::host::cast(piece, {message + prefix, piece.count(), plan.dtype},
                          plan.sample.stores());
    }
  }
  if (plan.exposed) {
    rounds_.post(Pattern::scatter, Form::zero_copy, bytes, input.dtype());
    return Form::zero_copy;
  }
  rounds_.post(Pattern::scatter, left > count ? Form::continued : Form::staged, bytes, plan.dtype);
  // Copy this rank's own slice now, while the peers are still posting.
  copy_own_slice(plan, offset, count);
  return Form::staged;
}

void IntraNodeCollectives::copy_own_slice(const ScatterPlan& plan, std::size_t offset,
                                          std::size_t count) const {
  kernels::host::cast(plan.sent.of(plan.call.input, members_.self, offset, count),
                      plan.received.of(plan.call.output, members_.self, offset, count),
                      plan.stores);
}

void IntraNodeCollectives::check_counts(const ScatterPlan& plan) const {
  if (!plan.uneven) return;
  for (int peer = next(self_); peer != self_; peer = next(peer)) {
    std::uint64_t announced = 0;
    std::memcpy(&announced, channel_.inbox(Pattern::scatter, peer), sizeof(announced));
    const std::size_t expected = plan.received.count(members_.local_members()[peer]);
    if (announced == expected) continue;
    throw unequal_counts(members_.rank_of_local(peer), announced, members_.rank_of_local(self_),
                         expected);
  }
}

void IntraNodeCollectives::read_chunk(const ScatterPlan& plan, std::size_t offset,
                                      std::size_t count, bool own_too) const {
  if (own_too) copy_own_slice(plan, offset, count);
  for (int peer = next(self_); peer != self_; peer = next(peer)) {
    receive(peer, Pattern::scatter, count_prefix_bytes(plan.uneven, offset), offset,
            plan.received.of(plan.call.output, members_.local_members()[peer], offset, count),
            plan.stores);
  }
}

bool IntraNodeCollectives::needs_another_round(const ScatterPlan& plan, std::size_t done) const {
  if (!plan.exposed && done < plan.longest_sent) return true;
  if (!plan.uneven) return done < plan.longest_sent;
  for (int peer = next(self_); peer != self_; peer = next(peer)) {
    if (rounds_.header_from(peer).form == Form::continued) return true;
  }
  return false;
}

void IntraNodeCollectives::receive(int peer, Pattern pattern, std::size_t prefix,
                                   std::size_t offset, View target, Stores stores) const {
  if (target.count() == 0) return;
  if (peer_buffers_[peer]) {
    zero_copy_.copy(peer_buffers_[peer], offset, target, stores);
  } else {
    kernels::host::cast(
        {channel_.inbox(pattern, peer) + prefix, target.count(), rounds_.header_from(peer).dtype},
        target, stores);
  }
}

}  // namespace meshard::detail
