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
  enum class Reach : std::uint8_t {
    collectives,
    messages,
    everything,  ///< All calls that involve the rank, which has ended its context.
    context,     ///< All calls of all ranks: the rank has called Context::fail.
  };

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

  void open(const std::shared_ptr<Endpoint>& endpoint, int tag);
  void close() noexcept { channel_.close(); }
  [[nodiscard]] bool has_unreceived() const { return channel_.has_unreceived(); }

  /// The first notice of a rank that has failed the whole context, if one has arrived.
  [[nodiscard]] const std::optional<Notice>& context_failure() const { return context_failure_; }

  void announce(const Scope& scope, const Issued& issued, Reach reach, std::string_view error);
  void withdraw(const Scope& scope);

  void look();

  /// A refusal that keeps this operation from finishing, unless its rank tries again.
  [[nodiscard]] const Notice* holding_up(const Operation& operation) const;

  /// For the ranks of a large group that have not heard it from its source.
  void pass_on(const std::vector<int>& ranks, const Notice& notice);

 private:
  ControlChannel channel_;
  int rank_ = 0;
  std::vector<int> all_ranks_;
  std::optional<Notice> context_failure_;
  std::uint64_t serial_ = 0;
  /// By scope and rank: its latest.
  std::map<std::pair<std::uint64_t, int>, Notice> notices_;
  /// By scope: where this rank stood when it was last refused.
  std::map<std::uint64_t, Standing> own_;
};

}  // namespace meshard::detail
