#include "fsdp/clipper.hpp"

#include <cmath>

#include "meshard/grad_norm.hpp"

namespace meshard::detail {

Clipper::Clipper(Shards& shards) : shards_(shards), arrived_(GradNorm::kKept) {
  shards.group.setup().all_or_none("allocating for the gradient norm", [&] {
    pieces_ = shards.make_table([](int /*param*/) { return false; });
    workspace_ = shards.device.allocate(kernels::kSquaresWorkspace, DType::f64);
    results_ = shards.device.allocate_pinned(GradNorm::kKept, DType::f64);
  });
  for (std::shared_ptr<DeviceEvent>& event : arrived_) event = shards.device.make_event();
}

std::uint64_t Clipper::clip(double max_norm) {
  DeviceStream& compute = shards_.compute;
  const View grads = shards_.grads->view();
  const View total = workspace_->view().slice(0, 1);
  shards_.kernels.sum_squares(compute, grads, pieces_->view(), workspace_->view());
  shards_.group.submit({.collective = Collective::all_reduce,
                        .input = total,
                        .output = total,
                        .subject = "the gradient norm"},
                       &compute);
  const std::size_t place = measured_ % GradNorm::kKept;
  shards_.kernels.cast(compute, total, results_->view().slice(place, 1));
  compute.record(*arrived_[place]);
  shards_.kernels.clip(compute, grads, pieces_->view(), total, max_norm);
  return measured_++;
}

double Clipper::norm(std::uint64_t number) const {
  if (measured_ - number > GradNorm::kKept) {
    fail(ErrorCode::misuse,
         "a gradient norm was read after {} later ones; only the last {} are kept",
         measured_ - number - 1, GradNorm::kKept);
  }
  const std::size_t place = number % GradNorm::kKept;
  arrived_[place]->synchronize();
  return std::sqrt(results_->view().as<double>()[place]);
}

}  // namespace meshard::detail
