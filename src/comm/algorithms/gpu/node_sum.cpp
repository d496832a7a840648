#include "comm/algorithms/gpu/node_sum.hpp"

#include <array>

namespace meshard::detail {
namespace {

using kernels::cuda::RowCopy;

/// Calls body(RowCopy) for the pieces of these slices, which go to consecutive rows from 0 on.
/// Pieces of one length that lie evenly apart make one copy, so the number of nodes does not matter
/// if the ranks are placed regularly.
template <class Body>
void for_each_run(const Pieces& pieces, const std::vector<int>& slices, const Body& body) {
  RowCopy run;
  for (std::size_t index = 0; index < slices.size(); ++index) {
    const std::size_t from = pieces.slices.start(slices[index]) + pieces.offset;
    const std::size_t length = pieces.slices.count(slices[index], pieces.offset, pieces.length);
    if (length == run.length && from > run.from) {
      if (run.rows.count == 1) run.rows.input_pitch = from - run.from;
      if (from == run.from + (run.rows.count * run.rows.input_pitch)) {
        ++run.rows.count;
        continue;
      }
    }
    if (run.length > 0) body(run);
    run = {from, index * pieces.row(), length, {.output_pitch = pieces.row()}};
  }
  if (run.length > 0) body(run);
}

}  // namespace

NodeSum::NodeSum(const GpuCall& reduction, const SumRoute& route)
    : reduction_(reduction),
      members_(reduction.members),
      route_(route),
      leaders_(route.slice_leaders),
      on_one_node_(members_.nodes.size() == 1),
      reads_inputs_(route.peers != nullptr && reduction.input_is_symmetric &&
                    route.peers->memory.holds(reduction.call.input)),
      // Across nodes, packing gives a peer one transfer, and not one for each node.
      packs_(route.peers != nullptr ? !reads_inputs_ : !on_one_node_),
      most_led_here_(
          std::ranges::max_element(leaders_.slices_led_by, {}, &std::vector<int>::size)->size()) {}

std::size_t NodeSum::staged_rows() const {
  const bool receives = route_.peers == nullptr;
  return leaders_.most_terms * ((packs_ ? 1 : 0) + (receives ? 1 : 0));
}

/// The rows of the slices that the node's member of that index leads.
View NodeSum::packed_for(int index, const Pieces& pieces, View staged) const {
  return staged.slice(index * most_led_here_ * pieces.row(),
                      leaders_.slices_led_by[index].size() * pieces.row());
}

/// What NCCL brings: for each member of the node, a row for each slice that this rank leads.
View NodeSum::received(const Pieces& pieces, View staged) const {
  return staged.slice(
      packs_ ? leaders_.most_terms * pieces.row() : 0,
      members_.local_members().size() * leaders_.led_slices().size() * pieces.row());
}

void NodeSum::pack(const Pieces& pieces, View staged) const {
  std::array<RowCopy, kernels::cuda::kBoxesAtOnce> copies;
  std::size_t listed = 0;
  const auto flush = [&] {
    kernels::cuda::copy_rows(reduction_.group.stream, pieces.input, staged,
                             std::span(copies).first(std::exchange(listed, 0)));
  };
  for (int index = 0; index < std::ssize(leaders_.slices_led_by); ++index) {
    if (on_one_node_ && index == members_.self) continue;
    for_each_run(pieces, leaders_.slices_led_by[index], [&](RowCopy run) {
      run.to += index * most_led_here_ * pieces.row();
      copies.at(listed++) = run;
      if (listed == copies.size()) flush();
    });
  }
  flush();
}

void NodeSum::exchange(const Pieces& pieces, View staged) const {
  const auto local_size = static_cast<int>(members_.local_members().size());
  if (local_size == 1) return;
  const View terms = received(pieces, staged);
  const std::size_t pitch = terms.count() / local_size;
  const std::size_t count = packs_ ? pitch : pieces.of(members_.self).count();
  reduction_.group.over(*route_.node).exchange([&](auto& exchange) {
    for (int index = 0; index < local_size; ++index) {
      if (index == members_.local_index) continue;
      exchange.send(packs_ ? packed_for(index, pieces, staged) : pieces.of(index), index);
      exchange.receive(terms.slice(index * pitch, count), index);
    }
  });
}

void NodeSum::barrier() const {
  route_.peers->barrier(reduction_.group.stream, route_.ticket, route_.barrier_timeout);
}

// A packed piece overwrites the one before the last. The peers added that one before they entered
// the last piece's barrier.
void NodeSum::collect(const Pieces& pieces, View staged, bool is_first) const {
  if (packs_) pack(pieces, staged);
  if (route_.peers == nullptr) {
    exchange(pieces, staged);
  } else if (packs_ || is_first) {
    barrier();
  }
}

void NodeSum::add_where_they_lie(const Pieces& pieces, const kernels::cuda::Reduction& sum) const {
  for_each_run(pieces, leaders_.led_slices(), [&](const RowCopy& run) {
    kernels::cuda::Reduction part = sum;
    part.output = sum.output.slice(run.to, run.length);
    part.rows = run.rows;
    const ConstView own = pieces.input.slice(run.from, run.length);
    route_.peers->read_from_peers(part, own, route_.peers->memory.at(own));
    kernels::cuda::reduce(reduction_.group.stream, part);
  });
}

void NodeSum::add(const Pieces& pieces, View staged, kernels::cuda::Reduction sum,
                  cudaStream_t stream) const {
  if (reads_inputs_) {
    add_where_they_lie(pieces, sum);
    return;
  }
  const View packed = packed_for(members_.local_index, pieces, staged);
  const ConstView own = on_one_node_ ? pieces.of(members_.self) : packed;
  if (route_.peers != nullptr) {
    route_.peers->read_from_peers(sum, own, route_.peers->memory.at(packed));
  } else {
    sum.first = received(pieces, staged).slice(0, own.count());
    sum.terms = static_cast<int>(members_.local_members().size());
    sum.pitch = packed.count();
    sum.elsewhere = members_.local_index;
    sum.other_place = own.data();
  }
  kernels::cuda::reduce(stream, sum);
}

void NodeSum::release() const {
  if (route_.peers != nullptr) barrier();
}

}  // namespace meshard::detail
