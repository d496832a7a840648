#include "fsdp/skipped_steps.hpp"

#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kCountWords = sizeof(kernels::SkipCount) / sizeof(std::int32_t);

}  // namespace

SkippedSteps::SkippedSteps(const Shards& shards)
    : on_gpu_(shards.shard_stream.device() == Device::cuda),
      counts_(shards.shard_device.allocate_pinned(kKeptCounts * kCountWords, DType::i32)) {
  for (const ModelSpec::Param& param : shards.spec.params()) own_names_.push_back(param.name);
  for (Fetch& each : fetches_) each.arrived = shards.shard_device.make_event();
}

View SkippedSteps::slot_of(std::uint64_t fetch) const {
  return counts_->view().slice(fetch % kKeptCounts * kCountWords, kCountWords);
}

kernels::SkipCount SkippedSteps::read(std::uint64_t fetch) const {
  return *static_cast<const kernels::SkipCount*>(slot_of(fetch).data());
}

void SkippedSteps::fetch(const Shards& shards, ConstView count) {
  const std::lock_guard lock(mutex_);
  Fetch& next = fetches_[fetched_ % kKeptCounts];
  shards.shard_kernels.cast(shards.shard_stream, count, slot_of(fetched_));
  shards.shard_stream.record(*next.arrived);
  next.enqueued = Clock::now();
  ++fetched_;
}

void SkippedSteps::set_joint_names(ParamNames names) {
  const std::lock_guard lock(mutex_);
  joint_names_ = std::move(names);
}

void SkippedSteps::check(Clock::time_point until) {
  const std::lock_guard lock(mutex_);
  const std::uint64_t oldest = std::max(checked_, fetched_ - std::min(fetched_, kKeptCounts));
  std::uint64_t end = fetched_;
  while (end > oldest && fetches_[(end - 1) % kKeptCounts].enqueued > until) --end;
  if (end == oldest) return;
  fetches_[(end - 1) % kKeptCounts].arrived->synchronize();
  checked_ = end;

  const auto [all_steps, culprits] = read(end - 1);
  const std::int32_t steps = all_steps - std::exchange(reported_steps_, all_steps);
  if (steps == 0) return;
  std::string_view name = "another model";
  if (culprits.own != 0) {
    name = own_names_[culprits.own - 1];
  } else if (std::cmp_less_equal(culprits.joint, joint_names_->size())) {
    name = (*joint_names_)[culprits.joint - 1];
  }
  fail(ErrorCode::not_finite,
       "the gradient of \"{}\" is not finite{}, so {} changed nothing; call Fsdp::zero_grad on all "
       "ranks to go on",
       name, culprits.own != 0 ? "" : ", as the last norm of its models found",
       on_gpu_ ? counted(steps, "earlier optimizer step") : "the optimizer's step");
}

bool SkippedSteps::is_settled() {
  const std::lock_guard lock(mutex_);
  return checked_ == fetched_ || (fetches_[(fetched_ - 1) % kKeptCounts].arrived->reached() &&
                                  read(fetched_ - 1).steps == reported_steps_);
}

}  // namespace meshard::detail
