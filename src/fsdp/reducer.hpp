#pragma once

#include <vector>

#include "fsdp/shard_sums.hpp"

namespace meshard::detail {

/// Gives backward passes their gradient buffers, and passes those on: to the shards, or to this
/// rank's own sums. A unit's buffer is open from the first backward pass that needs it until the
/// last of its users.
class Reducer {
 public:
  /// Collective.
  explicit Reducer(Shards& shards);

  /// Collective, between steps. Allocates the buffers that the plan has, and this lacks.
  void provide();

  /// Comes before `before_pass`. Throws if the open passes leave no slot for this one.
  void check_room(int unit) const;
  void before_pass(int unit);
  void after_pass(int unit);

  /// Whether a backward pass is running that may write the unit's gradients.
  [[nodiscard]] bool is_writable(int unit) const { return gradients_[unit].writers > 0; }

  /// The gradient of a trainable parameter of such a unit. With `zero`, a first access clears it.
  [[nodiscard]] View grad(int param, bool zero);
  [[nodiscard]] bool touched(int param) const { return touched_[param]; }

  /// By parameter: whether this rank has asked for its gradient since that was last zeroed.
  [[nodiscard]] const std::vector<bool>& used() const { return used_; }

  /// Compute has zeroed the parameter's gradient.
  void mark_zeroed(int param);

  /// The gradient now holds those of other stages too. All of them must take the same step, so it
  /// is used if the sum is not zero, whichever stage has asked for it.
  void mark_shared_sum(int param) {
    used_[param] = false;
    is_shared_sum_[param] = true;
  }
  [[nodiscard]] bool is_shared_sum(int param) const { return is_shared_sum_[param]; }

  /// Reduces what is left as far as `sync` says, and makes compute wait for all reductions.
  void finish();

  /// Outside passes. Drops all gradients, however far they have come.
  void zero();

  void read_state(StepState::Gradients& state) const;
  /// Outside passes. It also closes all units' buffers.
  void set_state(const StepState::Gradients& state);

  void count_memory(FsdpMemory& memory) const;
  [[nodiscard]] ShardSums& sums() { return sums_; }

  GradSync sync = GradSync::all;

 private:
  static constexpr int kClosed = -1;

  struct Gradient {
    int slot = kClosed;
    int writers = 0;
    std::size_t passes = 0;  ///< Of its users, since it was opened.
  };

  [[nodiscard]] bool trains(int bucket) const;
  [[nodiscard]] bool needs_opening(int unit) const;
  void open(int unit);
  void close(int unit);
  void zero_untouched(int bucket);
  void reduce_local(int bucket);
  void wait();
  [[nodiscard]] View flat(int bucket) const;
  [[nodiscard]] View local(int bucket) const;

  Shards& shards_;
  std::vector<Slot> slots_;
  std::vector<bool> slot_is_open_;
  std::vector<int> cursors_;         ///< By shard group.
  std::vector<Slot> locals_;         ///< By unit.
  std::vector<bool> has_local_;      ///< By bucket.
  std::vector<Gradient> gradients_;  ///< By unit.
  std::vector<bool> touched_;        ///< By parameter, since its unit was opened.
  std::vector<bool> used_;
  std::vector<bool> is_shared_sum_;
  ShardSums sums_;  ///< Last, so that its work ends before the slots do.
};

}  // namespace meshard::detail
