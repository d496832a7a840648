#include "fsdp/clipper.hpp"

#include <bit>
#include <cmath>
#include <limits>

namespace meshard::detail {

namespace {

/// As the id that `inspect` writes for a piece that is not finite, it makes an f32 NaN.
constexpr auto kBitsOfNan = std::bit_cast<std::int32_t>(std::numeric_limits<float>::quiet_NaN());

}  // namespace

Clipper::Clipper(Shards& shards) : shards_(shards), results_(2 * kKeptNorms) {
  shards.everyone.bootstrap().all_or_none("allocating for the gradient norm", [&] {
    workspace_ = shards.shard_device.allocate(kernels::kNormWorkspace, DType::f64);
    nan_flag_ = shards.shard_device.allocate(1, DType::f32);
    measures_ = shards.shard_device.allocate_pinned(results_.size(), DType::f64);
  });
  for (Result& result : results_) result.arrived = shards.shard_device.make_event();
  pieces_.reserve(shards.plan.params.size());
  params_of_pieces_.reserve(shards.plan.params.size());
  counted_.reserve(shards.plan.params.size());
  inspected_.reserve(shards.plan.params.size());
  list_pieces();
}

void Clipper::list_pieces() {
  pieces_.clear();
  params_of_pieces_.clear();
  for (int param = 0; param < std::ssize(shards_.plan.params); ++param) {
    const View piece = shards_.grad(param);
    if (!shards_.spec.params()[param].trainable || piece.count() == 0) continue;
    pieces_.push_back(piece);
    params_of_pieces_.push_back(param);
  }
}

// The ranks compare `max_norm` with the call.
void Clipper::all_reduce(Communicator& group, View values, Op op, double max_norm) const {
  group.submit({.collective = Collective::all_reduce,
                .input = values,
                .output = values,
                .op = op,
                .divisor = max_norm},
               {.subject = "the gradient norm", .caller = shards_.caller}, &shards_.shard_stream);
}

// Only the first copy of a piece counts in the norm, but another may have overflowed alone.
void Clipper::add_nan_of_copies() {
  if (inspected_.empty()) return;
  const View flag = nan_flag_->view();
  shards_.shard_kernels.zero(shards_.shard_stream, flag);
  shards_.shard_kernels.inspect(shards_.shard_stream, inspected_,
                                static_cast<std::int32_t*>(flag.data()),
                                /*norm=*/nullptr);
  shards_.shard_kernels.add(shards_.shard_stream, flag, total());
}

void Clipper::measure_squares(std::span<const Clipper* const> models, const JointNorm* joint,
                              Communicator& group, double max_norm) {
  const kernels::Launcher& kernels = shards_.shard_kernels;
  DeviceStream& stream = shards_.shard_stream;
  const bool has_shared = joint != nullptr && joint->row_width > 0;
  const View sums = has_shared ? joint->sums->view() : total();
  const auto add_up = [&](std::span<const View> pieces, int sum) {
    kernels.zero(stream, total());
    kernels.measure(stream, pieces, Norm::two, workspace_->view());
    if (sum == 0) add_nan_of_copies();
    if (has_shared) kernels.add(stream, total(), sums.slice(sum, 1));
  };
  if (has_shared) kernels.zero(stream, sums);
  counted_.clear();
  inspected_.clear();
  for (std::size_t index = 0; index < models.size(); ++index) {
    const Clipper& model = *models[index];
    for (std::size_t piece = 0; piece < model.pieces_.size(); ++piece) {
      const int param = model.params_of_pieces_[piece];
      if (!model.shards_.is_first_copy[param]) {
        inspected_.push_back({model.pieces_[piece], kBitsOfNan});
        continue;
      }
      const int sum = has_shared ? joint->params[index][param].sum : JointNorm::kNotShared;
      sum == JointNorm::kNotShared ? counted_.push_back(model.pieces_[piece])
                                   : add_up({&model.pieces_[piece], 1}, sum);
    }
  }
  add_up(counted_, 0);
  all_reduce(group, sums, Op::sum, max_norm);
  if (!has_shared) return;
  kernels.cast(stream, sums.slice(0, 1), total());
  kernels.add_distinct(stream, sums.slice(1, sums.count() - 1), joint->row_width, total());
}

void Clipper::find_culprit(std::span<const Clipper* const> models, const JointNorm& joint,
                           Communicator& group) {
  inspected_.clear();
  for (std::size_t index = 0; index < models.size(); ++index) {
    const Clipper& model = *models[index];
    for (std::size_t piece = 0; piece < model.pieces_.size(); ++piece) {
      inspected_.push_back(
          {model.pieces_[piece], joint.params[index][model.params_of_pieces_[piece]].id});
    }
  }
  const View culprit = joint.culprit->view();
  shards_.shard_kernels.zero(shards_.shard_stream, culprit);
  shards_.shard_kernels.inspect(shards_.shard_stream, inspected_,
                                static_cast<std::int32_t*>(culprit.data()),
                                static_cast<const double*>(total().data()));
  all_reduce(group, culprit, Op::max, 0);
}

std::uint64_t Clipper::clip(std::span<const Clipper* const> models, const JointNorm* joint,
                            Communicator& group, Norm kind, double max_norm) {
  const kernels::Launcher& kernels = shards_.shard_kernels;
  DeviceStream& stream = shards_.shard_stream;
  Capture* const capture = stream.capture("clip_grad_norm");
  const std::size_t place = capture != nullptr ? take_place_for(*capture) : measured_ % kKeptNorms;
  if (kind == Norm::two) {
    measure_squares(models, joint, group, max_norm);
  } else {
    // Copies cannot raise a maximum, unless one of them has overflowed alone.
    kernels.zero(stream, total());
    for (const Clipper* model : models)
      kernels.measure(stream, model->pieces_, kind, workspace_->view());
    all_reduce(group, total(), Op::max, max_norm);
  }
  kernels.cast(stream, total(), measures_->view().slice(place, 1));
  results_[place].kind = kind;
  stream.record(*results_[place].arrived);

  if (joint != nullptr) find_culprit(models, *joint, group);
  for (const Clipper* model : models) {
    if (std::isfinite(max_norm)) kernels.clip(stream, model->pieces_, total(), kind, max_norm);
  }
  return capture != nullptr ? results_[place].number : measured_++;
}

// Each launch of a graph writes to the same place, which other norms must leave alone.
std::size_t Clipper::take_place_for(Capture& capture) {
  for (std::size_t turn = 0; turn < kKeptNorms; ++turn) {
    const std::uint64_t number = kCaptured | captured_++;
    const std::size_t place = kKeptNorms + (number % kKeptNorms);
    Result& result = results_[place];
    if (result.was_launched.use_count() > 1) continue;
    result.number = number;
    result.was_launched = std::make_shared<bool>(false);
    capture.add({.after_launch = [was_launched = result.was_launched] { *was_launched = true; }});
    return place;
  }
  fail(ErrorCode::misuse,
       "the CUDA graphs of a model measure more than {} gradient norms; destroy one of them",
       kKeptNorms);
}

std::size_t Clipper::place_of(std::uint64_t number) const {
  if (number < kCaptured) {
    if (measured_ - number <= kKeptNorms) return number % kKeptNorms;
    fail(ErrorCode::misuse,
         "a gradient norm was read after {} later ones; only the last {} are kept",
         measured_ - number - 1, kKeptNorms);
  }
  const std::size_t place = kKeptNorms + (number % kKeptNorms);
  if (results_[place].number != number)
    fail(ErrorCode::misuse, "a gradient norm was read long after its graph was destroyed");
  if (!*results_[place].was_launched) {
    fail(ErrorCode::misuse,
         "a gradient norm was read before its graph was launched; call GradNorm::get after "
         "Graph::launch");
  }
  return place;
}

double Clipper::norm(std::uint64_t number) const {
  const std::size_t place = place_of(number);
  results_[place].arrived->synchronize();
  results_[place].arrived->throw_deferred_error();
  const double measure = measures_->view().as<double>()[place];
  return results_[place].kind == Norm::two ? std::sqrt(measure) : measure;
}

}  // namespace meshard::detail
