#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "comm/descriptors/members.hpp"
#include "comm/transports/node_channel.hpp"
#include "comm/transports/shm/flag_line.hpp"

namespace meshard::detail {

/// A NodeChannel in shared memory. Each member writes only its own part: a ring of FlagLines, and a
/// ring of slots for messages that are too long for a FlagLine. One thread at a time may use it.
///
/// No slot needs an acknowledgement. A peer posts a round only after it has read the round before.
/// So once all peers have posted round r, a member may refill the slots of the rounds up to r - 1.
/// A peer that did not wait for a round may compare that round's header later still, so there are
/// twice as many FlagLines as slots. tests/models/shm_node_channel.pml checks these rules.
class ShmNodeChannel final : public NodeChannel {
 public:
  /// The size of each member's part, which starts out zeroed.
  static std::size_t part_bytes(std::size_t chunk_bytes, std::size_t node_size);

  /// The size of the start of a part, which every round uses. The slots after it take no memory
  /// until a message first needs one.
  static std::size_t head_bytes();

  /// `parts` has the part of each member on the node, in the order of Members::local_members().
  ShmNodeChannel(std::vector<std::byte*> parts, const Members& members, std::size_t chunk_bytes);

  [[nodiscard]] std::size_t capacity(Pattern pattern) const override;
  [[nodiscard]] bool shares_memory() const override { return true; }
  [[nodiscard]] int lead() const override { return kSlots - 2; }
  [[nodiscard]] std::byte* outbox(Pattern pattern, int peer, std::size_t bytes) override;
  void post(const MessageHeader& header, Pattern pattern) override;
  [[nodiscard]] const MessageHeader* header_from(int peer, std::uint64_t round) override;
  [[nodiscard]] const std::byte* inbox(Pattern pattern, int peer) const override;
  void give_up(const Error& cause) noexcept override;
  void check_peer(int peer) const override;

 private:
  static constexpr int kSlots = 4;
  struct Head;

  [[nodiscard]] Head& head(int peer) const;
  [[nodiscard]] FlagLine& line(int peer, std::uint64_t round) const;
  [[nodiscard]] std::byte* message(Pattern pattern, int from, int to, std::uint64_t round,
                                   std::size_t bytes) const;
  [[nodiscard]] bool has_given_up(int peer) const;
  [[noreturn]] void report_given_up(int peer) const;

  std::vector<std::byte*> parts_;
  const Members& members_;
  int self_;
  std::size_t slot_bytes_;
  std::size_t piece_bytes_;
  std::uint64_t round_ = 0;
  bool has_used_slots_ = false;
  /// The peer whose giving up has failed this member. Its cause is passed on unchanged, so that all
  /// members report the first one.
  mutable std::optional<int> blamed_peer_;
};

}  // namespace meshard::detail
