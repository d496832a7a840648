#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "fsdp/plan.hpp"

namespace meshard::detail {

/// One use of a unit by the application.
struct PassId {
  int unit = 0;
  bool backward = false;
  /// Whether it begins and ends by calls. The application may then keep pointers to its values.
  bool by_calls = false;

  friend bool operator==(const PassId&, const PassId&) = default;
};

/// Decides which unit is gathered when, and into which slot. It moves nothing. Every choice follows
/// from the order of the calls alone, never from what has finished, so all ranks make the same.
///
/// An autograd system keeps pointers to a unit's values from forward to backward. So each unit has
/// a home, the slot in which the application last saw it, and goes back there if it can. A
/// pinned unit must.
class GatherSchedule {
 public:
  static constexpr int kNone = -1;

  struct Gather {
    int unit = 0;
    bool from_node = false;  ///< From the node shards, which an earlier gather has filled.
  };
  using Gathers = std::span<const Gather>;

  GatherSchedule(const ModelSpec& spec, const Plan& plan);

  /// Returns what to gather now: what the pass lacks, then what to prefetch.
  /// Throws, and changes nothing, if passes and holds leave no slot for it.
  Gathers begin_pass(PassId pass);
  void end_pass(PassId pass);

  /// Prefetches for an open pass, once an earlier one has ended and left its slot.
  Gathers look_ahead(PassId pass);

  /// As begin_pass, for a unit that stays until it is released, or expires.
  Gathers hold(int unit);
  void release(int unit);

  /// The weights change, so pointers from earlier holds have no further use.
  void unpin_held();

  /// The next pass begins a step, or a microbatch.
  void end_backward();

  /// Outside passes. Forgets all copies.
  void expire();

  [[nodiscard]] int slot_of(int unit) const { return units_[unit].slot; }
  [[nodiscard]] bool in_use(int unit) const { return units_[unit].passes > 0 || units_[unit].held; }
  [[nodiscard]] bool is_pinned(int unit) const { return units_[unit].is_pinned(); }
  [[nodiscard]] bool in_a_pass(int unit) const { return units_[unit].passes > 0; }

 private:
  struct Unit {
    [[nodiscard]] bool is_pinned() const { return is_pinned_for_life || is_pinned_by_hold; }

    int slot = kNone;
    int home = kNone;
    int passes = 0;  ///< Open ones that need it.
    bool held = false;
    bool wanted = false;
    bool is_pinned_for_life = false;
    bool is_pinned_by_hold = false;
    bool is_on_node = false;          ///< Whether its node shards are filled.
    std::uint64_t forward_sweep = 0;  ///< In which it last ran forward.
  };

  /// Whether it lies in a ring of slots.
  [[nodiscard]] bool takes_turns(int unit) const;
  /// For a unit that has a home.
  [[nodiscard]] bool can_go_home(int unit) const;
  void choose_home(int unit);
  void follow(int unit, bool backward);
  void restart_forward();
  void want_passes_from(int unit, bool backward);
  void place_wanted(int needed, bool at_home);
  [[nodiscard]] int ring_slot_for(int unit, bool needed, bool at_home);
  void check_room(int unit, bool at_home) const;
  void evict(int unit);

  const ModelSpec& spec_;
  const Plan& plan_;
  std::vector<Unit> units_;
  std::vector<int> unit_in_;     ///< By slot.
  std::vector<int> cursors_;     ///< By shard group.
  std::vector<int> last_slots_;  ///< By shard group: that of the latest pass in its ring.
  std::vector<int> wanted_;
  std::vector<Gather> to_gather_;
  int open_passes_ = 0;
  int open_backward_passes_ = 0;
  int last_backward_ = kNone;
  /// Numbers the runs of forward passes in which no unit comes twice. A backward pass or an expiry
  /// also ends one.
  std::uint64_t sweep_ = 1;
};

}  // namespace meshard::detail
