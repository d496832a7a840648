#pragma once

#include <array>
#include <memory>
#include <vector>

#include "comm/algorithms/coroutine.hpp"
#include "comm/descriptors/members.hpp"
#include "comm/transports/node_channel.hpp"

namespace meshard::detail {

/// A group's rounds on its node's wire. A member waits only for the peers that it needs, but sooner
/// or later compares each peer's note of each round with its own.
///
/// A round goes: `co_await room()`, fill the outbox, post, then await all(), from() or sent().
class Rounds final : public WaitCondition {
 public:
  /// A wait starts with up to `spins` looks at the wire, before it pauses its routine.
  Rounds(std::unique_ptr<NodeChannel> channel, const Members& members, int spins);

  [[nodiscard]] NodeChannel& channel() const { return *channel_; }
  [[nodiscard]] int self() const { return self_; }
  [[nodiscard]] int size() const { return size_; }

  /// What the next rounds belong to.
  void begin(const Signature& signature, std::uint64_t number) { call_ = {signature, number}; }

  [[nodiscard]] Awaiter room() { return await(0, size_, round_ - std::min(round_, lead_)); }

  void post(NodeChannel::Pattern pattern, MessageHeader::Form form, std::size_t bytes, DType dtype);
  void post_nothing() {
    post(NodeChannel::Pattern::broadcast, MessageHeader::Form::nothing, 0, DType::u8);
  }

  [[nodiscard]] Awaiter all() { return await(0, size_, round_); }

  [[nodiscard]] Awaiter from(int peer) {
    return lead_ == 0 ? await(0, size_, round_) : await(peer, peer + 1, round_);
  }

  /// For a member that reads nothing in this round.
  [[nodiscard]] Awaiter sent();

  /// Of a peer that this round has waited for.
  [[nodiscard]] const MessageHeader& header_from(int peer) const { return *peers_[peer].header; }

  /// Compares whatever has arrived.
  void catch_up();

  bool is_met() override;
  std::vector<int> missing_ranks() override;

 private:
  struct Purpose {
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
  Purpose call_;
  std::array<Purpose, 4> recent_;  ///< A ring, of the rounds that may not be compared yet.
  std::vector<Peer> peers_;
  struct {
    int first = 0;
    int end = 0;
    std::uint64_t round = 0;
    bool all = false;
  } awaited_;
};

}  // namespace meshard::detail
