#pragma once

#include <vector>

#include "fsdp/side_stream.hpp"

namespace meshard::detail {

/// Gives backward passes their gradient buffers, and averages those into the shards' gradients.
/// A unit's buffer is open from the first backward pass that needs it until the last of its users.
class Reducer {
 public:
  /// Collective.
  explicit Reducer(Shards& shards);

  void before_pass(int unit);
  void after_pass(int unit);

  /// The gradient of a parameter of an open unit. With `zero`, a first access clears it.
  [[nodiscard]] View grad(int param, bool zero);
  [[nodiscard]] bool touched(int param) const { return touched_[param]; }

  /// Reduces what is still open, and makes compute wait for all reductions.
  void finish();

 private:
  static constexpr int kClosed = -1;

  struct Gradient {
    int slot = kClosed;
    std::size_t passes = 0;  ///< Of its users, since it was opened.
  };

  void open(int unit);
  void close(int unit);
  void zero_untouched(int unit);
  [[nodiscard]] View flat(int unit) const;

  Shards& shards_;
  std::vector<Slot> slots_;
  std::vector<Gradient> gradients_;  ///< By unit.
  std::vector<bool> touched_;        ///< By parameter, since its unit was opened.
  int ring_cursor_ = 0;
  SideStream stream_;  ///< Last, so that its work ends before the slots do.
};

}  // namespace meshard::detail
