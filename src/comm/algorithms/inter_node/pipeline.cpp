#include "comm/algorithms/inter_node/pipeline.hpp"

#include <algorithm>
#include <cstring>

#include "comm/algorithms/epilogue.hpp"

namespace meshard::detail {

struct Pipeline::Part {
  int slice;
  std::size_t in_slice;  ///< Offsets, in elements.
  std::size_t in_rows;
  std::size_t count;

  template <class Byte>
  [[nodiscard]] auto at(Byte* first, std::size_t skipped, DType dtype) const {
    using Void = std::conditional_t<std::is_const_v<Byte>, const void, void>;
    return BasicView<Void>(first + ((in_rows - skipped) * size_of(dtype)), count, dtype);
  }
};

Pipeline::Pipeline(Rounds& rounds, const Members& members, const SliceLeaders& slice_leaders,
                   StagingRing& ring)
    : rounds_(rounds),
      members_(members),
      slice_leaders_(slice_leaders),
      ring_(ring),
      node_(members.node_of[members.self]),
      own_row_(std::ranges::find(slice_leaders.led_slices(), members.self) -
               slice_leaders.led_slices().begin()),
      rows_of_node_(
          std::ranges::max(slice_leaders.slices_led_by, {}, &std::vector<int>::size).size()),
      terms_(rounds.size()),
      sums_(members.nodes.size()) {}

Coroutine Pipeline::run(const Call& call, bool into_node_copy) {
  const Flow flow = plan(call, into_node_copy);
  const std::size_t steps = ceil_div(flow.slices.longest(), flow.longest_row);
  const std::size_t finish_lag = flow.source == Source::owners ? 0 : StagingRing::kLag;
  const std::size_t distribute_lag =
      finish_lag + (flow.sink == Sink::owners ? 0 : StagingRing::kLag);
  // Until a stage starts, its unsigned step number wraps round, and so is not below `steps`.
  for (std::size_t iteration = 0; iteration < steps + distribute_lag; ++iteration) {
    if (iteration < steps && flow.source != Source::owners)
      co_await gather_to_leaders(step_of(flow, iteration));
    if (iteration - finish_lag < steps) {
      const Step step = step_of(flow, iteration - finish_lag);
      co_await step.slot.inward.finished();
      finish_slice(step);
    }
    if (iteration - distribute_lag < steps && flow.sink != Sink::owners) {
      const Step step = step_of(flow, iteration - distribute_lag);
      co_await step.slot.outward.finished();
      co_await distribute(step);
    }
    co_await kPause;
  }
}

Pipeline::Flow Pipeline::plan(const Call& call, bool into_node_copy) const {
  using enum Collective;
  const Collective kind = call.collective;
  const int size = members_.size();
  const bool scatters = kind == reduce_scatter || kind == reduce_scatter_v || kind == scatter;
  const bool whole = kind == all_reduce || kind == reduce || kind == broadcast;
  const std::size_t count = call.signature.count;
  const auto slices = [&] {
    if (whole) return Slices::even(round_up(ceil_div(count, size), kCacheLine), count);
    return scatters ? call.input_slices(size) : call.output_slices(size);
  };
  Flow flow{.call = call,
            .slices = slices(),
            .source = kind == broadcast || kind == scatter ? Source::root : Source::owners,
            .sink = kind == reduce || kind == gather ? Sink::root : Sink::all,
            .term = call.transfer_dtype(),
            .wide = call.transfer_dtype(),
            .result = call.transfer_dtype(),
            .into_node_copy = into_node_copy};
  if (scatters) flow.sink = Sink::owners;
  if (reduces(kind)) {
    flow.source = Source::sum;
    flow.term = call.input.dtype();
    flow.result = call.signature.output_dtype;
    flow.wide = accumulator_of(flow.term, flow.result);
  }
  flow.longest_row = ring_.row_bytes() / size_of(flow.wide);
  return flow;
}

Pipeline::Step Pipeline::step_of(const Flow& flow, std::size_t number) const {
  const std::size_t offset = number * flow.longest_row;
  return {.flow = flow,
          .slot = ring_.slot_of(number),
          .offset = offset,
          .row = std::min(flow.longest_row, flow.slices.longest() - offset),
          .waits_for_receivers = ring_.waits_for_receivers(number)};
}

/// A leader has a row for each slice that it leads. This calls body(Part) for each slice's data in
/// the elements [offset, offset + count) of those rows. `leader` is an index on this node.
template <class Body>
void Pipeline::for_each_part(const Step& step, int leader, std::size_t offset, std::size_t count,
                             const Body& body) const {
  const std::vector<int>& slices = slice_leaders_.slices_led_by[leader];
  for (std::size_t index = offset / step.row;
       index < slices.size() && index * step.row < offset + count; ++index) {
    const std::size_t row_start = index * step.row;
    const std::size_t begin = std::max(row_start, offset);
    const std::size_t end = std::min(row_start + step.count(slices[index]), offset + count);
    if (begin < end) body(Part{slices[index], step.offset + begin - row_start, begin, end - begin});
  }
}

// A rank that is alone on its node has nothing to add, so its terms cross the network unwidened.
DType Pipeline::partial_dtype(const Flow& flow, int node) const {
  return members_.nodes[node].size() == 1 ? flow.term : flow.wide;
}

bool Pipeline::gets_results(const Flow& flow, int node) const {
  if (flow.sink == Sink::root) return node == root_node(flow);
  return flow.source != Source::root || node != root_node(flow);
}

Coroutine Pipeline::gather_to_leaders(Step step) {
  const Flow& flow = step.flow;
  const bool adds_up = flow.source == Source::sum;
  const std::size_t all = adds_up || root_node(flow) == node_ ? rows_of_node_ * step.row : 0;
  const std::size_t chunk =
      rounds_.size() == 1
          ? all
          : rounds_.channel().capacity(NodeChannel::Pattern::scatter) / size_of(flow.term);
  for (std::size_t done = 0; done < all; done += chunk) {
    co_await rounds_.room();
    post_terms(step, done, std::min(chunk, all - done));
    const Awaiter terms =
        adds_up ? rounds_.all() : rounds_.from(members_.index_on_node(flow.call.root));
    co_await terms;
    take_terms(step, done, chunk);
  }
  send_inward(step);
}

void Pipeline::post_terms(const Step& step, std::size_t offset, std::size_t count) {
  const Flow& flow = step.flow;
  if (flow.call.input.count() == 0) {
    rounds_.post_nothing();
    return;
  }
  const std::size_t bytes = count * size_of(flow.term);
  for (int leader = 0; leader < rounds_.size(); ++leader) {
    if (leader == rounds_.self()) continue;
    std::byte* message = rounds_.channel().outbox(NodeChannel::Pattern::scatter, leader, bytes);
    for_each_part(step, leader, offset, count, [&](const Part& part) {
      kernels::host::cast(flow.slices.of(flow.call.input, part.slice, part.in_slice, part.count),
                          part.at(message, offset, flow.term));
    });
  }
  rounds_.post(NodeChannel::Pattern::scatter, MessageHeader::Form::staged, bytes, flow.term);
}

void Pipeline::take_terms(const Step& step, std::size_t offset, std::size_t count) {
  const Flow& flow = step.flow;
  for_each_part(step, rounds_.self(), offset, count, [&](const Part& part) {
    const auto term_of = [&](int peer) -> ConstView {
      if (peer == rounds_.self()) {
        return flow.slices.of(flow.call.input, part.slice, part.in_slice, part.count);
      }
      return part.at(rounds_.channel().inbox(NodeChannel::Pattern::scatter, peer), offset,
                     flow.term);
    };
    if (flow.source == Source::root) {
      kernels::host::cast(term_of(members_.index_on_node(flow.call.root)),
                          part.at(step.slot.results, 0, flow.result));
    } else if (rounds_.size() == 1) {
      kernels::host::cast(term_of(0), part.at(step.slot.outgoing, 0, flow.term));
    } else {
      for (int peer = 0; peer < rounds_.size(); ++peer) terms_[peer] = term_of(peer).data();
      kernels::host::reduce({.inputs = terms_,
                             .input_dtype = flow.term,
                             .output = part.at(step.slot.outgoing, 0, flow.wide),
                             .op = flow.call.op});
    }
  });
}

void Pipeline::send_inward(const Step& step) const {
  const Flow& flow = step.flow;
  StagingRing::Slot& slot = step.slot;
  const bool adds_up = flow.source == Source::sum;
  const int self = members_.self;
  for (int node = 0; node < std::ssize(members_.nodes); ++node) {
    if (node == node_ || (!adds_up && node != root_node(flow))) continue;
    const View room = adds_up ? View(step.in(slot.incoming, node, self, flow.wide).data(),
                                     step.count(self), partial_dtype(flow, node))
                              : step.in(slot.results, own_row_, self, flow.result);
    slot.inward.receive(room, slice_leaders_.leader(node, self), Traffic::to_owner);
  }
  if (!adds_up && node_ != root_node(flow)) return;
  // Each leader starts with the slice after its own, so that the nodes do not all send to the same
  // node at once.
  const std::vector<int>& led_slices = slice_leaders_.led_slices();
  for (std::size_t distance = 1; distance < led_slices.size(); ++distance) {
    const std::size_t index = (own_row_ + distance) % led_slices.size();
    slot.inward.send(step.in(adds_up ? slot.outgoing : slot.results, index, led_slices[index],
                             partial_dtype(flow, node_)),
                     led_slices[index], Traffic::to_owner, step.waits_for_receivers);
  }
}

void Pipeline::finish_slice(const Step& step) {
  const Flow& flow = step.flow;
  const Call& call = flow.call;
  const View own = step.in(step.slot.results, own_row_, members_.self, flow.result);
  const View output = clamp(call.output, step.offset, own.count());
  if (flow.source == Source::sum) add_nodes(step, flow.sink == Sink::owners ? output : own);
  if (flow.source == Source::owners) {
    kernels::host::cast(clamp(call.input, step.offset, own.count()), own);
  }
  if (flow.source == Source::root && flow.sink == Sink::owners) kernels::host::cast(own, output);
  if (flow.sink != Sink::owners) send_outward(step, own);
}

void Pipeline::add_nodes(const Step& step, View output) {
  if (output.count() == 0) return;
  const Flow& flow = step.flow;
  const int self = members_.self;
  const auto nodes = static_cast<int>(sums_.size());
  void* spare = step.in(step.slot.incoming, nodes, self, flow.wide).data();
  for (int node = 0; node < nodes; ++node) {
    const DType dtype = partial_dtype(flow, node);
    void* const room = step.in(step.slot.incoming, node, self, flow.wide).data();
    sums_[node] = node == node_ ? step.in(step.slot.outgoing, own_row_, self, dtype).data() : room;
    if (dtype == flow.wide) continue;
    kernels::host::cast({sums_[node], output.count(), dtype}, {spare, output.count(), flow.wide});
    sums_[node] = std::exchange(spare, room);
  }
  int stride = 1;
  for (; 2 * stride < nodes; stride *= 2) {
    for (int node = 0; node + stride < nodes; node += 2 * stride) {
      const std::array<const void*, 2> pair = {sums_[node], sums_[node + stride]};
      kernels::host::reduce({.inputs = pair,
                             .input_dtype = flow.wide,
                             .output = {sums_[node], output.count(), flow.wide},
                             .op = flow.call.op});
    }
  }
  const std::array<const void*, 2> halves = {sums_[0], sums_[stride]};
  kernels::host::reduce(epilogue_of(flow.call, members_, halves, flow.wide, output));
}

void Pipeline::send_outward(const Step& step, ConstView own) const {
  const Flow& flow = step.flow;
  const std::vector<int>& led_slices = slice_leaders_.led_slices();
  for (std::size_t index = 0; index < led_slices.size() && gets_results(flow, node_); ++index) {
    if (index == own_row_) continue;
    step.slot.outward.receive(step.in(step.slot.results, index, led_slices[index], flow.result),
                              led_slices[index], Traffic::from_owner);
  }
  const auto nodes = static_cast<int>(members_.nodes.size());
  for (int distance = 1; distance < nodes; ++distance) {
    const int node = (node_ + distance) % nodes;
    if (!gets_results(flow, node)) continue;
    step.slot.outward.send(own, slice_leaders_.leader(node, members_.self), Traffic::from_owner,
                           step.waits_for_receivers);
  }
}

Coroutine Pipeline::distribute(Step step) {
  const Flow& flow = step.flow;
  if (flow.sink == Sink::root && root_node(flow) != node_) co_return;
  const bool reads = flow.call.output.count() > 0;
  const std::size_t element = size_of(flow.result);
  const std::size_t own = slice_leaders_.led_slices().size() * step.row;
  const std::size_t all = rounds_.size() == 1 || flow.into_node_copy ? 0 : rows_of_node_ * step.row;
  const std::size_t chunk = rounds_.channel().capacity(NodeChannel::Pattern::broadcast) / element;
  if (reads) keep_results(step, rounds_.self(), step.slot.results, 0, own);
  for (std::size_t done = 0; done < all; done += chunk) {
    co_await rounds_.room();
    const bool sends = flow.sink == Sink::all || !reads;
    const std::size_t bytes = sends && done < own ? std::min(chunk, own - done) * element : 0;
    if (bytes > 0) {
      std::memcpy(rounds_.channel().outbox(NodeChannel::Pattern::broadcast, 0, bytes),
                  step.slot.results + (done * element), bytes);
    }
    rounds_.post(NodeChannel::Pattern::broadcast, MessageHeader::Form::staged, bytes, flow.result);
    const Awaiter results = reads ? rounds_.all() : rounds_.sent();
    co_await results;
    for (int leader = 0; reads && leader < rounds_.size(); ++leader) {
      if (leader == rounds_.self()) continue;
      keep_results(step, leader, rounds_.channel().inbox(NodeChannel::Pattern::broadcast, leader),
                   done, chunk);
    }
  }
}

void Pipeline::keep_results(const Step& step, int leader, const std::byte* rows, std::size_t offset,
                            std::size_t count) const {
  const Flow& flow = step.flow;
  for_each_part(step, leader, offset, count, [&](const Part& part) {
    kernels::host::cast(part.at(rows, offset, flow.result),
                        flow.slices.of(flow.call.output, part.slice, part.in_slice, part.count),
                        kernels::host::stores_for(flow.call.bytes_written()));
  });
}

}  // namespace meshard::detail
