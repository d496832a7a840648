#pragma once

#include <memory>
#include <vector>

#include "fsdp/side_stream.hpp"

namespace meshard::detail {

/// What a gather carries for a run of a bucket: its values, or its codes and their scales.
struct Payload {
  /// Laid out as Plan::Bucket::payload_bytes counts it.
  static Payload in(const Allocation& bytes, std::size_t offset, const Plan::Bucket& bucket,
                    std::size_t count);

  [[nodiscard]] Payload slice(std::size_t offset, std::size_t count) const;
  [[nodiscard]] kernels::Quantized quantized() const { return {data, scales, block}; }

  View data;
  View scales{};
  std::size_t block = 0;  ///< 0 if it has no scales.
};

/// Fills a bucket's place in a slot, from the shards or from the node shards.
///
/// A rank's *share* is a run of whole shards, such that the shares of a node's ranks make up the
/// bucket. A node shard holds the payload of that share. On the host, a node's ranks have one slot
/// between them, and each dequantizes or restores only its share.
class BucketGather {
 public:
  /// Collective.
  explicit BucketGather(Shards& shards);

  /// Both only enqueue. `from_shards` also fills the node shard, if the unit has one.
  void from_shards(int bucket, const Allocation& slot);
  void from_node(int bucket, const Allocation& slot);

  void count_memory(FsdpMemory& memory) const;
  [[nodiscard]] SideStream& stream() { return stream_; }

 private:
  /// What belongs to one shard group.
  struct PerGroup {
    std::shared_ptr<Communicator> on_node;  ///< Its ranks on this node. Null if nothing needs them.
    std::shared_ptr<Allocation> codes;
  };

  struct Share {
    std::size_t offset = 0;
    std::size_t count = 0;
  };

  void connect_node(int shard_group);
  void connect_pairs(Communicator& on_node);
  [[nodiscard]] PerGroup& group_of(const Plan::Bucket& bucket);
  [[nodiscard]] Share share_of(const Plan::Bucket& bucket, int local_index) const;
  [[nodiscard]] Share own_share(const Plan::Bucket& bucket) const;
  [[nodiscard]] Payload whole_payload(const Plan::Bucket& bucket, const Allocation& slot);
  [[nodiscard]] Payload node_shard(const Plan::Bucket& bucket) const;
  [[nodiscard]] ConstView shard_on_device(int bucket);
  void copy(const Payload& from, const Payload& to);
  void dequantize(const Plan::Bucket& bucket, const Payload& whole, const Allocation& slot);
  void gather_on_node(const Plan::Bucket& bucket, ConstView share, View whole);
  void barrier_on_node(const Plan::Bucket& bucket);

  Shards& shards_;
  std::vector<PerGroup> groups_;
  std::vector<std::shared_ptr<Allocation>> node_shards_;  ///< By unit.
  std::shared_ptr<Allocation> uploaded_;                  ///< One offloaded shard.
  std::vector<std::size_t> counts_;  ///< Kept, so that a step allocates nothing.
  SideStream stream_;                ///< Last, so that its work ends before the memory does.
};

}  // namespace meshard::detail
