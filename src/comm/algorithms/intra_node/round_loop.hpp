#pragma once

#include "comm/algorithms/intra_node/intra_node_collectives.hpp"
#include "comm/algorithms/local_copy.hpp"

namespace meshard::detail {

/// The loop of the gathers and reductions on one node. In each round, a rank posts a chunk, waits
/// for the peers that it reads from, and reads their chunks. A rank that exposes its buffer posts
/// the buffer's location in the first round, and no data after that.
template <class Plan>
Coroutine IntraNodeCollectives::run_rounds(Plan plan) {
  const int source = plan.call.source();
  const int sink = plan.call.sink();
  const bool reads = source != self_ && (sink == kNobody || sink == self_);
  const std::size_t length = plan.slices.longest();
  // The forms of the first round, as far as this rank needs to know them.
  Form forms = MessageHeader::kStaged;
  Range range{.offset = 0, .count = plan.chunk};
  // Even a count of zero has one round, in which the ranks compare their calls.
  do {
    const bool is_first = range.offset == 0;
    if (!is_first) co_await kPause;
    Form own = MessageHeader::kNothing;
    if ((forms & MessageHeader::kStaged) != 0) {
      co_await rounds_.room();
      if (plan.exposed && is_first) {
        peers_.post(plan.exposed, plan.input.dtype());
        own = MessageHeader::kZeroCopy;
      } else if (plan.exposed || plan.input.count() == 0) {
        rounds_.post_nothing();
      } else {
        own = post_chunk(plan, range);
      }
      // A rank that reads nothing waits only to learn whether any other stages.
      const bool needs_all =
          source == kNobody && (reads || (is_first && own != MessageHeader::kStaged));
      const Awaiter arrival = needs_all ? rounds_.all()
                              : reads   ? rounds_.from(source)
                                        : rounds_.sent();
      if (is_first) plan.sample.pause();
      co_await arrival;
      if (is_first) {
        plan.sample.resume();
        forms = needs_all ? rounds_.forms() : reads ? rounds_.header_from(source).form : own;
        for (int peer = 0; reads && (forms & MessageHeader::kZeroCopy) != 0 && peer < size_;
             ++peer) {
          if (source == kNobody || source == peer) peers_.note_posted(peer);
        }
        // If no rank stages, no more rounds are needed, and each rank reads at its own pace.
        if ((forms & MessageHeader::kStaged) == 0) range.count = kLocalPiece;
      }
    }
    if (reads || source == self_)
      read_chunk(plan, range, /*own_too=*/own != MessageHeader::kStaged);
    range.offset += range.count;
  } while (range.offset < length);
  // The senders to one sink may not know whether another has exposed its buffer.
  if ((forms & MessageHeader::kZeroCopy) != 0 || sink != kNobody)
    co_await peers_.finish(static_cast<bool>(plan.exposed));
  plan.sample.finish();
}

}  // namespace meshard::detail
