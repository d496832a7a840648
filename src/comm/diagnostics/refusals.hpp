#pragma once

#include <map>
#include <optional>
#include <set>

#include "comm/diagnostics/control_channel.hpp"
#include "comm/diagnostics/operation.hpp"

namespace meshard::detail {

/// Tells the other ranks that this rank's call was refused, for a bad argument for example, or that
/// this rank has left the context. They can then fail at once, instead of waiting until their
/// deadline. One thread at a time may use it.
class Refusals {
 public:
  /// Which calls of the other ranks cannot finish.
  enum class Reach : std::uint8_t {
    collectives,  ///< The group's collectives after the last one that the rank has issued.
    departed,     ///< The same, and its messages, because the rank will make no more calls.
    messages,     ///< The group's point-to-point calls with the rank.
    cancelled,    ///< The same, because the rank has cancelled such a call.
    everything,   ///< All calls that involve the rank, which has ended its context.
    context,      ///< All calls of all ranks: the rank has called Context::fail.
  };

  /// How far a rank has come in a group: the numbers of its last calls, and how many of its
  /// collectives were refused since.
  struct Standing {
    Issued issued{};
    std::uint64_t refused = 0;

    auto operator<=>(const Standing& other) const = default;
  };

  struct Notice {
    int rank = 0;
    std::uint64_t scope = 0;
    std::uint64_t serial = 0;  ///< Counts that rank's notices, so that the latest wins.
    Standing standing{};
    Reach reach = Reach::collectives;
    std::string error{};  ///< Empty once the rank has made another call on the group.
  };

  void open(const std::shared_ptr<Endpoint>& endpoint, int tag);
  void close() noexcept { channel_.close(); }
  [[nodiscard]] bool has_unreceived() const { return channel_.has_unreceived(); }

  /// The first notice of a rank that has failed the whole context, if one has arrived.
  [[nodiscard]] const std::optional<Notice>& context_failure() const { return context_failure_; }

  void announce(const Scope& scope, const Issued& issued, Reach reach, std::string_view error,
                const std::vector<int>& peers);
  /// Cancels this rank's notice for the scope.
  void withdraw(const Scope& scope);

  /// Receives the notices that have arrived.
  void poll();

  /// A notice that keeps this operation from finishing unless its rank tries again, or null.
  [[nodiscard]] const Notice* blocking_notice(const Operation& operation) const;

  /// Sends the notice to this rank's gossip partners among `ranks`. In a large group, most ranks
  /// get a notice only when another rank forwards it. `peers` get it directly.
  void pass_on(const std::vector<int>& ranks, const Notice& notice, std::set<int> peers = {});

 private:
  [[nodiscard]] bool blocks(const Notice& notice, const Operation& operation) const;

  ControlChannel channel_;
  int rank_ = 0;
  std::vector<int> all_ranks_;
  std::optional<Notice> context_failure_;
  std::uint64_t serial_ = 0;
  /// By scope and rank: that rank's latest notice.
  std::map<std::pair<std::uint64_t, int>, Notice> notices_;
  /// By scope: this rank's standing at its last refusal.
  std::map<std::uint64_t, Standing> own_;
  /// By scope: the ranks that were told of this rank's standing refusal directly.
  std::map<std::uint64_t, std::set<int>> told_;
  int departures_forwarded_ = 0;
};

}  // namespace meshard::detail
