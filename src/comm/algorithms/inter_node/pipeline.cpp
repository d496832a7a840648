#include "comm/algorithms/inter_node/pipeline.hpp"

#include <algorithm>

namespace meshard::detail {

Pipeline::Pipeline(IntraNodeCollectives* on_node, const Members& members,
                   const GroupChannel& channel, const NetworkPlan& plan, TreeSum& sum,
                   StorePolicy stores)
    : on_node_(on_node),
      members_(members),
      plan_(plan),
      sum_(sum),
      stores_(stores),
      node_(members.node_of[members.self]),
      nodes_(static_cast<int>(members.nodes.size())),
      local_size_(members.local_members().size()),
      shares_(members),
      terms_(local_size_) {
  // A row has at most two messages for each member of the smallest node, and one may be short.
  const std::size_t most = 2 * members.nodes.size() * 3;
  for (std::size_t step = 0; step < kLag; ++step) {
    inward_.emplace_back(channel, most);
    outward_.emplace_back(channel, most);
  }
}

Pipeline::Source Pipeline::source_of(const Call& call) {
  if (reduces(call.collective)) return Source::sum;
  return call.source() != kNobody ? Source::root : Source::owners;
}

Pipeline::Sink Pipeline::sink_of(const Call& call) {
  if (scatters(call.collective)) return Sink::owners;
  return call.sink() != kNobody ? Sink::root : Sink::all;
}

DirectAccess Pipeline::prepare(const Call& call, bool into_node_copy) {
  const bool adds = reduces(call.collective);
  Flow& flow = flow_;
  flow = {.call = &call,
          .source = source_of(call),
          .sink = sink_of(call),
          .root_node = call.root != kNobody ? members_.node_of[call.root] : kNobody,
          .wide = adds ? call.wide_dtype() : call.transfer_dtype(),
          .into_node_copy = into_node_copy};
  flow.result = adds && flow.sink != Sink::owners ? call.signature.output_dtype : flow.wide;
  // Between two nodes, sharing out a broadcast or a reduce would send the same bytes in two stages.
  const bool root_owns_all = nodes_ == 2 && (call.collective == Collective::broadcast ||
                                             call.collective == Collective::reduce);
  flow.goes_inward = flow.source != Source::owners && (adds || !root_owns_all);
  flow.goes_outward = flow.sink != Sink::owners && (!adds || !root_owns_all);
  shares_.divide(call, root_owns_all ? flow.root_node : kNobody);

  const std::size_t rows = (lags_for(kLag).drain + 1) * (adds ? 2 : 1) * nodes_;
  cut_into_steps(std::min(plan_.window_bytes / rows, plan_.longest_row), plan_.messages.longest);
  if (on_node_ != nullptr) {
    // A chain takes a hop for each member, which a short call would notice.
    const std::size_t with_terms = rows_bytes() + (local_size_ * pitch_of(call.input.bytes()));
    flow.stages_terms =
        adds && local_size_ > 2 && flow.steps == 1 && with_terms <= plan_.window_bytes;
    on_node_->rounds().channel().prepare_window(flow.stages_terms ? with_terms : rows_bytes());
  }
  if (!shares_.are_contiguous()) return {};
  return {.input = on_node_ == nullptr && call.input.dtype() == call.sent_dtype(),
          .output = (on_node_ == nullptr || into_node_copy) && call.output.dtype() == flow.result};
}

Pipeline::Lags Pipeline::lags_for(std::size_t steps) const {
  Lags lags{.messages = std::min(kLag, steps)};
  // A round lies between the wait for a step's messages and the work on them, and between that work
  // and the next sends.
  const std::size_t combining = flow_.source == Source::sum ? 1 : 0;
  lags.outward = flow_.goes_inward ? lags.messages + combining : 0;
  lags.drain = lags.outward + (flow_.goes_outward ? lags.messages : 0) + 1;
  return lags;
}

void Pipeline::cut_into_steps(std::size_t row_bytes, std::size_t longest_message) {
  // Shorter messages spread a row over more members, and so over the node's network cards.
  const std::size_t message_bytes = round_down(
      std::clamp(row_bytes / plan_.fewest_on_a_node,
                 std::min(2 * plan_.messages.longest_copied, longest_message), longest_message),
      kCacheLine);
  row_bytes = round_down(row_bytes, row_bytes > message_bytes ? message_bytes : kCacheLine);
  flow_.message = elements_in(message_bytes, flow_.wide);
  flow_.row = std::clamp<std::size_t>(shares_.longest(), 1, elements_in(row_bytes, flow_.wide));
  flow_.steps = ceil_div(shares_.longest(), flow_.row);
  flow_.lags = lags_for(flow_.steps);
}

// Without staging, the window does not limit a row.
void Pipeline::cut_for_direct_moves() {
  const MessageSizes& sizes = plan_.messages;
  if (flow_.source == Source::root && nodes_ == 2) {
    cut_into_steps(sizes.longest_one_way, sizes.longest_one_way);
  } else {
    cut_into_steps(plan_.longest_row, sizes.longest);
  }
}

// Until a stage starts, its unsigned step number wraps round, and so is not below `steps`.
bool Pipeline::is_due(std::size_t iteration, std::size_t lag) const {
  return iteration - lag < flow_.steps;
}

void Pipeline::work_on_rows(std::size_t iteration) {
  const bool adds = flow_.source == Source::sum;
  const Lags& lags = flow_.lags;
  if (!adds && is_due(iteration, 0)) fill_with_data(iteration);
  if (adds && is_due(iteration, lags.outward)) combine(iteration - lags.outward);
  if (is_due(iteration, lags.drain)) drain(iteration - lags.drain, /*rows_in_input=*/false);
}

void Pipeline::start_messages(std::size_t iteration) {
  if (flow_.goes_inward && is_due(iteration, 0)) send_inward(iteration);
  if (flow_.goes_outward && is_due(iteration, flow_.lags.outward))
    send_outward(iteration - flow_.lags.outward);
  // Rows that lie in the input need no message, so they are copied while the others travel.
  if (is_due(iteration, 0) && flow_.direct.input && flow_.source != Source::sum)
    drain(iteration, /*rows_in_input=*/true);
}

Coroutine Pipeline::run(DirectAccess direct, std::span<std::byte> window) {
  Flow& flow = flow_;
  flow.direct = direct;
  flow.window = window.data();
  const bool adds = flow.source == Source::sum;
  if (direct.on_all_members && !adds) cut_for_direct_moves();
  const bool fills_with_sums = adds && (on_node_ != nullptr || !direct.input);
  const Lags lags = flow.lags;
  const std::size_t iterations = flow.steps > 0 ? flow.steps + lags.drain : 0;
  for (std::size_t iteration = 0; iteration < iterations; ++iteration) {
    if (fills_with_sums && is_due(iteration, 0)) co_await fill_with_sums(iteration);
    work_on_rows(iteration);
    if (iteration + 1 == iterations) break;
    if (flow.goes_inward && is_due(iteration, lags.messages))
      co_await inward_[(iteration - lags.messages) % kLag].finished();
    if (flow.goes_outward && is_due(iteration, lags.outward + lags.messages))
      co_await outward_[(iteration - lags.outward - lags.messages) % kLag].finished();
    if (on_node_ != nullptr) co_await on_node_->rounds().barrier();
    start_messages(iteration);
    if (iteration + 1 < flow.steps) co_await kPause;
  }
  if (on_node_ != nullptr) co_await leave_window();
}

Coroutine Pipeline::leave_window() {
  Rounds& rounds = on_node_->rounds();
  co_await rounds.room();
  rounds.leave_window();
  // The members have drained a part of their shared copy each.
  if (flow_.into_node_copy && !flow_.direct.output) co_await rounds.all();
}

void Pipeline::send_inward(std::size_t step) {
  MessageBatch& batch = inward_[step % kLag];
  const bool adds = flow_.source == Source::sum;
  for (int distance = 1; distance < nodes_; ++distance) {
    const int from = (node_ + nodes_ - distance) % nodes_;
    const int to = (node_ + distance) % nodes_;
    if (adds || from == flow_.root_node) {
      receive_row(batch, adds ? incoming_sums(step, from) : results(step, node_), from,
                  Traffic::to_owner);
    }
    if (adds || node_ == flow_.root_node) {
      send_row(batch, adds ? sums_to_send(step, to) : results_to_read(step, to), to,
               Traffic::to_owner, step);
    }
  }
}

void Pipeline::send_outward(std::size_t step) {
  MessageBatch& batch = outward_[step % kLag];
  const auto needs_results = [&](int node) {
    if (flow_.sink == Sink::root) return node == flow_.root_node;
    return flow_.source != Source::root || node != flow_.root_node;
  };
  for (int distance = 1; distance < nodes_; ++distance) {
    const int from = (node_ + nodes_ - distance) % nodes_;
    const int to = (node_ + distance) % nodes_;
    if (needs_results(node_)) receive_row(batch, results(step, from), from, Traffic::from_owner);
    if (needs_results(to))
      send_row(batch, results_to_read(step, node_), to, Traffic::from_owner, step);
  }
}

// Message m of a row that goes d nodes forward has the turn m + d. On each of the two nodes, the
// member whose index is that turn, modulo their number, sends or receives it.
void Pipeline::send_row(MessageBatch& batch, ConstView row, int to, Traffic kind,
                        std::size_t step) const {
  // A synchronous step now and then keeps a sender from running far ahead, which would fill the
  // receiver's queue of unexpected messages.
  // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a slot has a row for each node.
  const bool waits = (step + 1) % std::max(kMostUnexpectedBytes / slot_bytes(), kLag) == 0;
  const std::vector<int>& receivers = members_.nodes[to];
  std::size_t turn = (to + nodes_ - node_) % nodes_;
  for (std::size_t done = 0; done < row.count(); done += flow_.message, ++turn) {
    if (std::cmp_equal(turn % local_size_, members_.local_index))
      batch.send(clamp(row, done, flow_.message), receivers[turn % receivers.size()], kind, waits);
  }
}

void Pipeline::receive_row(MessageBatch& batch, View row, int from, Traffic kind) const {
  const std::vector<int>& senders = members_.nodes[from];
  std::size_t turn = (node_ + nodes_ - from) % nodes_;
  for (std::size_t done = 0; done < row.count(); done += flow_.message, ++turn) {
    if (std::cmp_equal(turn % local_size_, members_.local_index))
      batch.receive(clamp(row, done, flow_.message), senders[turn % senders.size()], kind);
  }
}

// A long message starts to move only when its receiver calls MPI.
void Pipeline::let_messages_advance() {
  for (std::size_t step = 0; step < kLag; ++step) {
    inward_[step].is_met();
    outward_[step].is_met();
  }
}

void Pipeline::abandon(const BufferKeeper& keeper) {
  for (std::size_t step = 0; step < kLag; ++step) {
    inward_[step].abandon(keeper);
    outward_[step].abandon(keeper);
  }
}

}  // namespace meshard::detail
