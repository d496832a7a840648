#include "comm/transports/shm/node_channel.hpp"

#include <algorithm>

#include "comm/transports/shm/arena_map.hpp"
#include "comm/transports/shm/doorbell.hpp"
#include "core/fail.hpp"

namespace meshard::detail {

static_assert(FlagLine::kInARing == 2 * NodeLayout::kSlots);

struct NodeChannel::Head {
  alignas(kApart) std::uint16_t given_up;
  /// In the first member's head: whether any member has given up. Those who poll the FlagTree watch
  /// this one flag.
  std::uint16_t any_given_up;
  Doorbell summary_bell;  ///< In the first member's head too.
  alignas(kApart) std::uint64_t progress;
  Doorbell bell;  ///< Rings for the member's posts and progress.
  FlagLine::Ring lines;
  /// Why the member gave up, as a C string. It never changes once `given_up` is set. The flag can
  /// overtake any notice that goes through MPI, so the cause has to come with it.
  std::array<char, 6 * kApart> cause;
  // With a FlagTree, its Meetings follow.
};

std::size_t NodeChannel::head_bytes(bool with_tree) {
  return sizeof(Head) + (with_tree ? sizeof(FlagTree::Meetings) : 0);
}

void NodeChannel::prepare(std::byte* block, const NodeLayout& layout, int member) {
  populate(block + layout.head(member), layout.head_bytes);
  populate(block + layout.table(member), layout.table_bytes);
}

NodeChannel::NodeChannel(std::byte* block, const NodeLayout& layout, const Members& members,
                         bool shares_cores)
    : block_(block),
      layout_(layout),
      members_(members),
      self_(members.local_index),
      shares_cores_(shares_cores) {
  if (!layout.has_tree) return;
  std::vector<FlagTree::Memory> memory;
  for (int member = 0; std::cmp_less(member, layout.members); ++member) {
    memory.push_back(
        {&head(member).lines, reinterpret_cast<FlagTree::Meetings*>(&head(member) + 1)});
  }
  tree_.emplace(members.places, memory, self_);
}

std::byte* NodeChannel::outbox(std::size_t bytes, Senders senders) {
  std::byte* const room = message(self_, round_ + 1, bytes, senders);
  std::size_t& ready = ready_in_slot_[(round_ + 1) % NodeLayout::kSlots];
  if (bytes > ready && room >= window().data()) [[unlikely]] {
    // A few doublings, so that a group with short calls takes few pages.
    const std::size_t wanted = std::min(std::bit_ceil(std::max(bytes, kPage)), layout_.slot_bytes);
    populate(room + ready, wanted - ready);
    ready = wanted;
  }
  return room;
}

void NodeChannel::post(const MessageHeader& header) {
  ++round_;
  publish(header, line(self_, round_).header, round_);
  line(self_, round_ + 1).claim();
  const bool is_last = tree_ && tree_->arrive(round_);
  if (!shares_cores_) return;
  head(self_).bell.ring();
  if (is_last) head(0).summary_bell.ring();
}

const MessageHeader* NodeChannel::header_from(int peer, std::uint64_t round) const {
  MessageHeader& header = line(peer, round).header;
  if (is_published(header, round)) return &header;
  if (!has_given_up(peer)) return nullptr;
  // The peer may have posted between the two loads, just before it gave up.
  if (!is_published(header, round)) report_given_up(peer);
  return &header;
}

const MessageHeader* NodeChannel::summary_of(std::uint64_t round) const {
  const MessageHeader* summary = tree_->summary_of(round);  // NOLINT(*-unchecked-optional-access)
  if (summary == nullptr && Flag(head(0).any_given_up).load(std::memory_order_acquire) != 0) {
    for (int peer = 0; std::cmp_less(peer, layout_.members); ++peer)
      static_cast<void>(header_from(peer, round));
  }
  return summary;
}

const MessageHeader& NodeChannel::posted_header(int peer, std::uint64_t round) const {
  return line(peer, round).header;
}

void NodeChannel::prepare_window(std::size_t bytes) {
  const std::size_t before = self_ * layout_.workspace_bytes;
  const std::size_t own = std::min(bytes - std::min(bytes, before), layout_.workspace_bytes);
  if (own <= ready_in_workspace_) return;
  populate(&window()[before + ready_in_workspace_], own - ready_in_workspace_);
  ready_in_workspace_ = own;
}

void NodeChannel::set_progress(std::uint64_t steps) {
  std::atomic_ref(head(self_).progress).store(steps, std::memory_order_release);
  if (shares_cores_) head(self_).bell.ring();
}

std::uint64_t NodeChannel::progress_of(int peer) const {
  return std::atomic_ref(head(peer).progress).load(std::memory_order_acquire);
}

void NodeChannel::sleep_until_posted(int peer, std::uint64_t round) const {
  if (!shares_cores_) return;
  head(peer).bell.sleep_unless([&] { return is_published(line(peer, round).header, round); });
}

void NodeChannel::sleep_until_summary(std::uint64_t round) const {
  if (!shares_cores_ || !tree_) return;
  head(0).summary_bell.sleep_unless([&] { return tree_->summary_of(round) != nullptr; });
}

void NodeChannel::sleep_until_progress(int peer, std::uint64_t steps) const {
  if (shares_cores_) head(peer).bell.sleep_unless([&] { return progress_of(peer) >= steps; });
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
void NodeChannel::give_up(const Error& cause) noexcept {
  if (has_given_up(self_)) return;
  auto& text = head(self_).cause;
  if (blamed_peer_) {
    text = head(*blamed_peer_).cause;
  } else {
    fmt::format_to_n(text.data(), text.size() - 1, "rank {} has left the group: {}",
                     members_.rank_of_local(self_), first_line(cause.what()));
  }
  Flag(head(self_).given_up).store(1, std::memory_order_release);
  Flag(head(0).any_given_up).store(1, std::memory_order_release);
  // The flag must become visible before any later write to a buffer that peers read in place. Pairs
  // with the fence in check_peer.
  std::atomic_thread_fence(std::memory_order_release);
}

void NodeChannel::check_peer(int peer) const {
  // If a zero-copy read saw a write that the peer made after give_up, this fence makes the peer's
  // flag visible too.
  std::atomic_thread_fence(std::memory_order_acquire);
  if (has_given_up(peer)) report_given_up(peer);
}

NodeChannel::Head& NodeChannel::head(int peer) const {
  return *reinterpret_cast<Head*>(block_ + layout_.head(peer));
}

FlagLine& NodeChannel::line(int peer, std::uint64_t round) const {
  return FlagLine::in(head(peer).lines, round);
}

std::byte* NodeChannel::message(int member, std::uint64_t round, std::size_t bytes,
                                Senders senders) const {
  const std::size_t slot = round % NodeLayout::kSlots;
  if (tree_ && senders == Senders::all_alike && bytes <= NodeLayout::kTableEntryBytes) {
    return block_ + layout_.table(0) + (slot * layout_.members * NodeLayout::kTableEntryBytes) +
           (member * pitch_of(bytes));
  }
  if (std::byte* room = line(member, round).room_for(bytes)) return room;
  return block_ + layout_.workspace(member) + (slot * layout_.slot_bytes);
}

bool NodeChannel::has_given_up(int peer) const {
  // Acquire, so that whatever the peer posted before it gave up is visible afterwards.
  return Flag(head(peer).given_up).load(std::memory_order_acquire) != 0;
}

void NodeChannel::report_given_up(int peer) const {
  blamed_peer_ = peer;
  fail(ErrorCode::peer_failed, "{}", head(peer).cause.data());
}

}  // namespace meshard::detail
