#pragma once

#include <optional>
#include <vector>

#include "fsdp/side_stream.hpp"
#include "fsdp/step_state.hpp"

namespace meshard::detail {

/// Adds whole gradients into the shards' gradients: by a reduce_scatter in the shard group, and
/// then an all_reduce in place among the shard's replicas.
///
/// Offloaded gradients are summed on the GPU too, with the same bits. They pass through one buffer
/// there, so all that work goes to one stream.
class ShardSums {
 public:
  /// Collective.
  explicit ShardSums(Shards& shards);

  /// `terms` lies in the slot. With `fully`, the replicas add theirs up too.
  void add(int bucket, ConstView terms, Slot& slot, bool fully);

  /// Has the replicas add up what they have not yet.
  void complete_all();

  /// Makes compute wait for the replicas' sums, and the host for offloaded gradients.
  void wait();

  /// Compute has zeroed the parameter's gradient.
  void mark_zeroed(int param) { nonzero_[param] = false; }

  /// After wait, and once compute has claimed all slots.
  void zero();

  void read_state(StepState::Gradients& state) const {
    state.contents = contents_;
    state.nonzero = nonzero_;
  }
  void set_state(const StepState::Gradients& state) {
    contents_ = state.contents;
    nonzero_ = state.nonzero;
  }

  [[nodiscard]] std::size_t staging_bytes() const { return bytes_in(staging_); }

  double divisor;
  double loss_scale = 1;

 private:
  void complete(int bucket);
  [[nodiscard]] View sums_of(int bucket) const;
  void upload(int bucket);
  void download(int bucket);
  [[nodiscard]] Call call_for(int bucket, Collective collective, ConstView input,
                              bool divides) const;

  Shards& shards_;
  std::vector<GradContent> contents_;    ///< By bucket.
  std::vector<bool> nonzero_;            ///< By parameter.
  std::vector<Slot> summed_;             ///< By bucket with replicas. They have only their events.
  std::shared_ptr<Allocation> staging_;  ///< Null unless the gradients are offloaded.
  SideStream scatter_stream_;
  std::optional<SideStream> replica_stream_;
};

}  // namespace meshard::detail
