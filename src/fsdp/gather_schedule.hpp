#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "fsdp/plan.hpp"

namespace meshard::detail {

/// Decides which unit is gathered when, and into which slot. It moves nothing. Every choice follows
/// from the order of the calls alone, never from what has finished, so all ranks make the same.
class GatherSchedule {
 public:
  static constexpr int kNone = -1;

  GatherSchedule(const ModelSpec& spec, const Plan& plan);

  /// Returns the units to gather now: what the pass lacks, then what to prefetch.
  /// Throws, and changes nothing, if passes and holds leave no slot for it.
  std::span<const int> begin_pass(int unit, bool backward);
  void end_pass(int unit, bool backward);

  /// The same for a unit that stays until it is released, or expires.
  std::span<const int> hold(int unit);
  void release(int unit);

  /// The next pass begins a step, or a microbatch.
  void end_backward();

  /// Outside passes. Forgets all copies.
  void expire();

  [[nodiscard]] int slot_of(int unit) const { return units_[unit].slot; }
  [[nodiscard]] bool in_use(int unit) const { return units_[unit].passes > 0 || units_[unit].held; }
  [[nodiscard]] bool in_a_pass(int unit) const { return units_[unit].passes > 0; }

 private:
  struct Unit {
    int slot = kNone;
    int passes = 0;  ///< Open ones that need it.
    bool held = false;
    bool wanted = false;
    std::uint64_t forward_sweep = 0;  ///< In which it last ran forward.
  };

  void follow(int unit, bool backward);
  void restart_forward();
  void want_passes_from(int unit, bool backward);
  void place_wanted(int needed);
  [[nodiscard]] int ring_slot_for(int unit, bool needed);
  void check_room(int unit) const;
  void forget(int unit);

  const ModelSpec& spec_;
  const Plan& plan_;
  std::vector<Unit> units_;
  std::vector<int> unit_in_;  ///< By slot.
  std::vector<int> cursors_;  ///< By shard group.
  std::vector<int> wanted_;
  std::vector<int> to_gather_;
  int open_passes_ = 0;
  int open_backward_passes_ = 0;
  int last_backward_ = kNone;
  /// Numbers the runs of forward passes in which no unit comes twice. A backward pass or an expiry
  /// also ends one.
  std::uint64_t sweep_ = 1;
};

}  // namespace meshard::detail
