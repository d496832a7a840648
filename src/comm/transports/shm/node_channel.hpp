#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "comm/descriptors/members.hpp"
#include "comm/transports/shm/flag_tree.hpp"
#include "comm/transports/shm/node_layout.hpp"
#include "meshard/error.hpp"

namespace meshard::detail {

/// Moves bytes among the members of a group that share a node's memory, in rounds. In a round, each
/// member fills its outbox and posts it. What a member has received stays valid until that member
/// posts again. A peer is given by its index in Members::local_members(). One thread at a time may
/// use the channel.
///
/// No slot needs an acknowledgement. A peer posts a round only after it has read the round before.
/// So once all peers have posted round r, a member may refill the slots of the rounds up to r - 1.
/// A peer that did not wait for a round may compare that round's header later still, so there are
/// twice as many FlagLines as slots. tests/models/node_channel.pml checks these rules.
class NodeChannel {
 public:
  /// A member that has posted round r may fill its next outbox once all have posted r - kLead.
  static constexpr std::uint64_t kLead = NodeLayout::kSlots - 2;

  /// Who posts data in a round.
  enum class Senders : bool {
    /// One member, or members whose messages differ in size.
    any,
    /// All, with equal sizes, and the readers wait for all. Under a FlagTree, short messages then
    /// lie side by side in the table, where a reader needs few cache lines and no peer's flag.
    all_alike,
  };

  static std::size_t head_bytes(bool with_tree);

  /// Allocates the pages of the member's parts that every round uses.
  static void prepare(std::byte* block, const NodeLayout& layout, int member);

  /// The block starts out zeroed. `shares_cores` is equal on all members, and allows them to sleep.
  NodeChannel(std::byte* block, const NodeLayout& layout, const Members& members,
              bool shares_cores);

  [[nodiscard]] bool shares_cores() const { return shares_cores_; }

  [[nodiscard]] std::byte* block() const { return block_; }
  [[nodiscard]] const NodeLayout& layout() const { return layout_; }

  /// Where to write the next round's message, of up to NodeLayout::slot_bytes.
  [[nodiscard]] std::byte* outbox(std::size_t bytes, Senders senders);
  void post(const MessageHeader& header);

  /// The peer's message in the round that this member posted last. The other arguments are those
  /// that the peer gave to `outbox`.
  [[nodiscard]] const std::byte* inbox(int peer, std::size_t bytes, Senders senders) const {
    return message(peer, round_, bytes, senders);
  }

  /// Null until the peer has posted that round. Throws if it is known that it never will.
  [[nodiscard]] const MessageHeader* header_from(int peer, std::uint64_t round) const;

  /// The same for all members, and for a node with a FlagTree.
  [[nodiscard]] const MessageHeader* summary_of(std::uint64_t round) const;

  /// A header that is known to have been posted, and whose round is among the last few.
  [[nodiscard]] const MessageHeader& posted_header(int peer, std::uint64_t round) const;

  /// The members' workspaces as one range. It is free for any use from a round that all have posted
  /// without a message in a slot, until the next message in a slot.
  [[nodiscard]] std::span<std::byte> window() const {
    return {block_ + layout_.workspace(0), layout_.members * layout_.workspace_bytes};
  }
  /// Allocates this member's pages among the window's first `bytes`. All members must have done so
  /// before any uses them.
  void prepare_window(std::size_t bytes);

  /// A count of steps done, by which members hand over parts of the window between two rounds.
  /// Setting it publishes this member's earlier writes.
  void set_progress(std::uint64_t steps);
  [[nodiscard]] std::uint64_t progress_of(int peer) const;

  // If the members share cores, these sleep for a while unless the awaited thing has happened.
  void sleep_until_posted(int peer, std::uint64_t round) const;
  void sleep_until_summary(std::uint64_t round) const;
  void sleep_until_progress(int peer, std::uint64_t steps) const;

  /// Tells the peers that this member will not post again, and why.
  void give_up(const Error& cause) noexcept;

  /// Throws if the peer has given up. Call this after reading a peer's buffer in place, because a
  /// peer that has given up may have reused the buffer.
  void check_peer(int peer) const;

 private:
  struct Head;

  [[nodiscard]] Head& head(int peer) const;
  [[nodiscard]] FlagLine& line(int peer, std::uint64_t round) const;
  [[nodiscard]] std::byte* message(int member, std::uint64_t round, std::size_t bytes,
                                   Senders senders) const;
  [[nodiscard]] bool has_given_up(int peer) const;
  [[noreturn, gnu::noinline]] void report_given_up(int peer) const;

  std::byte* block_;
  NodeLayout layout_;
  const Members& members_;
  int self_;
  bool shares_cores_;
  std::uint64_t round_ = 0;
  std::optional<FlagTree> tree_;
  /// How many bytes have their pages: of each of this member's slots, and of its workspace.
  std::array<std::size_t, NodeLayout::kSlots> ready_in_slot_{};
  std::size_t ready_in_workspace_ = 0;
  /// The peer whose giving up has failed this member. Its cause is passed on unchanged, so that all
  /// members report the first one.
  mutable std::optional<int> blamed_peer_;
};

}  // namespace meshard::detail
