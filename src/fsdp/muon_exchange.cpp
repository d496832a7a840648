#include "fsdp/muon_exchange.hpp"

#include <map>

namespace meshard::detail {

MuonExchange::MuonExchange(const Shards& shards, const Mesh& mesh, std::vector<int> params,
                           DType dtype)
    : shards_(shards), params_(std::move(params)), plan_(shards.spec, shards.plan, params_) {
  std::map<int, int> position_of;
  for (const int rank : mesh.ranks()) position_of.emplace(rank, position_of.size());
  for (const int rank : shards.everyone.members().ranks) {
    const MuonPlan::Peer& peer = plan_.peers[position_of.at(rank)];
    for (const auto& [slices, slice] :
         {std::pair{&of_outbox_, peer.in_outbox}, {&of_inbox_, peer.in_inbox}}) {
      slices->offsets.push_back(slice.offset);
      slices->for_all.push_back(slice.count);
      slices->for_own_replica.push_back(peer.is_in_own_replica ? slice.count : 0);
    }
  }
  shards.everyone.bootstrap().all_or_none("allocating for Muon", [&] {
    outbox_ = shards.allocate_with_shards(plan_.outbox_count, dtype);
    if (shards.spec.offloads()) outbox_on_gpu_ = shards.device.allocate(plan_.outbox_count, dtype);
    inbox_ = shards.device.allocate(plan_.inbox_count, dtype);
    work_ = shards.device.allocate(plan_.work_count(), dtype);
    norm_ = shards.device.allocate(kernels::kNormWorkspace, DType::f64);
  });
  if (shards.compute.device() != Device::cuda) return;
  // NCCL connects two ranks at their first message, and waits for both. A step must not.
  send_to_owners();
  send_back();
}

std::size_t MuonExchange::bytes() const {
  return bytes_in(outbox_) + bytes_in(outbox_on_gpu_) + bytes_in(inbox_) + bytes_in(work_);
}

void MuonExchange::exchange(ConstView input, Counts sent, View output, Counts received) const {
  shards_.everyone.submit(
      {.collective = Collective::all_to_all_v, .input = input, .output = output},
      {.subject = "Muon's matrices", .caller = shards_.caller}, &shards_.compute,
      {.of_input = sent, .of_output = received});
}

View MuonExchange::directions() const {
  return (outbox_on_gpu_ ? outbox_on_gpu_ : outbox_)->view();
}

void MuonExchange::send_to_owners() const {
  exchange(directions(), {of_outbox_.for_own_replica, of_outbox_.offsets}, inbox_->view(),
           {of_inbox_.for_own_replica, of_inbox_.offsets});
}

void MuonExchange::send_back() const {
  exchange(inbox_->view(), {of_inbox_.for_all, of_inbox_.offsets}, directions(),
           {of_outbox_.for_all, of_outbox_.offsets});
}

void MuonExchange::run(const MatrixMultiplier& multiplier,
                       const std::function<const MuonOptions&(int)>& options_of) const {
  if (outbox_on_gpu_) shards_.kernels.cast(shards_.compute, outbox(), directions());
  send_to_owners();
  for (const MuonPlan::Owned& owned : plan_.owned)
    orthogonalize(owned, multiplier, options_of(owned.matrix.param));
  send_back();
  if (!outbox_on_gpu_) return;
  shards_.kernels.cast(shards_.compute, directions(), outbox());
  shards_.compute.synchronize();
}

// Each iteration takes X to aX + (bG + cGG)X, where G is X times its transpose. For a tall X the
// factors swap sides, which keeps G small without a transposed copy.
void MuonExchange::orthogonalize(const MuonPlan::Owned& owned, const MatrixMultiplier& multiplier,
                                 const MuonOptions& options) const {
  const kernels::Launcher& kernels = shards_.kernels;
  DeviceStream& stream = shards_.compute;
  const MuonPlan::Matrix& matrix = owned.matrix;
  const auto side = static_cast<std::int64_t>(matrix.gram_size());
  const View work = work_->view();
  View x = work.slice(0, matrix.count());
  View next = work.slice(plan_.largest_matrix, matrix.count());
  const View gram = work.slice(2 * plan_.largest_matrix, side * side);
  const View factor = work.slice((2 * plan_.largest_matrix) + plan_.largest_gram, side * side);

  kernels.copy_boxes(stream, inbox_->view(), x, owned.unpacking, 0);
  const View squares = norm_->view().slice(0, 1);
  kernels.zero(stream, squares);
  kernels.measure(stream, {&x, 1}, Norm::two, norm_->view());
  kernels.normalize(stream, x, squares, options.epsilon);

  const bool is_tall = matrix.rows > matrix.columns;
  const auto [a, b, c] = options.coefficients;
  for (int iteration = 0; iteration < options.iterations; ++iteration) {
    multiplier.multiply({.left = x,
                         .right = x,
                         .output = gram,
                         .rows = side,
                         .columns = side,
                         .depth = std::max(matrix.rows, matrix.columns),
                         .transposes_left = is_tall,
                         .transposes_right = !is_tall});
    kernels.cast(stream, gram, factor);
    multiplier.multiply({.left = gram,
                         .right = gram,
                         .output = factor,
                         .rows = side,
                         .columns = side,
                         .depth = side,
                         .alpha = static_cast<float>(c),
                         .beta = static_cast<float>(b)});
    kernels.cast(stream, x, next);
    multiplier.multiply({.left = is_tall ? x : factor,
                         .right = is_tall ? factor : x,
                         .output = next,
                         .rows = matrix.rows,
                         .columns = matrix.columns,
                         .depth = side,
                         .beta = static_cast<float>(a)});
    std::swap(x, next);
  }
  kernels.copy_boxes(stream, x, inbox_->view(), owned.packing, 0);
}

}  // namespace meshard::detail
