#include "fsdp/clipper.hpp"

#include <cmath>

namespace meshard::detail {

Clipper::Clipper(Shards& shards, const Mesh& mesh) : shards_(shards), results_(kKeptNorms) {
  shards.everyone.setup().all_or_none("allocating for the gradient norm", [&] {
    workspace_ = shards.device.allocate(kernels::kNormWorkspace, DType::f64);
    measures_ = shards.device.allocate_pinned(kKeptNorms, DType::f64);
  });
  for (Result& result : results_) result.arrived = shards.device.make_event();
  const Roles roles(shards.blueprint);
  for (int param = 0; param < std::ssize(shards.plan.params); ++param) {
    counts_here_.push_back(
        std::ranges::all_of(roles.copy_axes(param),
                            [&](const std::string& axis) { return mesh.coordinate(axis) == 0; }));
  }
  pieces_.reserve(counts_here_.size());
  counted_pieces_.reserve(counts_here_.size());
  list_pieces();
}

void Clipper::list_pieces() {
  pieces_.clear();
  counted_pieces_.clear();
  for (int param = 0; param < std::ssize(counts_here_); ++param) {
    const View piece = shards_.grad(param);
    if (!shards_.blueprint.params()[param].trainable || piece.count() == 0) continue;
    pieces_.push_back(piece);
    if (counts_here_[param]) counted_pieces_.push_back(piece);
  }
}

void Clipper::begin(Norm kind) {
  kind_ = kind;
  shards_.kernels.zero(shards_.compute, total());
}

void Clipper::measure(const Clipper& model) {
  // Copies cannot raise a maximum, unless one of them has overflowed alone.
  shards_.kernels.measure(shards_.compute,
                          kind_ == Norm::max ? model.pieces_ : model.counted_pieces_, kind_,
                          workspace_->view());
}

std::uint64_t Clipper::combine(GroupState& group, double max_norm) {
  DeviceStream& compute = shards_.compute;
  group.submit({.collective = Collective::all_reduce,
                .input = total(),
                .output = total(),
                .op = kind_ == Norm::two ? Op::sum : Op::max,
                .divisor = max_norm,
                .subject = "the gradient norm",
                .caller = shards_.caller},
               &compute);
  const std::size_t place = measured_ % kKeptNorms;
  shards_.kernels.cast(compute, total(), measures_->view().slice(place, 1));
  results_[place].kind = kind_;
  compute.record(*results_[place].arrived);
  return measured_++;
}

void Clipper::clip(const Clipper& model, double max_norm) {
  if (std::isfinite(max_norm))
    shards_.kernels.clip(shards_.compute, model.pieces_, total(), kind_, max_norm);
}

double Clipper::norm(std::uint64_t number) const {
  if (measured_ - number > kKeptNorms) {
    fail(ErrorCode::misuse,
         "a gradient norm was read after {} later ones; only the last {} are kept",
         measured_ - number - 1, kKeptNorms);
  }
  const std::size_t place = number % kKeptNorms;
  results_[place].arrived->synchronize();
  const double measure = measures_->view().as<double>()[place];
  return results_[place].kind == Norm::two ? std::sqrt(measure) : measure;
}

}  // namespace meshard::detail
