#include "comm/algorithms/gpu/node_sum.hpp"
#include "core/arithmetic.hpp"
#include "core/views.hpp"
#include "device/cuda/cuda_stream.hpp"

namespace meshard::detail {
namespace {

/// Where each part of one half of the staging memory begins, in bytes for each element of a row.
struct StagingPlan {
  StagingPlan(const Members& members, const SliceLeaders& slice_leaders, std::size_t node_rows,
              DType input, DType output, bool gathers)
      : partials(node_rows * size_of(input)) {
    const std::size_t wide = members.nodes.size() > 1 ? size_of(accumulator_of(input, output)) : 0;
    of_nodes = partials + (slice_leaders.most_led * wide);
    results = of_nodes + (members.nodes.size() * wide);
    end = results + (gathers ? members.size() * size_of(output) : 0);
  }

  // NodeSum's rows come first.
  std::size_t partials;      ///< The node's sums, for the slices that this rank leads.
  std::size_t of_nodes = 0;  ///< Each node's partial sum of this rank's slice.
  std::size_t results = 0;   ///< Of an all_reduce whose slices are not all as long.
  std::size_t end = 0;
};

/// One round of a reduction, and its memory.
struct Round {
  std::size_t number;
  Pieces pieces;
  View own;  ///< For this rank's piece of the result.
  // For all_reduce and reduce: where the pieces are gathered, and where they belong.
  View gathered{};
  View output{};
};

/// One reduction in which meshard's kernel adds the terms in the order of the members. A round has
/// three stages: the node's terms are collected; they are added; and the sums cross the network, or
/// are gathered. Rounds take turns on the two halves of the staging memory, so the stages overlap.
class OrderedSum {
 public:
  OrderedSum(const GpuCall& reduction, const SumRoute& route)
      : reduction_(reduction),
        call_(reduction.call),
        members_(reduction.members),
        route_(route),
        node_sum_(reduction, route),
        gathers_(call_.collective <= Collective::reduce),
        spans_nodes_(members_.nodes.size() > 1),
        wide_(accumulator_of(call_.input.dtype(), call_.output.dtype())),
        plan_(members_, route.slice_leaders, node_sum_.staged_rows(), call_.input.dtype(),
              call_.signature.output_dtype, gathers_),
        longest_(plan_.end == 0
                     ? kMaxCount
                     : round_down(reduction.staging.bytes() / 2 / plan_.end, kRowAlignment)),
        slices_(call_.input_slices(members_.size())),
        rounds_(gathers_ ? ceil_div(call_.input.count(), members_.size() * longest_)
                         : ceil_div(slices_.longest(), longest_)) {}

  void run() const {
    const bool has_third_stage = gathers_ || spans_nodes_;
    if (rounds_ > 1 && (has_third_stage || route_.peers == nullptr)) {
      run_overlapped(has_third_stage);
      return;
    }
    for (std::size_t number = 0; number < rounds_; ++number) {
      const Round round = round_at(number);
      collect(round);
      add(round, reduction_.group.stream);
      finish(round, reduction_.group);
    }
  }

 private:
  // A round's third stage is issued after the next round's first. Where NCCL's launches must stay
  // on one stream, the sum between them then still overlaps a transfer.
  void run_overlapped(bool has_third_stage) const {
    SumStreams& side = route_.streams;
    cudaStream_t main = reduction_.group.stream;
    cudaStream_t sums = route_.peers != nullptr ? main : CudaStream::of(*side.sums).native();
    cudaStream_t network = route_.peers != nullptr || route_.communicators_may_overlap
                               ? CudaStream::of(*side.network).native()
                               : main;
    for (std::size_t number = 0; number <= rounds_; ++number) {
      const std::size_t half = number % 2;
      if (number < rounds_) {
        const Round round = round_at(number);
        if (number >= 2) side.added.at(half).hold_back(main);
        collect(round);
        side.collected.record(main);
        side.collected.hold_back(sums);
        if (number >= 2 && has_third_stage) side.finished.at(half).hold_back(sums);
        add(round, sums);
        side.added.at(half).record(sums);
      }
      if (number > 0 && has_third_stage) {
        side.added.at(1 - half).hold_back(network);
        finish(round_at(number - 1), reduction_.group.on(network));
        side.finished.at(1 - half).record(network);
      }
    }
    (has_third_stage ? side.finished : side.added).at((rounds_ - 1) % 2).hold_back(main);
  }

  /// `part` is from the plan.
  [[nodiscard]] View stage(std::size_t round, std::size_t part, std::size_t count,
                           DType dtype) const {
    return reduction_.stage((((round % 2) * plan_.end) + part) * longest_, count, dtype);
  }

  [[nodiscard]] Round round_at(std::size_t number) const {
    if (!gathers_) {
      const std::size_t done = number * longest_;
      return {number,
              {call_.input, slices_, done, std::min(longest_, slices_.longest() - done)},
              clamp(call_.output, done, longest_)};
    }
    const std::size_t size = members_.size();
    const ConstView input = clamp(call_.input, number * size * longest_, size * longest_);
    const View output = clamp(call_.output, number * size * longest_, size * longest_);
    const std::size_t length = round_up(ceil_div(input.count(), size), kRowAlignment);
    const Slices slices = Slices::even(length, input.count());
    // NCCL gathers equal slices only.
    const View gathered =
        size * length == output.count() && call_.root == kNobody
            ? output
            : stage(number, plan_.results, size * length, call_.signature.output_dtype);
    return {
        number, {input, slices, 0, length}, slices.of(gathered, members_.self), gathered, output};
  }

  [[nodiscard]] View node_rows(const Round& round) const {
    return stage(round.number, 0, node_sum_.staged_rows() * round.pieces.row(),
                 call_.input.dtype());
  }

  [[nodiscard]] View partials(const Round& round) const {
    return stage(round.number, plan_.partials,
                 route_.slice_leaders.led_slices().size() * round.pieces.row(), wide_);
  }

  void collect(const Round& round) const {
    node_sum_.collect(round.pieces, node_rows(round), round.number == 0);
  }

  void add(const Round& round, cudaStream_t stream) const {
    node_sum_.add(
        round.pieces, node_rows(round),
        spans_nodes_
            ? kernels::cuda::Reduction{.first = {}, .output = partials(round), .op = call_.op}
            : reduction_.epilogue({}, round.own),
        stream);
    // A gather in place overwrites the terms.
    if (gathers_ || round.number + 1 == rounds_) node_sum_.release();
  }

  void finish(const Round& round, const Link& group) const {
    if (spans_nodes_ && route_.rail != nullptr) {
      add_nodes_natively(round, group);
    } else if (spans_nodes_) {
      add_nodes_as_tree(round, group);
    }
    if (!gathers_) return;
    const std::size_t length = round.pieces.length;
    if (call_.root == kNobody) {
      group.all_gather(round.gathered.slice(members_.self * length, length), round.gathered);
    } else {
      gather_at_the_root(round, group);
    }
    kernels::cuda::cast(group.stream, round.gathered.slice(0, round.output.count()), round.output);
  }

  void gather_at_the_root(const Round& round, const Link& group) const {
    group.exchange([&](auto& exchange) {
      for (int member = 0; member < members_.size(); ++member) {
        if (member == call_.root) continue;
        const View slice = round.pieces.slices.of(round.gathered, member);
        if (members_.self == member) exchange.send(slice, call_.root);
        if (members_.self == call_.root) exchange.receive(slice, member);
      }
    });
  }

  void add_nodes_natively(const Round& round, const Link& group) const {
    const std::size_t row = round.pieces.row();
    const View own = partials(round).slice(members_.node_of[members_.self] * row, row);
    group.over(*route_.rail).reduce_scatter(partials(round), own, call_.op);
    kernels::cuda::reduce(group.stream,
                          reduction_.epilogue(own.slice(0, round.own.count()), round.own));
  }

  void add_nodes_as_tree(const Round& round, const Link& group) const {
    const std::size_t row = round.pieces.row();
    const auto nodes = static_cast<int>(members_.nodes.size());
    const View sent = partials(round);
    const View of_nodes = stage(round.number, plan_.of_nodes, nodes * row, wide_);
    group.exchange([&](auto& exchange) {
      std::size_t offset = 0;
      for (const int slice : route_.slice_leaders.led_slices()) {
        exchange.send(sent.slice(offset, round.pieces.of(slice).count()), slice);
        offset += row;
      }
      for (int node = 0; node < nodes; ++node) {
        exchange.receive(of_nodes.slice(node * row, round.own.count()),
                         route_.slice_leaders.leader(node, members_.self));
      }
    });
    kernels::cuda::Reduction sum =
        reduction_.epilogue(of_nodes.slice(0, round.own.count()), round.own);
    sum.terms = nodes;
    sum.pitch = row;
    kernels::cuda::reduce_as_tree(group.stream, sum);
  }

  const GpuCall& reduction_;
  const Call& call_;
  const Members& members_;
  const SumRoute& route_;
  NodeSum node_sum_;
  bool gathers_;
  bool spans_nodes_;
  DType wide_;
  StagingPlan plan_;
  std::size_t longest_;  ///< The longest piece that half of the staging memory has room for.
  Slices slices_;        ///< Of a reduce_scatter.
  std::size_t rounds_;
};

}  // namespace

void reduce_in_order(const GpuCall& reduction, const SumRoute& route) {
  OrderedSum(reduction, route).run();
}

std::size_t least_staging_bytes(const Members& members, const SliceLeaders& slice_leaders) {
  const StagingPlan widest(members, slice_leaders, NodeSum::most_staged_rows(slice_leaders),
                           DType::c128, DType::c128, /*gathers=*/true);
  return 4 * widest.end * kRowAlignment;
}

}  // namespace meshard::detail
