#pragma once

#include <map>
#include <optional>

#include "comm/diagnostics/control_channel.hpp"
#include "comm/diagnostics/operation.hpp"

namespace meshard::detail {

/// Tells a group that one of its ranks was refused a call, or has left, so that the others need not
/// wait for it until the deadline. One thread at a time.
class Refusals {
 public:
  /// Which of the others' calls cannot finish.
  enum class Reach : std::uint8_t { collectives, messages, everything };

  /// Where a rank stood: its last calls, and the collectives that it was refused since.
  struct Standing {
    Issued issued{};
    std::uint64_t refused = 0;

    auto operator<=>(const Standing& other) const = default;
  };

  struct Notice {
    int rank = 0;
    std::uint64_t scope = 0;
    std::uint64_t serial = 0;  ///< Among that rank's notices.
    Standing standing{};
    Reach reach = Reach::collectives;
    std::string error{};  ///< Empty once the rank has made another call on the group.
  };

  void open(MPI_Comm comm, int tag);
  [[nodiscard]] const ControlChannel& post() const { return channel_; }

  void announce(const Scope& scope, const Issued& issued, Reach reach, std::string_view error);
  void withdraw(const Scope& scope);

  void look();

  /// A refusal that keeps this operation from finishing, unless its rank tries again.
  [[nodiscard]] const Notice* holding_up(const Operation& operation) const;

  /// For the ranks of a large group that have not heard it from its source.
  void pass_on(const Scope& scope, const Notice& notice);

 private:
  ControlChannel channel_;
  int rank_ = 0;
  std::uint64_t serial_ = 0;
  /// By scope and rank: its latest.
  std::map<std::pair<std::uint64_t, int>, Notice> notices_;
  /// By scope: where this rank stood when it was last refused.
  std::map<std::uint64_t, Standing> own_;
};

}  // namespace meshard::detail
