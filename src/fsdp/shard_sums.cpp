#include "fsdp/shard_sums.hpp"

#include <set>

namespace meshard::detail {

ShardSums::ShardSums(Shards& shards)
    : divisor(Roles(shards.spec).data_size()),
      shards_(shards),
      contents_(shards.buckets.size()),
      nonzero_(shards.plan.params.size()),
      summed_(shards.buckets.size()),
      scatter_stream_(shards, "fsdp.reduce") {
  const Device device = shards.compute.device();
  const SumOrder order = shards.spec.options().order;
  shards.everyone.prepare(device, SumOrder::native, DType::f32);
  for (std::size_t bucket = 0; bucket < summed_.size(); ++bucket) {
    const Plan::Bucket& planned = shards.plan.buckets[bucket];
    Communicator* const replicas = shards.buckets[bucket].replicas;
    // A sum starts from a pass's gradients, or from those that have been accumulated locally.
    for (const DType dtype : {planned.policy.grad, planned.policy.reduce}) {
      shards.group_of(planned.unit).prepare(device, order, dtype);
      if (replicas != nullptr) replicas->prepare(device, order, dtype);
    }
    if (replicas == nullptr) continue;
    summed_[bucket].done = shards.device.make_event();
    if (!replica_stream_) replica_stream_.emplace(shards, "fsdp.replicas");
  }
}

Call ShardSums::call_for(int bucket, Collective collective, ConstView input, bool divides) const {
  const Plan::Bucket& planned = shards_.plan.buckets[bucket];
  return {.collective = collective,
          .input = input,
          .output = shards_.buckets[bucket].grads->view(),
          .op = divides ? Op::avg : Op::sum,
          .order = shards_.spec.options().order,
          .divisor = divisor * loss_scale * planned.repeats};
}

void ShardSums::add(int bucket, ConstView terms, Slot& slot, bool fully) {
  const Plan::Bucket& planned = shards_.plan.buckets[bucket];
  Communicator& group = shards_.group_of(planned.unit);
  Communicator* replicas = shards_.buckets[bucket].replicas;
  GradContent& content = contents_[bucket];
  const bool is_zero =
      content == GradContent::sum &&
      std::ranges::none_of(planned.params, [&](int param) { return nonzero_[param]; });
  for (const int param : planned.params) nonzero_[param] = shards_.spec.params()[param].trainable;

  if (replicas != nullptr && group.members().size() == 1 && is_zero && fully) {
    scatter_stream_.launch(*replicas,
                           call_for(bucket, Collective::all_reduce, terms, /*divides=*/true),
                           shards_.label(planned.unit), shards_.compute, slot);
    return;
  }

  // The division comes last where it can: not after an older sum is added, nor in 16 bits.
  const bool divides = replicas == nullptr || (content != GradContent::term &&
                                               (!is_zero || planned.policy.reduce != DType::f32));
  Call call = call_for(bucket, Collective::reduce_scatter, terms, divides);
  call.hints.may_overwrite_input = true;
  // All replicas hold an older sum, and it must count once.
  call.accumulate = !is_zero && (content != GradContent::sum || replicas == nullptr ||
                                 replicas->members().self == 0);
  if (summed_[bucket].busy) scatter_stream_.stream().wait(*summed_[bucket].done);
  scatter_stream_.launch(group, call, shards_.label(planned.unit), shards_.compute, slot);
  if (replicas == nullptr) return;
  content = divides ? GradContent::divided_term : GradContent::term;
  if (fully) complete(bucket);
}

void ShardSums::complete(int bucket) {
  if (!replica_stream_ || contents_[bucket] == GradContent::sum) return;
  const Shards::Bucket& own = shards_.buckets[bucket];
  replica_stream_->launch(*own.replicas,
                          call_for(bucket, Collective::all_reduce, own.grads->view(),
                                   contents_[bucket] == GradContent::term),
                          shards_.label(shards_.plan.buckets[bucket].unit),
                          scatter_stream_.stream(), summed_[bucket]);
  contents_[bucket] = GradContent::sum;
}

void ShardSums::complete_all() {
  for (int bucket = 0; bucket < std::ssize(contents_); ++bucket) complete(bucket);
  // The application may now write to any of them, also to one that no pass has reached.
  for (std::size_t param = 0; param < nonzero_.size(); ++param)
    nonzero_[param] = shards_.spec.params()[param].trainable;
}

void ShardSums::wait() {
  for (Slot& slot : summed_) slot.claim(shards_.compute);
}

void ShardSums::zero() {
  for (const Shards::Bucket& bucket : shards_.buckets) {
    if (bucket.grads) shards_.kernels.zero(shards_.compute, bucket.grads->view());
  }
  std::ranges::fill(contents_, GradContent::sum);
  nonzero_.assign(nonzero_.size(), false);
}

}  // namespace meshard::detail
