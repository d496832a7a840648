#pragma once

#include <array>
#include <optional>
#include <vector>

#include "comm/algorithms/coroutine.hpp"
#include "comm/descriptors/members.hpp"
#include "comm/transports/shm/node_channel.hpp"

namespace meshard::detail {

/// Runs a group's rounds on its node channel, and finds mismatched calls. A member waits only for
/// the peers whose data it needs. Sooner or later, though, it learns whether all signatures of each
/// round match: from each peer's header, or from the summary at the top of the FlagTree. One round
/// is:
///
///   co_await rounds.room();  // The outbox is free.
///   ...                      // Fill it.
///   rounds.post(...);
///   co_await rounds.all();   // Or from(peer), or sent().
///
/// Peers are numbered by their index on the node. Using it needs the HostBackend's lock.
class Rounds final : public WaitCondition {
 public:
  /// A wait polls the channel up to `spins` times before it suspends its coroutine.
  Rounds(NodeChannel& channel, const Members& members, int spins);

  [[nodiscard]] NodeChannel& channel() const { return channel_; }
  [[nodiscard]] int self() const { return self_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int spins() const { return spins_; }

  /// Sets the call that the next rounds belong to. Without `compares`, a mismatch in them throws
  /// nothing, and the caller must ask `first_to_differ`.
  void begin(const Signature& signature, std::uint64_t number, bool compares = true) {
    call_ = {signature, number, compares};
  }

  /// Waits until the peers are done with the memory of the next outbox.
  [[nodiscard]] Awaiter room() {
    return await(kEveryone,
                 std::max(round_ - std::min(round_, NodeChannel::kLead), window_free_from_));
  }

  void post(MessageHeader::Form form, std::size_t bytes, DType dtype);
  void post_nothing() { post(MessageHeader::kNothing, 0, DType::u8); }

  /// Posts a round which says that this member is done with the window. It does not wait, but the
  /// next `room` waits until all have posted that round.
  void leave_window() {
    post_nothing();
    window_free_from_ = round_;
  }

  /// Waits until all peers have posted this round.
  /// `expected_bytes` is the size of their messages, which are then fetched while it polls.
  [[nodiscard]] Awaiter all(std::size_t expected_bytes = 0) {
    return await(kEveryone, round_, expected_bytes);
  }

  /// Waits until that peer has posted this round.
  [[nodiscard]] Awaiter from(int peer, std::size_t expected_bytes = 0) {
    return await(peer, round_, expected_bytes);
  }

  /// Ends the round for a member that reads nothing in it. It does not wait.
  [[nodiscard]] Awaiter sent();

  /// A whole round without data.
  Coroutine barrier();

  /// The peer's header of this round, which the caller must have waited for.
  [[nodiscard]] const MessageHeader& header_from(int peer) const {
    return channel_.posted_header(peer, round_);
  }

  // These two are for a round in which the caller has waited for all.

  /// The forms of all members' messages together.
  [[nodiscard]] MessageHeader::Form forms() const;
  /// The first member whose signature differs from that of member 0.
  [[nodiscard]] std::optional<int> first_to_differ() const;

  /// Compares the headers that have arrived, without waiting for the rest.
  void catch_up();

  bool is_met() override;
  void sleep() override;
  std::vector<int> missing_ranks() override;

 private:
  static constexpr int kEveryone = -1;

  struct RoundCall {
    Signature signature;
    std::uint64_t number = 0;
    bool compares = true;
  };

  Awaiter await(int peer, std::uint64_t round, std::size_t expected_bytes = 0) {
    // Longer messages would be fetched while they are still being written, which slows the writer.
    constexpr std::size_t kMostPrefetched = FlagLine::kMostBytes;
    const bool prefetches = expected_bytes <= kMostPrefetched && (peer != kEveryone || !has_tree_);
    awaited_ = {.peer = peer, .round = round, .bytes = prefetches ? expected_bytes : 0};
    spins_left_ = spins_;
    return Awaiter(*this);
  }

  [[nodiscard]] const RoundCall& call_in(std::uint64_t round) const {
    return recent_[round % recent_.size()];
  }
  bool has_posted(int peer, std::uint64_t round);
  bool have_all_posted(std::uint64_t round);
  [[noreturn, gnu::noinline]] void report_difference(int peer, std::uint64_t round) const;

  NodeChannel& channel_;
  const Members& members_;
  int self_;
  int size_;
  int spins_;
  int spins_left_ = 0;
  bool has_tree_;
  std::uint64_t round_ = 0;
  std::uint64_t window_free_from_ = 0;
  /// The last round whose headers have been compared: of all members, and by peer.
  std::uint64_t seen_of_all_ = 0;
  std::vector<std::uint64_t> seen_;
  MessageHeader::Form summary_forms_ = 0;  ///< Under a FlagTree: those of round `seen_of_all_`.
  RoundCall call_;
  /// This rank's calls in the latest rounds, for peers' headers that arrive late.
  std::array<RoundCall, NodeLayout::kSlots> recent_;
  struct {
    int peer = kEveryone;
    std::uint64_t round = 0;
    std::size_t bytes = 0;  ///< To prefetch.
  } awaited_;
};

}  // namespace meshard::detail
