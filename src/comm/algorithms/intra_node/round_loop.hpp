#pragma once

#include "comm/algorithms/intra_node/intra_node_collectives.hpp"
#include "comm/algorithms/local_copy.hpp"

namespace meshard::detail {

template <class Plan>
MessageHeader::Form IntraNodeCollectives::post_round(const Plan& plan, Range range) {
  if (plan.exposed && range.offset == 0) {
    peers_.post(plan.exposed, plan.input.dtype());
    return MessageHeader::kZeroCopy;
  }
  if (!plan.exposed && plan.input.count() > 0) return post_chunk(plan, range);
  rounds_.post_nothing();
  return MessageHeader::kNothing;
}

inline Awaiter IntraNodeCollectives::arrival(const Call& call, bool needs_all) {
  if (needs_all) return rounds_.all();
  return call.needs_peers(self_) ? rounds_.from(call.source()) : rounds_.sent();
}

inline MessageHeader::Form IntraNodeCollectives::note_first_round(const Call& call, bool needs_all,
                                                                  Form own) {
  if (!call.needs_peers(self_)) return needs_all ? rounds_.forms() : own;
  if (!needs_all) {
    peers_.note_posted(call.source());
    return rounds_.header_from(call.source()).form;
  }
  return peers_.note_all_posted();
}

/// The loop of the gathers and reductions on one node. In each round, a rank posts a chunk, waits
/// for the peers that it reads from, and reads their chunks. A rank that exposes its buffer posts
/// the buffer's location in the first round, and no data after that.
template <class Plan>
Coroutine IntraNodeCollectives::run_rounds(Plan plan) {
  const bool reads = plan.call.needs_peers(self_);
  const std::size_t length = plan.slices.longest();
  // The forms of the first round, as far as this rank needs to know them.
  Form forms = MessageHeader::kStaged;
  Range range{.offset = 0, .count = plan.chunk};
  // Even a count of zero has one round, in which the ranks compare their calls.
  do {
    const bool is_first = range.offset == 0;
    if (!is_first) co_await kPause;
    const bool has_round = (forms & MessageHeader::kStaged) != 0;
    if (has_round) {
      co_await rounds_.room();
      const Form own = post_round(plan, range);
      // This is done while the peers are still posting.
      if (own != MessageHeader::kStaged) copy_own(plan, range);
      // A rank that reads nothing waits only to learn whether any other stages.
      const bool needs_all =
          plan.call.source() == kNobody && (reads || (is_first && own != MessageHeader::kStaged));
      if (is_first) plan.sample.pause();
      co_await arrival(plan.call, needs_all);
      if (is_first) {
        plan.sample.resume();
        forms = note_first_round(plan.call, needs_all, own);
      }
    }
    // If no rank stages, no more rounds are needed, and each rank reads at its own pace.
    if (!has_round) {
      range.count = kLocalPiece;
      copy_own(plan, range);
    }
    if (reads) read_chunk(plan, range);
    range.offset += range.count;
  } while (range.offset < length);
  // Ranks that only send may not know whether another has exposed its buffer.
  if ((forms & MessageHeader::kZeroCopy) != 0 || plan.call.sink() != kNobody ||
      scans(plan.call.collective))
    co_await peers_.finish(static_cast<bool>(plan.exposed));
  plan.sample.finish();
}

}  // namespace meshard::detail
