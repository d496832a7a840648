#pragma once

#include <array>
#include <memory>
#include <vector>

#include "comm/host/routine.hpp"
#include "comm/members.hpp"
#include "comm/wire.hpp"

namespace meshard::detail {

/// A group's rounds on its node's wire. A member waits only for the peers that it needs, but sooner
/// or later compares each peer's note of each round with its own.
///
/// A round goes: `co_await room()`, fill the outbox, post, then await all(), from() or sent().
class Rounds final : public Obstacle {
 public:
  /// A wait starts with up to `spins` looks at the wire, before it pauses its routine.
  Rounds(std::unique_ptr<Wire> wire, const Members& members, int spins);

  [[nodiscard]] Wire& wire() const { return *wire_; }
  [[nodiscard]] int self() const { return self_; }
  [[nodiscard]] int size() const { return size_; }

  /// What the next rounds belong to.
  void begin(const Signature& signature, std::uint64_t number) { call_ = {signature, number}; }

  [[nodiscard]] Until room() { return await(0, size_, round_ - std::min(round_, lead_)); }

  void post(Wire::Pattern pattern, Note::Form form, std::size_t bytes, DType dtype);
  void post_nothing() { post(Wire::Pattern::broadcast, Note::Form::nothing, 0, DType::u8); }

  [[nodiscard]] Until all() { return await(0, size_, round_); }

  [[nodiscard]] Until from(int peer) {
    return lead_ == 0 ? await(0, size_, round_) : await(peer, peer + 1, round_);
  }

  /// For a member that reads nothing in this round.
  [[nodiscard]] Until sent();

  /// Of a peer that this round has waited for.
  [[nodiscard]] const Note& note_from(int peer) const { return *peers_[peer].note; }

  /// Compares whatever has arrived.
  void catch_up();

  bool passed() override;
  std::vector<int> absent() override;

 private:
  struct Purpose {
    Signature signature;
    std::uint64_t number = 0;
  };

  struct Peer {
    std::uint64_t seen = 0;
    const Note* note = nullptr;
  };

  Until await(int first, int end, std::uint64_t round) {
    awaited_ = {.first = first, .end = end, .round = round, .all = end - first == size_};
    spins_left_ = spins_;
    return Until(*this);
  }

  bool has_posted(int peer, std::uint64_t round);
  [[noreturn]] void report_difference(int peer, std::uint64_t round) const;

  std::unique_ptr<Wire> wire_;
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
