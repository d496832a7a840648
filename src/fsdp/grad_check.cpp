#include "fsdp/grad_check.hpp"

namespace meshard::detail {
namespace {

// Indices into the words.
constexpr std::size_t kOwnCulprit = sizeof(kernels::SkipCount) / sizeof(std::int32_t);
constexpr std::size_t kJointCulprit = kOwnCulprit + 1;
constexpr std::size_t kFirstUsed = kernels::kGradCheckWords;

}  // namespace

GradCheck::GradCheck(Shards& shards) : shards_(shards) {
  shards.everyone.bootstrap().all_or_none("allocating for the check of gradients", [&] {
    words_ = shards.shard_device.allocate(kFirstUsed + shards.plan.params.size(), DType::i32);
    skipped_ = std::make_shared<SkippedSteps>(shards);
  });
  shards.shard_stream.add_deferred_check(skipped_);
  grads_.reserve(shards.plan.params.size());
}

std::int32_t* GradCheck::word(std::size_t index) const {
  return static_cast<std::int32_t*>(words_->view().data()) + index;
}

const kernels::Culprits* GradCheck::culprits() const {
  return reinterpret_cast<const kernels::Culprits*>(word(kOwnCulprit));
}

std::int32_t* GradCheck::is_used(int param) const { return word(kFirstUsed + param); }

void GradCheck::take_joint_verdict(ConstView culprit, const ParamNames& names) {
  shards_.shard_kernels.cast(shards_.shard_stream, culprit, words_->view().slice(kJointCulprit, 1));
  skipped_->set_joint_names(names);
  has_joint_verdict_ = true;
  is_current_ = false;
}

void GradCheck::list_grad(int param, const std::vector<bool>& touched) {
  const View piece = shards_.grad(param);
  if (!shards_.spec.params()[param].trainable || piece.count() == 0) return;
  // The application may have written to Param::shard_grad, which uses the parameter too.
  grads_.push_back({piece, param + 1, touched[param] ? nullptr : is_used(param)});
}

void GradCheck::run(std::span<const int> params, const std::vector<bool>& touched) {
  const Traced range(shards_.everyone.environment().trace(), "checking the gradients");
  const kernels::Launcher& kernels = shards_.shard_kernels;
  DeviceStream& stream = shards_.shard_stream;
  const View words = words_->view();
  grads_.clear();
  if (is_current_) {
    for (const int param : params) list_grad(param, touched);
  } else {
    kernels.zero(stream, words.slice(kOwnCulprit, has_joint_verdict_ ? 1 : 2));
    for (int param = 0; param < std::ssize(touched); ++param) list_grad(param, touched);
  }
  kernels.set_flags(stream, touched, words.slice(kFirstUsed, touched.size()));
  kernels.inspect(stream, grads_, word(kOwnCulprit), /*norm=*/nullptr);

  const View findings = words.slice(kOwnCulprit, words.count() - kOwnCulprit);
  shards_.everyone.submit(
      {.collective = Collective::all_reduce, .input = findings, .output = findings, .op = Op::max},
      {.subject = "the check of the gradients", .caller = shards_.caller}, &stream);
  kernels.count_skip(stream, culprits(), reinterpret_cast<kernels::SkipCount*>(word(0)));
  const auto fetch = [this] { skipped_->fetch(shards_, words_->view().slice(0, kOwnCulprit)); };
  // Each fetch takes another place on the host, so it cannot be part of a graph.
  if (Capture* capture = stream.capture("an optimizer's step")) {
    capture->add({.after_launch = fetch});
  } else {
    fetch();
  }
  // If this throws, the application may repair the gradients and step again.
  is_current_ = false;
  if (stream.device() == Device::host) skipped_->check(Clock::now());
  is_current_ = true;
}

}  // namespace meshard::detail
