#pragma once

#include <type_traits>

#include "comm/algorithms/intra_node/intra_node_collectives.hpp"

namespace meshard::detail {

/// The loop of the gathers, scatters and reductions on one node. In each round, a rank posts a
/// chunk, waits for the peers that it reads from, and reads their chunks. A rank that exposes its
/// buffer posts the buffer's location in the first round, and no data after that.
template <class Plan>
Coroutine IntraNodeCollectives::run_rounds(const Call& call) {
  Plan plan = make_plan(call, std::type_identity<Plan>());
  if constexpr (std::is_same_v<Plan, GatherPlan>) {
    if (plan.input.data() != call.input.data())
      co_await cast_in_pieces(call.input, plan.own, Stores::cached);
  }
  std::size_t count = plan.chunk;
  Protocols protocols;
  // Even a count of zero has one round, in which the ranks compare their calls.
  bool in_rounds = true;
  for (std::size_t done = 0; in_rounds || done < plan.length; done += count) {
    if (done > 0) co_await kPause;
    MessageHeader::Form form = MessageHeader::Form::nothing;
    if (in_rounds) {
      co_await rounds_.room();
      form = post_chunk(plan, done, count);
    }
    if (done == 0 && !plan.eager) {
      plan.sample.pause();
      co_await rounds_.all();
      plan.sample.resume();
      if constexpr (std::is_same_v<Plan, ScatterPlan>) check_counts(plan);
      protocols = read_protocols(form, plan.location_pattern);
      // If no rank stages, no more rounds are needed, and each rank reads at its own pace.
      if (!protocols.any_staged) count = kPiece;
    } else if (in_rounds) {
      co_await arrival(plan);
    }
    read_chunk(plan, done, count, /*own_too=*/form != MessageHeader::Form::staged);
    if constexpr (std::is_same_v<Plan, ScatterPlan>) {
      in_rounds = in_rounds && protocols.any_staged && needs_another_round(plan, done + count);
    } else {
      in_rounds = protocols.any_staged && done + count < plan.length;
    }
  }
  if (protocols.any_exposed) co_await end_zero_copy(static_cast<bool>(plan.exposed));
  plan.sample.finish();
}

}  // namespace meshard::detail
