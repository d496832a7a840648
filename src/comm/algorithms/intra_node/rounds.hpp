#pragma once

#include <array>
#include <memory>
#include <vector>

#include "comm/algorithms/coroutine.hpp"
#include "comm/descriptors/members.hpp"
#include "comm/transports/node_channel.hpp"

namespace meshard::detail {

/// Runs a group's rounds on its node channel, and finds mismatched calls. A member waits only for
/// the peers whose data it needs. Sooner or later, though, it compares the signature in each peer's
/// header of each round with its own. One round is:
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
  Rounds(std::unique_ptr<NodeChannel> channel, const Members& members, int spins);

  [[nodiscard]] NodeChannel& channel() const { return *channel_; }
  [[nodiscard]] int self() const { return self_; }
  [[nodiscard]] int size() const { return size_; }

  /// Sets the call that the next rounds belong to.
  void begin(const Signature& signature, std::uint64_t number) { call_ = {signature, number}; }

  /// Waits until the peers are done with the memory of the next outbox.
  [[nodiscard]] Awaiter room() { return await(0, size_, round_ - std::min(round_, lead_)); }

  void post(NodeChannel::Pattern pattern, MessageHeader::Form form, std::size_t bytes, DType dtype);
  void post_nothing() {
    post(NodeChannel::Pattern::broadcast, MessageHeader::Form::nothing, 0, DType::u8);
  }

  /// Waits until all peers have posted this round.
  [[nodiscard]] Awaiter all() { return await(0, size_, round_); }

  /// Waits until that peer has posted this round, or all peers if the channel needs that.
  [[nodiscard]] Awaiter from(int peer) {
    return lead_ == 0 ? await(0, size_, round_) : await(peer, peer + 1, round_);
  }

  /// Ends the round for a member that reads nothing in it. Over shared memory it does not wait.
  [[nodiscard]] Awaiter sent();

  /// The peer's header of this round, which the caller must have waited for.
  [[nodiscard]] const MessageHeader& header_from(int peer) const { return *peers_[peer].header; }

  /// Compares the headers that have arrived, without waiting for the rest.
  void catch_up();

  bool is_met() override;
  std::vector<int> missing_ranks() override;

 private:
  struct RoundCall {
    Signature signature;
    std::uint64_t number = 0;
  };

  struct Peer {
    std::uint64_t seen = 0;
    const MessageHeader* header = nullptr;
  };

  Awaiter await(int first, int end, std::uint64_t round) {
    awaited_ = {.first = first, .end = end, .round = round, .all = end - first == size_};
    spins_left_ = spins_;
    return Awaiter(*this);
  }

  bool has_posted(int peer, std::uint64_t round);
  [[noreturn]] void report_difference(int peer, std::uint64_t round) const;

  std::unique_ptr<NodeChannel> channel_;
  const Members& members_;
  int self_;
  int size_;
  int spins_;
  int spins_left_ = 0;
  std::uint64_t lead_;
  std::uint64_t round_ = 0;
  std::uint64_t seen_of_all_ = 0;
  RoundCall call_;
  /// This rank's calls in the latest rounds, for peers' headers that arrive late.
  std::array<RoundCall, 4> recent_;
  std::vector<Peer> peers_;
  struct {
    int first = 0;
    int end = 0;
    std::uint64_t round = 0;
    bool all = false;
  } awaited_;
};

}  // namespace meshard::detail
