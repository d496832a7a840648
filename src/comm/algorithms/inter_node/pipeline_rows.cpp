// Where the Pipeline's rows lie, and the work on them.

#include <algorithm>

#include "comm/algorithms/inter_node/pipeline.hpp"

namespace meshard::detail {
namespace {

// A step's slot in the window has a row for each node in each of these areas. The results take the
// place of the outgoing sums, which have been sent by then.
constexpr std::size_t kResults = 0;
constexpr std::size_t kOutgoingSums = 0;
constexpr std::size_t kIncomingSums = 1;

/// The elements that one of a node's members works on, of so many in all.
std::size_t part_of(std::size_t count, std::size_t members) {
  return round_up(ceil_div(count, members), kCacheLine / 2);
}

}  // namespace

std::size_t Pipeline::pitch() const {
  return round_up(flow_.row * size_of(flow_.wide), kCacheLine);
}

std::size_t Pipeline::slot_bytes() const {
  return (flow_.source == Source::sum ? 2 : 1) * pitch() * nodes_;
}

std::size_t Pipeline::rows_bytes() const {
  return std::min(flow_.steps, flow_.lags.drain + 1) * slot_bytes();
}

std::size_t Pipeline::count_of(std::size_t step, int node) const {
  const std::size_t all = shares_.count(node);
  return std::min(flow_.row, all - std::min(all, step * flow_.row));
}

View Pipeline::in_window(std::size_t step, std::size_t area, int node, std::size_t count,
                         DType dtype) const {
  const std::size_t slot = step % (flow_.lags.drain + 1) * slot_bytes();
  return {count > 0 ? flow_.window + slot + (((area * nodes_) + node) * pitch()) : nullptr, count,
          dtype};
}

// A rank that is alone on its node has nothing to add, so its terms cross the network unwidened.

View Pipeline::outgoing_sums(std::size_t step, int node) const {
  if (node == node_) return incoming_sums(step, node);
  return in_window(step, kOutgoingSums, node, count_of(step, node),
                   local_size_ == 1 ? flow_.call->input.dtype() : flow_.wide);
}

// One other node's sums can arrive where their result will go, which saves a row's room in the
// cache.
bool Pipeline::receives_sums_in_output(int from) const {
  const Call& call = *flow_.call;
  return flow_.direct.output && from == (node_ + 1) % nodes_ && !call.accumulate &&
         call.input.dtype() == flow_.wide && flow_.result == flow_.wide &&
         !overlap(call.input, call.output);
}

View Pipeline::incoming_sums(std::size_t step, int from) const {
  if (receives_sums_in_output(from)) return results(step, node_);
  return in_window(step, kIncomingSums, from, count_of(step, node_),
                   members_.nodes[from].size() == 1 ? flow_.call->input.dtype() : flow_.wide);
}

ConstView Pipeline::sums_to_send(std::size_t step, int node) const {
  if (!flow_.direct.input && (node != node_ || local_size_ > 1)) return outgoing_sums(step, node);
  return clamp(flow_.call->input, shares_.start(node) + (step * flow_.row), count_of(step, node));
}

bool Pipeline::lies_in_input(int node) const {
  return flow_.direct.input &&
         (flow_.source == Source::root || (flow_.source == Source::owners && node == node_));
}

View Pipeline::results(std::size_t step, int node) const {
  const std::size_t count = count_of(step, node);
  if (!flow_.direct.output || (flow_.sink == Sink::owners && node != node_))
    return in_window(step, kResults, node, count, flow_.result);
  const std::size_t start = flow_.sink == Sink::owners ? 0 : shares_.start(node);
  return clamp(flow_.call->output, start + (step * flow_.row), count);
}

ConstView Pipeline::results_to_read(std::size_t step, int node) const {
  if (!lies_in_input(node)) return results(step, node);
  const std::size_t start = flow_.source == Source::owners ? 0 : shares_.start(node);
  return clamp(flow_.call->input, start + (step * flow_.row), count_of(step, node));
}

bool Pipeline::combines_into_output() const {
  return flow_.source == Source::sum && local_size_ == 1 && !flow_.goes_outward;
}

void Pipeline::fill_with_data(std::size_t step) {
  const ConstView input = flow_.call->input;
  if (flow_.direct.input || input.count() == 0) return;
  const auto copy = [&](const NodeShares::Run& run, int node) {
    kernels::host::cast(input.slice(run.in_buffer, run.count),
                        results(step, node).slice(run.in_piece, run.count));
  };
  if (flow_.source == Source::owners) {
    copy(shares_.own_run(step * flow_.row, flow_.row), node_);
    return;
  }
  for (int node = 0; node < nodes_; ++node) {
    for (const NodeShares::Run& run : shares_.runs_of(node, step * flow_.row, flow_.row))
      copy(run, node);
  }
}

Coroutine Pipeline::fill_with_sums(std::size_t step) {
  if (flow_.stages_terms) {
    co_await add_staged_terms();
    co_return;
  }
  const Call& call = *flow_.call;
  const std::size_t piece =
      on_node_ != nullptr
          ? on_node_->chain().piece_for(flow_.row * nodes_, call.input.dtype(), flow_.wide)
          : 0;
  for (int node = 0; node < nodes_; ++node) {
    if (on_node_ == nullptr && node == node_) continue;
    for (const NodeShares::Run& run : shares_.runs_of(node, step * flow_.row, flow_.row)) {
      const ConstView terms = call.input.slice(run.in_buffer, run.count);
      const View sums = outgoing_sums(step, node).slice(run.in_piece, run.count);
      if (on_node_ == nullptr) {
        kernels::host::cast(terms, sums);
      } else {
        co_await on_node_->chain().add(terms, sums, call.op, piece);
      }
    }
    if (on_node_ != nullptr) let_messages_advance();
  }
}

// For a call of one step. Each member copies its input behind the rows, and adds up one part of
// all.
Coroutine Pipeline::add_staged_terms() {
  const Call& call = *flow_.call;
  const ConstView input = call.input;
  const auto staged = [&](std::size_t member, std::size_t offset) {
    return flow_.window + rows_bytes() + (member * pitch_of(input.bytes())) +
           (offset * size_of(input.dtype()));
  };
  kernels::host::cast(input, {staged(members_.local_index, 0), input.count(), input.dtype()});
  co_await on_node_->rounds().barrier();
  const std::size_t part = part_of(input.count(), local_size_);
  const std::size_t first = members_.local_index * part;
  for (int node = 0; node < nodes_; ++node) {
    for (const NodeShares::Run& run : shares_.runs_of(node, 0, flow_.row)) {
      const std::size_t begin = std::max(first, run.in_buffer);
      const std::size_t end = std::min(first + part, run.in_buffer + run.count);
      if (begin >= end) continue;
      for (std::size_t member = 0; member < local_size_; ++member)
        terms_[member] = staged(member, begin);
      kernels::host::reduce({.inputs = terms_,
                             .input_dtype = input.dtype(),
                             .output = outgoing_sums(0, node).slice(
                                 run.in_piece + begin - run.in_buffer, end - begin),
                             .op = call.op});
    }
  }
}

void Pipeline::combine(std::size_t step) {
  const Call& call = *flow_.call;
  const std::size_t count = count_of(step, node_);
  const std::size_t part = part_of(count, local_size_);
  const std::size_t first = members_.local_index * part;
  if (first >= count) return;
  for (int node = 0; node < nodes_; ++node) {
    const ConstView sums =
        clamp(node == node_ ? sums_to_send(step, node) : ConstView(incoming_sums(step, node)),
              first, part);
    sum_[node] = {sums.data(), sums.dtype()};
  }
  if (combines_into_output()) {
    const bool is_cached = receives_sums_in_output((node_ + 1) % nodes_);
    sum_.add(flow_.wide,
             epilogue_of(call, members_, {}, flow_.wide, call.output.slice(step * flow_.row, count),
                         is_cached ? kernels::host::Stores::cached : stores_.for_output_of(call)));
    return;
  }
  const View output = clamp(results(step, node_), first, part);
  // The epilogue of a reduce_scatter may need the old output, which only its owner has.
  sum_.add(flow_.wide, flow_.sink == Sink::owners
                           ? kernels::host::Reduction{.inputs = {}, .output = output, .op = call.op}
                           : epilogue_of(call, members_, {}, flow_.wide, output));
}

void Pipeline::drain(std::size_t step, bool rows_in_input) {
  const Call& call = *flow_.call;
  if (call.output.count() == 0 || combines_into_output()) return;
  const kernels::host::Stores stores = stores_.for_output_of(call);
  const auto copy = [&](const NodeShares::Run& run, int node) {
    if (run.count == 0 || lies_in_input(node) != rows_in_input) return;
    const ConstView row = results_to_read(step, node).slice(run.in_piece, run.count);
    const View output = call.output.slice(run.in_buffer, run.count);
    if (flow_.source == Source::sum && flow_.sink == Sink::owners) {
      const std::array sums = {row.data()};
      kernels::host::reduce(epilogue_of(call, members_, sums, row.dtype(), output, stores));
    } else {
      kernels::host::cast(row, output, stores);
    }
  };
  if (flow_.sink == Sink::owners) {
    copy(shares_.own_run(step * flow_.row, flow_.row), node_);
    return;
  }
  for (int node = 0; node < nodes_; ++node) {
    if (flow_.into_node_copy && std::cmp_not_equal(node % local_size_, members_.local_index))
      continue;
    for (const NodeShares::Run& run : shares_.runs_of(node, step * flow_.row, flow_.row))
      copy(run, node);
    if (on_node_ != nullptr) let_messages_advance();
  }
}

}  // namespace meshard::detail
