#include "comm/algorithms/gpu/gpu_call.hpp"
#include "core/arithmetic.hpp"
#include "core/views.hpp"

namespace meshard::detail {
namespace {

/// Where each part of the staging memory begins, in bytes for each element of a row.
struct StagingPlan {
  StagingPlan(const Members& members, const SliceLeaders& slice_leaders, DType input, DType output,
              bool gathers)
      : partials(slice_leaders.most_terms * size_of(input)) {
    const std::size_t wide = members.nodes.size() > 1 ? size_of(accumulator_of(input, output)) : 0;
    of_nodes = partials + (slice_leaders.most_led * wide);
    results = of_nodes + (members.nodes.size() * wide);
    end = results + (gathers ? members.size() * size_of(output) : 0);
  }

  // The terms from this node's members come first.
  std::size_t partials;      ///< Their sums, for the slices that this rank leads.
  std::size_t of_nodes = 0;  ///< Each node's partial sum of this rank's slice.
  std::size_t results = 0;   ///< Of an all_reduce whose slices are not all as long.
  std::size_t end = 0;
};

/// A piece of each member's slice of the input. Any may be short or empty.
struct Pieces {
  ConstView input;
  Slices slices;
  std::size_t offset;
  std::size_t length;

  [[nodiscard]] ConstView of(int slice) const { return slices.of(input, slice, offset, length); }
  /// The pitch in the staging memory.
  [[nodiscard]] std::size_t row() const { return round_up(length, kRowAlignment); }
};

/// One reduction in which meshard's kernel adds the terms in the order of the members. NCCL moves
/// the terms to the slices' leaders, and the nodes' partial sums to the slices' owners.
class OrderedSum {
 public:
  OrderedSum(const GpuCall& reduction, const SliceLeaders& slice_leaders, NcclCommunicator* rail)
      : reduction_(reduction),
        call_(reduction.call),
        members_(reduction.members),
        group_(reduction.group),
        slice_leaders_(slice_leaders),
        rail_(rail),
        node_(members_.node_of[members_.self]),
        wide_(accumulator_of(call_.input.dtype(), call_.output.dtype())),
        plan_(members_, slice_leaders, call_.input.dtype(), call_.signature.output_dtype,
              call_.collective <= Collective::reduce),
        longest_(round_down(reduction.staging.bytes() / plan_.end, kRowAlignment)) {}

  void reduce_scatter() const {
    const Slices slices = call_.input_slices(members_.size());
    for (std::size_t done = 0; done < slices.longest(); done += longest_) {
      add_up({call_.input, slices, done, std::min(longest_, slices.longest() - done)},
             clamp(call_.output, done, longest_));
    }
  }

  /// all_reduce and reduce.
  void reduce_whole() const {
    const std::size_t size = members_.size();
    for (std::size_t done = 0; done < call_.input.count(); done += size * longest_) {
      const ConstView input = clamp(call_.input, done, size * longest_);
      const View output = clamp(call_.output, done, size * longest_);
      const std::size_t length = round_up(ceil_div(input.count(), size), kRowAlignment);
      const Slices slices = Slices::even(length, input.count());
      // NCCL gathers equal slices only.
      const View whole = size * length == output.count() && call_.root == kNobody
                             ? output
                             : reduction_.stage(plan_.results * length, size * length,
                                                call_.signature.output_dtype);
      add_up({input, slices, 0, length}, slices.of(whole, members_.self));
      if (call_.root == kNobody) {
        group_.all_gather(whole.slice(members_.self * length, length), whole);
      } else {
        gather_at_the_root(slices, whole);
      }
      kernels::cuda::cast(group_.stream, whole.slice(0, output.count()), output);
    }
  }

 private:
  void gather_at_the_root(const Slices& slices, View whole) const {
    group_.exchange([&](Exchange& exchange) {
      for (int member = 0; member < members_.size(); ++member) {
        if (member == call_.root) continue;
        if (members_.self == member) exchange.send(slices.of(whole, member), call_.root);
        if (members_.self == call_.root) exchange.receive(slices.of(whole, member), member);
      }
    });
  }

  void add_up(const Pieces& pieces, View output) const {
    const bool one_node = members_.nodes.size() == 1;
    const std::size_t elements_per_peer = slice_leaders_.led_slices().size() * pieces.row();
    const auto local_size = static_cast<int>(members_.local_members().size());
    const View terms = reduction_.stage(0, local_size * elements_per_peer, call_.input.dtype());
    collect_terms(pieces, terms, /*own_too=*/!one_node);

    if (one_node) {
      kernels::cuda::Reduction sum = reduction_.epilogue(terms.slice(0, output.count()), output);
      sum.terms = local_size;
      sum.pitch = elements_per_peer;
      sum.elsewhere = members_.self;
      sum.other_place = pieces.of(members_.self).data();
      kernels::cuda::reduce(group_.stream, sum);
      return;
    }
    const View partials = reduction_.stage(plan_.partials * pieces.row(), elements_per_peer, wide_);
    kernels::cuda::reduce(group_.stream, {.first = terms.slice(0, elements_per_peer),
                                          .terms = local_size,
                                          .pitch = elements_per_peer,
                                          .output = partials,
                                          .op = call_.op});
    if (rail_ != nullptr) {
      add_nodes_natively(pieces, partials, output);
    } else {
      add_nodes_as_tree(pieces, partials, output);
    }
  }

  /// The all-to-all inside the node. For each member of the node, `terms` gets a row for each slice
  /// that this rank leads.
  void collect_terms(const Pieces& pieces, View terms, bool own_too) const {
    group_.exchange([&](Exchange& exchange) {
      for (const int slice : slice_leaders_.slices) {
        const int leader = slice_leaders_.leader(node_, slice);
        if (own_too || leader != members_.self) exchange.send(pieces.of(slice), leader);
      }
      std::size_t offset = 0;
      for (const int peer : members_.local_members()) {
        for (const int slice : slice_leaders_.led_slices()) {
          if (own_too || peer != members_.self) {
            exchange.receive(terms.slice(offset, pieces.of(slice).count()), peer);
          }
          offset += pieces.row();
        }
      }
    });
  }

  void add_nodes_natively(const Pieces& pieces, View partials, View output) const {
    const View own = partials.slice(node_ * pieces.row(), pieces.row());
    Link{group_.manager, *rail_, group_.pairs, group_.stream}.reduce_scatter(partials, own,
                                                                             call_.op);
    kernels::cuda::reduce(group_.stream, reduction_.epilogue(own.slice(0, output.count()), output));
  }

  void add_nodes_as_tree(const Pieces& pieces, View partials, View output) const {
    const std::size_t row = pieces.row();
    const auto nodes = static_cast<int>(members_.nodes.size());
    const View of_nodes = reduction_.stage(plan_.of_nodes * row, nodes * row, wide_);
    group_.exchange([&](Exchange& exchange) {
      std::size_t offset = 0;
      for (const int slice : slice_leaders_.led_slices()) {
        exchange.send(partials.slice(offset, pieces.of(slice).count()), slice);
        offset += row;
      }
      for (int node = 0; node < nodes; ++node) {
        exchange.receive(of_nodes.slice(node * row, output.count()),
                         slice_leaders_.leader(node, members_.self));
      }
    });
    kernels::cuda::Reduction sum = reduction_.epilogue(of_nodes.slice(0, output.count()), output);
    sum.terms = nodes;
    sum.pitch = row;
    kernels::cuda::reduce_as_tree(group_.stream, sum);
  }

  const GpuCall& reduction_;
  const Call& call_;
  const Members& members_;
  const Link& group_;
  const SliceLeaders& slice_leaders_;
  NcclCommunicator* rail_;
  int node_;
  DType wide_;
  StagingPlan plan_;
  std::size_t longest_;  ///< The longest piece that the staging memory has room for.
};

}  // namespace

void reduce_in_order(const GpuCall& reduction, const SliceLeaders& slice_leaders,
                     NcclCommunicator* rail) {
  const OrderedSum sum(reduction, slice_leaders, rail);
  if (reduction.call.collective <= Collective::reduce) {
    sum.reduce_whole();
  } else {
    sum.reduce_scatter();
  }
}

std::size_t least_staging_bytes(const Members& members, const SliceLeaders& slice_leaders) {
  return StagingPlan(members, slice_leaders, DType::c128, DType::c128, /*gathers=*/true).end *
         kRowAlignment;
}

}  // namespace meshard::detail
