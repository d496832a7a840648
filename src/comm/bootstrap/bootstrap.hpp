#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "comm/bootstrap/wait_policy.hpp"
#include "comm/descriptors/tree_walk.hpp"
#include "core/single_user.hpp"

namespace meshard::detail {

class GroupChannel;

/// Set-up traffic among the members of a group: votes, gathers and broadcasts over MPI messages.
///
/// Each call is collective and blocking, and waits as the WaitPolicy says. `what` names the call in
/// errors, as in "making a mesh". Every collective call starts with the same pattern of about
/// log2(members) messages, so members that are in different calls do not hang: all of them throw a
/// mismatch. One thread at a time may make calls. Any thread may read `failure`.
class Bootstrap {
 public:
  /// Combines the values of two adjacent ranges of members. `left` belongs to the lower range, and
  /// receives the result.
  using Merge = std::function<void(std::string& left, std::string_view right)>;

  /// `channel` and `waits` must outlive the Bootstrap. Give a `purpose` while a group is being made
  /// and has no tags of its own: its members then share the context's tags with other sets of
  /// ranks, and the text tells the sets apart.
  Bootstrap(const GroupChannel& channel, const WaitPolicy& waits, std::string purpose = {});

  /// The error that has left the members out of step, if any. Every later call throws it again.
  [[nodiscard]] const Error* failure() const {
    return has_failed_ && failure_ ? &*failure_ : nullptr;
  }

  // Votes, whose messages do not grow with the group.

  void barrier(std::string_view what);
  /// Returns once all members are sure to enter the blocking MPI call that follows.
  void guard(std::string_view what);
  bool all(std::string_view what, bool condition);
  std::uint64_t max(std::string_view what, std::uint64_t value);
  /// Element-wise reductions. All members must give the same number of values. A sum wraps modulo
  /// 2^64.
  std::vector<std::uint64_t> all_reduce_min(std::string_view what,
                                            const std::vector<std::uint64_t>& values);
  std::vector<std::uint64_t> all_reduce_max(std::string_view what,
                                            const std::vector<std::uint64_t>& values);
  std::vector<std::uint64_t> all_reduce_sum(std::string_view what,
                                            const std::vector<std::uint64_t>& values);

  /// The text of the lowest member whose text is not empty, if there is one.
  std::string first_text(std::string_view what, std::string text);

  /// Unless all descriptions are equal, throws on all members, quoting the first line that differs.
  void agree(std::string_view what, const std::string& description);

  /// Runs a local step. If the step throws on any member, all members throw the error of the lowest
  /// such member.
  void all_or_none(std::string_view what, const std::function<void()>& step);

  /// The same for a step that is collective over parts of the group. Only out_of_memory is voted
  /// on. After any other error, some members may never come to the vote.
  void all_parts_or_none(std::string_view what, const std::function<void()>& step);

  // Broadcasts and gathers.

  static constexpr std::size_t kLongestBroadcast = std::size_t{1} << 30;
  /// Sends at most that much of the root's text.
  std::string broadcast(std::string_view what, std::string_view text, int root);
  std::uint64_t broadcast_number(std::string_view what, std::uint64_t value, int root);
  std::vector<std::uint64_t> all_gather(std::string_view what, std::uint64_t value);
  std::vector<std::string> all_gather_texts(std::string_view what, std::string_view text);

  /// By member.
  using Texts = std::map<int, std::string>;
  /// Takes a text for some of the members, and returns the texts for this one, by their senders.
  /// Texts travel together and are forwarded, so a member sends log2(members) messages however many
  /// it writes to or hears from.
  Texts all_to_all(std::string_view what, const Texts& outgoing);

  /// The reduction on which the calls above are built. `kind` names the format of the values, and
  /// must be equal on all members.
  std::string all_reduce(std::string_view what, std::string_view kind, std::string value,
                         const Merge& merge);

  /// The send or the receive of a point-to-point call, and the bytes that it swaps with its peer.
  struct Half {
    int member = kNobody;
    bool sends = false;
    std::string bytes;
  };

  /// Not collective. Replaces each half's bytes with those of the peer's matching half. Both halves
  /// must hold the same number of bytes.
  void exchange(std::string_view what, std::span<Half> halves);

 private:
  template <class Body>
  void run_exclusively(std::string_view what, const Body& body);

  const GroupChannel& channel_;
  const WaitPolicy& waits_;
  std::string purpose_;
  int self_;
  std::vector<TreeStep> steps_;
  std::optional<Error> failure_;
  std::atomic<bool> has_failed_ = false;  ///< Publishes `failure_` to other threads.
  SingleUser user_;
};

}  // namespace meshard::detail
