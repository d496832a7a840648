#include "comm/host/pipeline.hpp"

#include <algorithm>
#include <cstring>

#include "comm/host/ending.hpp"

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

Pipeline::Pipeline(Rounds& rounds, const Members& members, const Routes& routes, Conveyor& conveyor)
    : rounds_(rounds),
      members_(members),
      routes_(routes),
      conveyor_(conveyor),
      node_(members.node_of[members.self]),
      own_row_(std::ranges::find(routes.carried(), members.self) - routes.carried().begin()),
      rows_of_node_(std::ranges::max(routes.carried_by, {}, &std::vector<int>::size).size()),
      terms_(rounds.size()),
      sums_(members.nodes.size()) {}

Routine Pipeline::run(const Call& call, bool into_node_copy) {
  const Flow flow = plan(call, into_node_copy);
  const std::size_t blocks = ceil_div(flow.slices.longest(), flow.longest_row);
  const std::size_t settle_lag = flow.source == Source::owners ? 0 : Conveyor::kLag;
  const std::size_t spread_lag = settle_lag + (flow.sink == Sink::owners ? 0 : Conveyor::kLag);
  // Before its first turn, a stage's number wraps round to one that no block has.
  for (std::size_t turn = 0; turn < blocks + spread_lag; ++turn) {
    if (turn < blocks && flow.source != Source::owners) co_await collect(block_of(flow, turn));
    if (turn - settle_lag < blocks) {
      const Block block = block_of(flow, turn - settle_lag);
      co_await block.tray.inward.finished();
      settle(block);
    }
    if (turn - spread_lag < blocks && flow.sink != Sink::owners) {
      const Block block = block_of(flow, turn - spread_lag);
      co_await block.tray.outward.finished();
      co_await spread(block);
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
            .term = call.wire_dtype(),
            .wide = call.wire_dtype(),
            .result = call.wire_dtype(),
            .into_node_copy = into_node_copy};
  if (scatters) flow.sink = Sink::owners;
  if (reduces(kind)) {
    flow.source = Source::sum;
    flow.term = call.input.dtype();
    flow.result = call.signature.output_dtype;
    flow.wide = accumulator_of(flow.term, flow.result);
  }
  flow.longest_row = conveyor_.row_bytes() / size_of(flow.wide);
  return flow;
}

Pipeline::Block Pipeline::block_of(const Flow& flow, std::size_t number) const {
  const std::size_t offset = number * flow.longest_row;
  return {.flow = flow,
          .tray = conveyor_.tray_of(number),
          .offset = offset,
          .row = std::min(flow.longest_row, flow.slices.longest() - offset),
          .waits_for_receivers = conveyor_.waits_for_receivers(number)};
}

/// Calls body(Part) for what lies in `count` elements of a neighbour's rows, from `offset` on.
template <class Body>
void Pipeline::for_each_part(const Block& block, int carrier, std::size_t offset, std::size_t count,
                             const Body& body) const {
  const std::vector<int>& slices = routes_.carried_by[carrier];
  for (std::size_t index = offset / block.row;
       index < slices.size() && index * block.row < offset + count; ++index) {
    const std::size_t row_start = index * block.row;
    const std::size_t begin = std::max(row_start, offset);
    const std::size_t end = std::min(row_start + block.count(slices[index]), offset + count);
    if (begin < end)
      body(Part{slices[index], block.offset + begin - row_start, begin, end - begin});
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

Routine Pipeline::collect(Block block) {
  const Flow& flow = block.flow;
  const bool adds_up = flow.source == Source::sum;
  const std::size_t all = adds_up || root_node(flow) == node_ ? rows_of_node_ * block.row : 0;
  const std::size_t chunk =
      rounds_.size() == 1 ? all
                          : rounds_.wire().capacity(Wire::Pattern::scatter) / size_of(flow.term);
  for (std::size_t done = 0; done < all; done += chunk) {
    co_await rounds_.room();
    post_terms(block, done, std::min(chunk, all - done));
    const Until terms =
        adds_up ? rounds_.all() : rounds_.from(members_.index_on_node(flow.call.root));
    co_await terms;
    take_terms(block, done, chunk);
  }
  send_inward(block);
}

void Pipeline::post_terms(const Block& block, std::size_t offset, std::size_t count) {
  const Flow& flow = block.flow;
  if (flow.call.input.count() == 0) {
    rounds_.post_nothing();
    return;
  }
  const std::size_t bytes = count * size_of(flow.term);
  for (int carrier = 0; carrier < rounds_.size(); ++carrier) {
    if (carrier == rounds_.self()) continue;
    std::byte* message = rounds_.wire().outbox(Wire::Pattern::scatter, carrier, bytes);
    for_each_part(block, carrier, offset, count, [&](const Part& part) {
      kernels::host::cast(flow.slices.of(flow.call.input, part.slice, part.in_slice, part.count),
                          part.at(message, offset, flow.term));
    });
  }
  rounds_.post(Wire::Pattern::scatter, Note::Form::staged, bytes, flow.term);
}

void Pipeline::take_terms(const Block& block, std::size_t offset, std::size_t count) {
  const Flow& flow = block.flow;
  for_each_part(block, rounds_.self(), offset, count, [&](const Part& part) {
    const auto term_of = [&](int peer) -> ConstView {
      if (peer == rounds_.self()) {
        return flow.slices.of(flow.call.input, part.slice, part.in_slice, part.count);
      }
      return part.at(rounds_.wire().inbox(Wire::Pattern::scatter, peer), offset, flow.term);
    };
    if (flow.source == Source::root) {
      kernels::host::cast(term_of(members_.index_on_node(flow.call.root)),
                          part.at(block.tray.results, 0, flow.result));
    } else if (rounds_.size() == 1) {
      kernels::host::cast(term_of(0), part.at(block.tray.outgoing, 0, flow.term));
    } else {
      for (int peer = 0; peer < rounds_.size(); ++peer) terms_[peer] = term_of(peer).data();
      kernels::host::reduce({.inputs = terms_,
                             .input_dtype = flow.term,
                             .output = part.at(block.tray.outgoing, 0, flow.wide),
                             .op = flow.call.op});
    }
  });
}

void Pipeline::send_inward(const Block& block) const {
  const Flow& flow = block.flow;
  Conveyor::Tray& tray = block.tray;
  const bool adds_up = flow.source == Source::sum;
  const int self = members_.self;
  for (int node = 0; node < std::ssize(members_.nodes); ++node) {
    if (node == node_ || (!adds_up && node != root_node(flow))) continue;
    const View room = adds_up ? View(block.in(tray.incoming, node, self, flow.wide).data(),
                                     block.count(self), partial_dtype(flow, node))
                              : block.in(tray.results, own_row_, self, flow.result);
    tray.inward.receive(room, routes_.carrier(node, self), inward_tag);
  }
  if (!adds_up && node_ != root_node(flow)) return;
  // Each node starts after itself, so that they do not all send to the same one at once.
  const std::vector<int>& carried = routes_.carried();
  for (std::size_t step = 1; step < carried.size(); ++step) {
    const std::size_t index = (own_row_ + step) % carried.size();
    tray.inward.send(block.in(adds_up ? tray.outgoing : tray.results, index, carried[index],
                              partial_dtype(flow, node_)),
                     carried[index], inward_tag, block.waits_for_receivers);
  }
}

void Pipeline::settle(const Block& block) {
  const Flow& flow = block.flow;
  const Call& call = flow.call;
  const View own = block.in(block.tray.results, own_row_, members_.self, flow.result);
  const View output = clamp(call.output, block.offset, own.count());
  if (flow.source == Source::sum) add_nodes(block, flow.sink == Sink::owners ? output : own);
  if (flow.source == Source::owners) {
    kernels::host::cast(clamp(call.input, block.offset, own.count()), own);
  }
  if (flow.source == Source::root && flow.sink == Sink::owners) kernels::host::cast(own, output);
  if (flow.sink != Sink::owners) send_outward(block, own);
}

void Pipeline::add_nodes(const Block& block, View output) {
  if (output.count() == 0) return;
  const Flow& flow = block.flow;
  const int self = members_.self;
  const auto nodes = static_cast<int>(sums_.size());
  void* spare = block.in(block.tray.incoming, nodes, self, flow.wide).data();
  for (int node = 0; node < nodes; ++node) {
    const DType dtype = partial_dtype(flow, node);
    void* const room = block.in(block.tray.incoming, node, self, flow.wide).data();
    sums_[node] =
        node == node_ ? block.in(block.tray.outgoing, own_row_, self, dtype).data() : room;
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
  kernels::host::reduce(ending_of(flow.call, members_, halves, flow.wide, output));
}

void Pipeline::send_outward(const Block& block, ConstView own) const {
  const Flow& flow = block.flow;
  const std::vector<int>& carried = routes_.carried();
  for (std::size_t index = 0; index < carried.size() && gets_results(flow, node_); ++index) {
    if (index == own_row_) continue;
    block.tray.outward.receive(block.in(block.tray.results, index, carried[index], flow.result),
                               carried[index], outward_tag);
  }
  const auto nodes = static_cast<int>(members_.nodes.size());
  for (int step = 1; step < nodes; ++step) {
    const int node = (node_ + step) % nodes;
    if (!gets_results(flow, node)) continue;
    block.tray.outward.send(own, routes_.carrier(node, members_.self), outward_tag,
                            block.waits_for_receivers);
  }
}

Routine Pipeline::spread(Block block) {
  const Flow& flow = block.flow;
  if (flow.sink == Sink::root && root_node(flow) != node_) co_return;
  const bool reads = flow.call.output.count() > 0;
  const std::size_t element = size_of(flow.result);
  const std::size_t own = routes_.carried().size() * block.row;
  const std::size_t all =
      rounds_.size() == 1 || flow.into_node_copy ? 0 : rows_of_node_ * block.row;
  const std::size_t chunk = rounds_.wire().capacity(Wire::Pattern::broadcast) / element;
  if (reads) keep_results(block, rounds_.self(), block.tray.results, 0, own);
  for (std::size_t done = 0; done < all; done += chunk) {
    co_await rounds_.room();
    const bool sends = flow.sink == Sink::all || !reads;
    const std::size_t bytes = sends && done < own ? std::min(chunk, own - done) * element : 0;
    if (bytes > 0) {
      std::memcpy(rounds_.wire().outbox(Wire::Pattern::broadcast, 0, bytes),
                  block.tray.results + (done * element), bytes);
    }
    rounds_.post(Wire::Pattern::broadcast, Note::Form::staged, bytes, flow.result);
    const Until results = reads ? rounds_.all() : rounds_.sent();
    co_await results;
    for (int carrier = 0; reads && carrier < rounds_.size(); ++carrier) {
      if (carrier == rounds_.self()) continue;
      keep_results(block, carrier, rounds_.wire().inbox(Wire::Pattern::broadcast, carrier), done,
                   chunk);
    }
  }
}

void Pipeline::keep_results(const Block& block, int carrier, const std::byte* rows,
                            std::size_t offset, std::size_t count) const {
  const Flow& flow = block.flow;
  for_each_part(block, carrier, offset, count, [&](const Part& part) {
    kernels::host::cast(part.at(rows, offset, flow.result),
                        flow.slices.of(flow.call.output, part.slice, part.in_slice, part.count),
                        kernels::host::stores_for(flow.call.bytes_written()));
  });
}

}  // namespace meshard::detail
