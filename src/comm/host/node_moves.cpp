// The collectives on one node that move data without adding it.

#include <algorithm>
#include <cstring>

#include "comm/disagreement.hpp"
#include "comm/host/node_collectives.hpp"

namespace meshard::detail {
namespace {

using Form = Note::Form;

/// The first message of an all_to_all_v starts with the count that its sender has in mind.
std::size_t label_bytes(bool uneven, std::size_t offset) {
  return uneven && offset == 0 ? sizeof(std::uint64_t) : 0;
}

}  // namespace

// all_gather, gather and broadcast: each member has one slice, for all who read.
Routine NodeCollectives::share(const Call& call) {
  Share plan = plan_share(call);
  if (plan.input.data() != call.input.data()) {
    co_await cast_in_pieces(call.input, plan.own, Stores::cached);
  }
  const std::size_t longest = plan.slices.longest();
  std::size_t count = chunk_for(Pattern::broadcast, plan.dtype, longest, call.root != kNobody);
  Offers offers;
  // Even a count of zero has its round, in which the members compare their calls.
  for (std::size_t done = 0; done == 0 || done < longest; done += count) {
    if (done > 0) co_await kPause;
    Form form = Form::nothing;
    if (offers.any_staged) {
      co_await rounds_.room();
      form = post_shared(plan, done, count);
    }
    if (done == 0 && !plan.eager) {
      plan.trial.pause();
      co_await rounds_.all();
      plan.trial.resume();
      offers = read_offers(form, Pattern::broadcast);
      // When all have lent, the rest needs no rounds, so no member waits for another's pace.
      if (!offers.any_staged) count = kPiece;
    } else if (offers.any_staged) {
      co_await arrival(plan.reads, plan.slices);
    }
    collect_shared(plan, done, count, /*own_too=*/form != Form::staged);
  }
  if (offers.any_lent) co_await end_loans(static_cast<bool>(plan.lent));
  plan.trial.finish();
}

NodeCollectives::Share::Share(const Call& call, int self, int size)
    : slices(call.output_slices(size)),
      input(call.input),
      output(call.output),
      own(slices.of(output, self)),
      dtype(call.wire_dtype()),
      stores(kernels::host::stores_for(call.bytes_written())),
      sends(input.count() > 0 && (call.collective != Collective::gather || call.root != self)),
      reads(call.root == kNobody ||
            (call.root == self) == (call.collective == Collective::gather)) {}

NodeCollectives::Share NodeCollectives::plan_share(const Call& call) {
  Share plan(call, self_, size_);
  const std::size_t bytes = plan.slices.longest() * size_of(plan.dtype);
  plan.eager = is_eager(Pattern::broadcast, bytes);
  if (plan.eager || !plan.sends || !may_lend_) return plan;

  // The kernel's copy cannot cast. Where a sender has nothing else to do, it may as well stage.
  if (call.input.dtype() == call.output.dtype() && call.collective != Collective::gather) {
    plan.lent = loans_.for_copying(
        call, bytes, call.root == self_ ? choices_.broadcast : choices_.all_gather, plan.trial);
    return plan;
  }
  if (call.input.dtype() == plan.dtype) {
    plan.lent =
        loans_.in_window_or_staged(call.input, bytes, choices_.gather_or_widened, plan.trial);
    return plan;
  }
  // A narrowing cast is done once, by the sender, which can then lend its own slice of the output.
  // Beyond the cache, that costs the peers a read from memory which staging does not.
  const Location in_window = loans_.in_window(plan.own);
  CopyChoice& choice = in_window ? choices_.narrowed_in_window : choices_.narrowed;
  plan.lent = in_window && plan.stores == Stores::cached
                  ? in_window
                  : loans_.on_trial(call, plan.own, bytes, choice, plan.trial);
  if (plan.lent) plan.input = plan.own;
  return plan;
}

Form NodeCollectives::post_shared(const Share& plan, std::size_t offset, std::size_t count) {
  if (plan.lent && offset == 0) {
    post_location(plan.lent, plan.input.dtype());
    return Form::lent;
  }
  if (plan.lent || !plan.sends) {
    rounds_.post_nothing();
    return Form::nothing;
  }
  const ConstView piece = clamp(plan.input, offset, count);
  const std::size_t bytes = piece.count() * size_of(plan.dtype);
  const View staged(wire_.outbox(Pattern::broadcast, 0, bytes), piece.count(), plan.dtype);
  kernels::host::cast(piece, staged, plan.trial.stores());
  rounds_.post(Pattern::broadcast, Form::staged, bytes, plan.dtype);
  // Done while the peers are on their way.
  if (plan.own.count() > 0) {
    const bool spares_a_cast = piece.dtype() != plan.dtype && plan.trial.stores() == Stores::cached;
    kernels::host::cast(spares_a_cast ? staged : piece, clamp(plan.own, offset, count),
                        plan.stores);
  }
  return Form::staged;
}

void NodeCollectives::collect_shared(const Share& plan, std::size_t offset, std::size_t count,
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

Routine NodeCollectives::deal(const Call& call) {
  Deal plan = plan_deal(call);
  const bool rooted = plan.received.has_one_owner();
  std::size_t count = chunk_for(Pattern::scatter, plan.dtype, plan.longest_sent, rooted);
  // Room for the label, in whole cache lines.
  if (plan.uneven) count -= elements_in(kCacheLine, plan.dtype);
  Offers offers;
  bool in_rounds = true;
  for (std::size_t done = 0; in_rounds || done < plan.longest_received; done += count) {
    if (done > 0) co_await kPause;
    Form form = Form::nothing;
    if (in_rounds) {
      co_await rounds_.room();
      form = post_dealt(plan, done, count);
    }
    if (done == 0 && !plan.eager) {
      plan.trial.pause();
      co_await rounds_.all();
      plan.trial.resume();
      if (plan.uneven) check_counts(plan);
      offers = read_offers(form, Pattern::scatter);
      if (!offers.any_staged) count = kPiece;
    } else if (in_rounds) {
      co_await arrival(call.root != self_, plan.received);
    }
    collect_dealt(plan, done, count, /*own_too=*/form != Form::staged);
    in_rounds = in_rounds && offers.any_staged && needs_another_round(plan, done + count);
  }
  if (offers.any_lent) co_await end_loans(static_cast<bool>(plan.lent));
  plan.trial.finish();
}

NodeCollectives::Deal::Deal(const Call& dealt, const Members& members)
    : call(dealt),
      sent(call.input_slices(members.size())),
      received(call.output_slices(members.size())),
      dtype(call.wire_dtype()),
      stores(kernels::host::stores_for(call.bytes_written())),
      uneven(call.collective == Collective::all_to_all_v) {
  for (const int member : members.neighbours()) {
    if (member != members.self) longest_sent = std::max(longest_sent, sent.count(member));
    longest_received = std::max(longest_received, received.count(member));
  }
}

NodeCollectives::Deal NodeCollectives::plan_deal(const Call& call) {
  Deal plan(call, members_);
  const std::size_t bytes = plan.longest_sent * size_of(plan.dtype);
  const bool is_short = is_eager(Pattern::scatter, bytes);
  // With uneven slices, no member knows what the others have to send.
  plan.eager = is_short && !plan.uneven;
  if (is_short || !may_lend_ || call.input.count() == 0) return plan;

  if (call.input.dtype() == call.output.dtype()) {
    CopyChoice& choice = call.root == self_ ? choices_.scatter : choices_.all_to_all;
    plan.lent = loans_.for_copying(call, bytes, choice, plan.trial);
  } else {
    plan.lent = loans_.in_window_or_staged(call.input, bytes, choices_.dealt_with_cast, plan.trial);
  }
  return plan;
}

Form NodeCollectives::post_dealt(const Deal& plan, std::size_t offset, std::size_t count) {
  const ConstView input = plan.call.input;
  if (plan.lent ? offset > 0 : input.count() == 0 && !plan.uneven) {
    rounds_.post_nothing();
    return Form::nothing;
  }
  const std::size_t label = label_bytes(plan.uneven, offset);
  const std::size_t left = plan.longest_sent - std::min(offset, plan.longest_sent);
  const std::size_t bytes =
      label + (plan.lent ? sizeof(Location) : std::min(left, count) * size_of(plan.dtype));
  for (int peer = next(self_); peer != self_; peer = next(peer)) {
    const int member = members_.neighbours()[peer];
    std::byte* message = wire_.outbox(Pattern::scatter, peer, bytes);
    const std::uint64_t announced = plan.sent.count(member);
    if (label > 0) std::memcpy(message, &announced, sizeof(announced));
    if (plan.lent) {
      const Location slice = {
          plan.lent.window, plan.lent.offset + (plan.sent.start(member) * size_of(input.dtype()))};
      std::memcpy(message + label, &slice, sizeof(slice));
    } else {
      const ConstView piece = plan.sent.of(input, member, offset, count);
      kernels::host::cast(piece, {message + label, piece.count(), plan.dtype}, plan.trial.stores());
    }
  }
  if (plan.lent) {
    rounds_.post(Pattern::scatter, Form::lent, bytes, input.dtype());
    return Form::lent;
  }
  rounds_.post(Pattern::scatter, left > count ? Form::continued : Form::staged, bytes, plan.dtype);
  // Done while the peers are on their way.
  keep_own(plan, offset, count);
  return Form::staged;
}

void NodeCollectives::keep_own(const Deal& plan, std::size_t offset, std::size_t count) const {
  kernels::host::cast(plan.sent.of(plan.call.input, members_.self, offset, count),
                      plan.received.of(plan.call.output, members_.self, offset, count),
                      plan.stores);
}

void NodeCollectives::check_counts(const Deal& plan) const {
  for (int peer = next(self_); peer != self_; peer = next(peer)) {
    std::uint64_t announced = 0;
    std::memcpy(&announced, wire_.inbox(Pattern::scatter, peer), sizeof(announced));
    const std::size_t expected = plan.received.count(members_.neighbours()[peer]);
    if (announced == expected) continue;
    throw unequal_counts(members_.rank_of_neighbour(peer), announced,
                         members_.rank_of_neighbour(self_), expected);
  }
}

void NodeCollectives::collect_dealt(const Deal& plan, std::size_t offset, std::size_t count,
                                    bool own_too) const {
  if (own_too) keep_own(plan, offset, count);
  for (int peer = next(self_); peer != self_; peer = next(peer)) {
    receive(peer, Pattern::scatter, label_bytes(plan.uneven, offset), offset,
            plan.received.of(plan.call.output, members_.neighbours()[peer], offset, count),
            plan.stores);
  }
}

bool NodeCollectives::needs_another_round(const Deal& plan, std::size_t done) const {
  if (!plan.lent && done < plan.longest_sent) return true;
  if (!plan.uneven) return done < plan.longest_sent;
  for (int peer = next(self_); peer != self_; peer = next(peer)) {
    if (rounds_.note_from(peer).form == Form::continued) return true;
  }
  return false;
}

void NodeCollectives::receive(int peer, Pattern pattern, std::size_t label, std::size_t offset,
                              View target, Stores stores) const {
  if (target.count() == 0) return;
  if (loan_of_[peer]) {
    loans_.copy(loan_of_[peer], offset, target, stores);
  } else {
    kernels::host::cast(
        {wire_.inbox(pattern, peer) + label, target.count(), rounds_.note_from(peer).dtype}, target,
        stores);
  }
}

}  // namespace meshard::detail
