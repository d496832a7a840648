#include "fsdp/bucket_gather.hpp"

namespace meshard::detail {
namespace {

/// A wait, two barriers, two kernels, two gathers and two copies.
constexpr std::size_t kMostGatherTasks = 9;

bool has_many_gather_tasks(const Plan& plan) {
  return std::ranges::any_of(plan.buckets, [](const Plan::Bucket& each) { return each.block > 0; });
}

View values_in(const Allocation& slot, const Plan::Bucket& bucket) {
  return typed_view(slot, bucket.gather_offset, bucket.count, bucket.policy.param);
}

}  // namespace

Payload Payload::in(const Allocation& bytes, std::size_t offset, const Plan::Bucket& bucket,
                    std::size_t count) {
  if (bucket.block == 0) return {typed_view(bytes, offset, count, bucket.policy.param)};
  return {typed_view(bytes, offset, count, DType::f8_e4m3),
          typed_view(bytes, offset + count, count / bucket.block, DType::bf16), bucket.block};
}

Payload Payload::slice(std::size_t offset, std::size_t count) const {
  if (block == 0) return {data.slice(offset, count)};
  return {data.slice(offset, count), scales.slice(offset / block, count / block), block};
}

BucketGather::BucketGather(Shards& shards)
    : shards_(shards),
      groups_(shards.shard_groups.size()),
      node_shards_(shards.plan.units.size()),
      stream_(shards, "fsdp.gather", has_many_gather_tasks(shards.plan) ? kMostGatherTasks : 3) {
  const Plan& plan = shards.plan;
  const Device device = shards.compute.device();
  // Another group of the mesh may fail alone.
  const auto together = [&](const auto& work) {
    shards.everyone.bootstrap().all_or_none("allocating for gathers", work);
  };
  for (const Plan::Bucket& bucket : plan.buckets) {
    const Plan::Unit& unit = plan.units[bucket.unit];
    const bool needs_node = unit.node_bytes > 0 || (bucket.block > 0 && device == Device::host);
    if (needs_node && !groups_[unit.shard_group].on_node)
      together([&] { connect_node(unit.shard_group); });
  }
  for (std::size_t index = 0; index < groups_.size(); ++index) {
    const std::size_t bytes = plan.shard_groups[index].code_bytes;
    if (bytes == 0) continue;
    together([&] {
      groups_[index].codes =
          shards.shard_groups[index]->allocate_node_copy(device, bytes, DType::u8);
    });
  }
  together([&] {
    for (std::size_t unit = 0; unit < node_shards_.size(); ++unit) {
      const std::size_t bytes = plan.units[unit].node_bytes;
      if (bytes > 0) node_shards_[unit] = shards.device.allocate(bytes, DType::u8);
    }
    if (plan.upload_bytes > 0) uploaded_ = shards.device.allocate(plan.upload_bytes, DType::u8);
  });
}

void BucketGather::connect_node(int shard_group) {
  Communicator& group = *shards_.shard_groups[shard_group];
  const Members& members = group.members();
  std::shared_ptr<Communicator>& on_node = groups_[shard_group].on_node;
  if (members.nodes.size() == 1) {
    on_node = group.share();
    return;
  }
  const Group split =
      group.handle().split(members.node_of[members.self], 0, {.name = members.name + "/node"});
  on_node = Access::state(split).share();
  on_node->prepare(shards_.compute.device(), SumOrder::native, DType::f32);
  on_node->reserve_uneven(4 * shards_.plan.buckets.size());
  shards_.groups.insert(on_node.get());
  counts_.reserve(members.local_members().size());
  if (shards_.compute.device() == Device::cuda && members.size() % on_node->members().size() != 0)
    connect_pairs(*on_node);
}

// Uneven shares travel as messages, which NCCL would otherwise connect in the first step.
void BucketGather::connect_pairs(Communicator& on_node) {
  counts_.assign(on_node.members().size(), 1);
  const std::shared_ptr bytes = shards_.device.allocate(counts_.size(), DType::u8);
  on_node.submit({.collective = Collective::all_gather_v,
                  .input = bytes->view().slice(on_node.members().self, 1),
                  .output = bytes->view()},
                 {.subject = "its warm-up"}, nullptr, {.of_output = counts_});
}

BucketGather::PerGroup& BucketGather::group_of(const Plan::Bucket& bucket) {
  return groups_[shards_.plan.units[bucket.unit].shard_group];
}

BucketGather::Share BucketGather::share_of(const Plan::Bucket& bucket, int local_index) const {
  const Members& members = shards_.group_of(bucket.unit).members();
  const auto start = [&](std::size_t index) {
    return index * members.size() / members.local_members().size() * bucket.shard_count;
  };
  return {start(local_index), start(local_index + 1) - start(local_index)};
}

BucketGather::Share BucketGather::own_share(const Plan::Bucket& bucket) const {
  return share_of(bucket, shards_.group_of(bucket.unit).members().local_index);
}

Payload BucketGather::whole_payload(const Plan::Bucket& bucket, const Allocation& slot) {
  return bucket.dequantizes() ? Payload::in(*group_of(bucket).codes, 0, bucket, bucket.count)
                              : Payload::in(slot, bucket.gather_offset, bucket, bucket.count);
}

Payload BucketGather::node_shard(const Plan::Bucket& bucket) const {
  return Payload::in(*node_shards_[bucket.unit], bucket.node_offset, bucket,
                     own_share(bucket).count);
}

ConstView BucketGather::shard_on_device(int bucket) {
  const View shard = shards_.buckets[bucket].values->view();
  if (!uploaded_) return shard;
  const View on_gpu = typed_view(*uploaded_, 0, shard.count(), shard.dtype());
  shards_.kernels.cast(stream_.stream(), shard, on_gpu);
  return on_gpu;
}

void BucketGather::copy(const Payload& from, const Payload& to) {
  shards_.kernels.cast(stream_.stream(), from.data, to.data);
  if (from.block > 0) shards_.kernels.cast(stream_.stream(), from.scales, to.scales);
}

void BucketGather::barrier_on_node(const Plan::Bucket& bucket) {
  if (shards_.compute.device() != Device::host) return;
  stream_.submit(*group_of(bucket).on_node, {.collective = Collective::barrier},
                 shards_.label(bucket.unit));
}

void BucketGather::dequantize(const Plan::Bucket& bucket, const Payload& whole,
                              const Allocation& slot) {
  const auto [offset, count] = slot.is_node_copy() ? own_share(bucket) : Share{0, bucket.count};
  shards_.kernels.dequantize(stream_.stream(), whole.slice(offset, count).quantized(),
                             values_in(slot, bucket).slice(offset, count));
  // No rank reads the values, or writes the next codes, until all have done this.
  barrier_on_node(bucket);
}

void BucketGather::from_shards(int bucket, const Allocation& slot) {
  const Plan::Bucket& planned = shards_.plan.buckets[bucket];
  Communicator& group = shards_.group_of(planned.unit);
  const auto gather = [&](ConstView input, View output) {
    stream_.submit(group,
                   {.collective = Collective::shared_gather, .input = input, .output = output},
                   shards_.label(planned.unit));
  };
  const Payload whole = whole_payload(planned, slot);
  const ConstView shard = shard_on_device(bucket);
  if (planned.block == 0) {
    gather(shard, whole.data);
  } else {
    // The codes go straight into the slot, whose old contents a peer may still be reading.
    if (!planned.dequantizes()) barrier_on_node(planned);
    const Payload own = whole.slice(group.members().self * shard.count(), shard.count());
    shards_.kernels.quantize(stream_.stream(), shard, own.quantized());
    gather(own.data, whole.data);
    gather(own.scales, whole.scales);
  }
  if (node_shards_[planned.unit]) {
    const auto [offset, count] = own_share(planned);
    copy(whole.slice(offset, count), node_shard(planned));
  }
  if (planned.dequantizes()) dequantize(planned, whole, slot);
}

void BucketGather::gather_on_node(const Plan::Bucket& bucket, ConstView share, View whole) {
  Communicator& on_node = *group_of(bucket).on_node;
  const int local_size = on_node.members().size();
  const int ranks = shards_.group_of(bucket.unit).members().size();
  const bool is_even = ranks % local_size == 0;
  counts_.clear();
  for (int index = 0; !is_even && index < local_size; ++index)
    counts_.push_back(share_of(bucket, index).count / (bucket.count / whole.count()));
  stream_.submit(on_node,
                 {.collective = is_even ? Collective::shared_gather : Collective::all_gather_v,
                  .input = share,
                  .output = whole},
                 shards_.label(bucket.unit), {.of_output = counts_});
}

void BucketGather::from_node(int bucket, const Allocation& slot) {
  const Plan::Bucket& planned = shards_.plan.buckets[bucket];
  const Payload kept = node_shard(planned);
  const Payload whole = whole_payload(planned, slot);
  if (!slot.is_node_copy()) {
    gather_on_node(planned, kept.data, whole.data);
    if (planned.block > 0) gather_on_node(planned, kept.scales, whole.scales);
    if (planned.dequantizes()) dequantize(planned, whole, slot);
    return;
  }
  const auto [offset, count] = own_share(planned);
  barrier_on_node(planned);
  if (planned.dequantizes()) {
    shards_.kernels.dequantize(stream_.stream(), kept.quantized(),
                               values_in(slot, planned).slice(offset, count));
  } else {
    copy(kept, whole.slice(offset, count));
  }
  barrier_on_node(planned);
}

void BucketGather::count_memory(FsdpMemory& memory) const {
  memory.staging += bytes_in(uploaded_);
  for (const PerGroup& group : groups_) memory.staging += bytes_in(group.codes);
  for (const auto& shard : node_shards_) memory.node_shards += bytes_in(shard);
}

}  // namespace meshard::detail
