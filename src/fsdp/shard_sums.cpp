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
  if (shards.spec.offloads()) {
    shards.everyone.prepare(Device::host, SumOrder::native, DType::f32);
    shards.everyone.bootstrap().all_or_none("allocating for offloaded gradients", [&] {
      staging_ = shards.device.allocate(shards.plan.download_bytes, DType::u8);
    });
  }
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
    if (!replica_stream_ && !staging_) replica_stream_.emplace(shards, "fsdp.replicas");
  }
}

View ShardSums::sums_of(int bucket) const {
  const View grads = shards_.buckets[bucket].grads->view();
  return staging_ ? typed_view(*staging_, 0, grads.count(), grads.dtype()) : grads;
}

void ShardSums::upload(int bucket) {
  if (!staging_) return;
  shards_.kernels.cast(scatter_stream_.stream(), shards_.buckets[bucket].grads->view(),
                       sums_of(bucket));
}

void ShardSums::download(int bucket) {
  if (!staging_) return;
  shards_.kernels.cast(scatter_stream_.stream(), sums_of(bucket),
                       shards_.buckets[bucket].grads->view());
}

Call ShardSums::call_for(int bucket, Collective collective, ConstView input, bool divides) const {
  const Plan::Bucket& planned = shards_.plan.buckets[bucket];
  return {.collective = collective,
          .input = input,
          .output = sums_of(bucket),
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
    download(bucket);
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
  if (call.accumulate) upload(bucket);
  scatter_stream_.launch(group, call, shards_.label(planned.unit), shards_.compute, slot);
  if (replicas != nullptr) content = divides ? GradContent::divided_term : GradContent::term;
  if (replicas != nullptr && fully) complete(bucket);
  download(bucket);
}

void ShardSums::complete(int bucket) {
  Communicator& replicas = *shards_.buckets[bucket].replicas;
  const Call call = call_for(bucket, Collective::all_reduce, sums_of(bucket),
                             contents_[bucket] == GradContent::term);
  const std::string& label = shards_.label(shards_.plan.buckets[bucket].unit);
  if (replica_stream_) {
    replica_stream_->launch(replicas, call, label, scatter_stream_.stream(), summed_[bucket]);
  } else {
    scatter_stream_.submit(replicas, call, label);
  }
  contents_[bucket] = GradContent::sum;
}

void ShardSums::complete_all() {
  for (int bucket = 0; bucket < std::ssize(contents_); ++bucket) {
    if (contents_[bucket] == GradContent::sum) continue;
    upload(bucket);
    complete(bucket);
    download(bucket);
  }
  // The application may now write to any of them, also to one that no pass has reached.
  for (std::size_t param = 0; param < nonzero_.size(); ++param)
    nonzero_[param] = shards_.spec.params()[param].trainable;
}

void ShardSums::wait() {
  for (Slot& slot : summed_) slot.claim(shards_.compute);
  if (staging_) scatter_stream_.stream().synchronize();
}

void ShardSums::zero() {
  for (const Shards::Bucket& bucket : shards_.buckets) {
    if (bucket.grads) shards_.shard_kernels.zero(shards_.shard_stream, bucket.grads->view());
  }
  std::ranges::fill(contents_, GradContent::sum);
  nonzero_.assign(nonzero_.size(), false);
}

}  // namespace meshard::detail
