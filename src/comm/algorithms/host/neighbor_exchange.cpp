#include "comm/algorithms/host/neighbor_exchange.hpp"

#include <atomic>
#include <cstring>

#include "comm/transports/network/limits.hpp"
#include "core/bytes.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kConnecting = "connecting neighbors";

// A mailbox starts with its flag: the run, whether that is reversed, and then the progress.
constexpr int kProgressBits = 16;
// The progress is the number of pieces, and this bit if the member has offered its arrays.
constexpr std::uint64_t kOffers = 1 << (kProgressBits - 1);
static_assert(kMostNeighborPieces < kOffers);

std::atomic_ref<std::uint64_t> flag_of(std::byte* mailbox) {
  return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(mailbox));
}

std::size_t messages_for(std::span<const Neighbor> neighbors, std::size_t message_bytes) {
  std::size_t messages = 0;
  for (const Neighbor& each : neighbors)
    messages += ceil_div(std::max(each.sent_bytes, each.received_bytes), message_bytes);
  return messages;
}

}  // namespace

NeighborExchange::NeighborExchange(HostContext& context, const GroupServices& group,
                                   const NodeChannel* node, bool nodes_share_memory,
                                   const ZeroCopy& zero_copy, const NeighborPattern& pattern)
    : members_(group.members),
      channel_(group.channel),
      node_(node),
      zero_copy_(zero_copy),
      pieces_(pattern.pieces),
      locations_(pattern.arrays),
      header_bytes_(round_up((1 + pattern.arrays) * sizeof(std::uint64_t), kApart)),
      message_bytes_(MessageSizes(context.services.topology.has_fast_network,
                                  context.services.settings.chunk_bytes)
                         .longest),
      spins_(context.services.topology.has_a_core_each() ? 256 : 0),
      sends_(*channel_, messages_for(pattern.neighbors, message_bytes_)) {
  for (const Neighbor& each : pattern.neighbors)
    links_.push_back(
        {each, header_bytes_ + round_up(std::max(each.sent_bytes, each.received_bytes), kApart)});
  if (nodes_share_memory) connect_node(context, group.bootstrap);
  group.bootstrap.all_or_none(kConnecting, [&] { connect_network(); });
}

// The mailboxes lie in one block that the node's members hold together, so a member may drop its
// plan while a neighbor still reads the last message.
void NeighborExchange::connect_node(HostContext& context, Bootstrap& setup) {
  const auto is_near = [&](const Link& link) {
    return members_.node_of[link.sizes.member] == members_.node_of[members_.self];
  };
  std::map<int, std::uint64_t> offsets;
  std::uint64_t own_bytes = 0;
  for (const Link& link : links_) {
    if (is_near(link))
      offsets[link.sizes.member] = std::exchange(own_bytes, own_bytes + (2 * link.room));
  }
  own_bytes = round_up(own_bytes, page_bytes());
  Bootstrap::Texts texts;
  for (const int member : members_.local_members())
    texts[member] = ByteWriter().put(own_bytes).put(offsets[member]).bytes;
  texts = setup.all_to_all(kConnecting, texts);

  std::map<int, std::uint64_t> incoming;
  std::uint64_t own_start = 0;
  std::uint64_t all_bytes = 0;
  for (const auto& [member, text] : texts) {
    ByteReader in(text);
    const auto bytes = static_cast<std::uint64_t>(in.number());
    incoming[member] = all_bytes + in.number();
    if (member == members_.self) own_start = all_bytes;
    all_bytes += bytes;
  }
  mailboxes_ = context.allocator.allocate_per_node(
      members_, setup, kConnecting, std::max<std::size_t>(all_bytes, 1),
      [&](std::byte* block) { populate(block + own_start, own_bytes); });
  for (Link& link : links_) {
    if (!mailboxes_ || !is_near(link)) continue;
    link.local_index = members_.index_on_node(link.sizes.member);
    link.outgoing = mailboxes_.get() + own_start + offsets[link.sizes.member];
    link.incoming = mailboxes_.get() + incoming[link.sizes.member];
  }
}

void NeighborExchange::connect_network() {
  std::size_t bytes = 0;
  for (const Link& link : links_) bytes += link.is_on_node() ? 0 : 2 * link.room;
  buffers_ = make_shared_bytes(bytes);
  std::byte* next = buffers_.get();
  std::fill_n(next, bytes, std::byte{});
  for (Link& link : links_) {
    if (link.is_on_node()) continue;
    link.outgoing = std::exchange(next, next + link.room);
    link.incoming = std::exchange(next, next + link.room);
    link.arrival = &remote_.emplace_back(*channel_, ceil_div(link.room, message_bytes_));
  }
}

NeighborExchange::~NeighborExchange() {
  if (!is_running_) return;
  // The messages of an unfinished run must not reach a later group.
  channel_->retire_tags();
  const BufferKeeper keeper = [&](ConstView /*message*/) { return buffers_; };
  sends_.abandon(keeper);
  for (MessageBatch& receives : remote_) receives.abandon(keeper);
}

std::byte* NeighborExchange::mailbox(const Link& link, std::byte* first) const {
  return link.is_on_node() ? first + (run_ % 2 * link.room) : first;
}

std::uint64_t NeighborExchange::stamp() const { return (2 * run_) + (is_reverse_ ? 1 : 0); }

// The network gets its data first, since it takes longest.
void NeighborExchange::start(const NeighborWork& work) {
  ++run_;
  is_running_ = true;
  is_reverse_ = work.is_reverse;
  packed_ = 0;
  const bool can_offer = mailboxes_ && work.receives && !work.is_reverse && locate_arrays(work);
  const Traffic kind = work.is_reverse ? Traffic::to_owner : Traffic::from_owner;
  const auto for_each_message = [&](std::byte* buffer, std::size_t bytes, const auto& body) {
    for (std::size_t done = 0; done < bytes; done += message_bytes_)
      body(View(buffer + done, std::min(message_bytes_, bytes - done), DType::u8));
  };
  for (Link& link : links_) {
    link.unpacked = 0;
    link.way =
        link.is_on_node() && link.sizes.is_worth_reading && can_offer ? Way::offered : Way::packed;
    if (link.way == Way::offered) {
      std::memcpy(mailbox(link, link.outgoing) + sizeof(std::uint64_t), locations_.data(),
                  std::span(locations_).size_bytes());
      set_flag(link, kOffers);
    }
    if (link.is_on_node()) continue;
    for_each_message(link.incoming,
                     work.is_reverse ? link.sizes.sent_bytes : link.sizes.received_bytes,
                     [&](View room) { link.arrival->receive(room, link.sizes.member, kind); });
  }
  for (std::size_t index = 0; index < links_.size() && needs_mpi(); ++index) {
    const Link& link = links_[index];
    if (link.is_on_node()) continue;
    for (std::size_t piece = 0; piece < pieces_; ++piece) work.pack(index, piece, link.outgoing);
    for_each_message(link.outgoing,
                     work.is_reverse ? link.sizes.received_bytes : link.sizes.sent_bytes,
                     [&](View data) { sends_.send(data, link.sizes.member, kind); });
  }
}

/// Returns whether all lie in shared memory.
bool NeighborExchange::locate_arrays(const NeighborWork& work) {
  for (std::size_t array = 0; array < locations_.size(); ++array) {
    const Location location = zero_copy_.in_shared_memory(work.arrays[array]);
    if (!location) return false;
    locations_[array] = location.offset;
  }
  return true;
}

void NeighborExchange::set_flag(const Link& link, std::uint64_t progress) const {
  // Release publishes the mailbox and the arrays, and ends the reads of the neighbor's arrays.
  flag_of(mailbox(link, link.outgoing))
      .store((stamp() << kProgressBits) | progress, std::memory_order_release);
}

/// The neighbor's progress, if it has begun this run.
std::optional<std::uint64_t> NeighborExchange::flag_from(const Link& link) const {
  // Acquire pairs with set_flag.
  const std::uint64_t flag = flag_of(mailbox(link, link.incoming)).load(std::memory_order_acquire);
  if (flag >> kProgressBits == stamp()) return flag % (1U << kProgressBits);
  if (flag >> kProgressBits != (stamp() ^ 1)) return std::nullopt;
  fail(ErrorCode::mismatch,
       "the ranks disagree: rank {} fills its ghost cells, but rank {} adds them into their owners",
       members_.ranks[is_reverse_ ? link.sizes.member : members_.self],
       members_.ranks[is_reverse_ ? members_.self : link.sizes.member]);
}

/// Reads from each neighbor that has offered too, and packs for each that has not.
bool NeighborExchange::settle_offers(const NeighborWork& work) {
  bool has_moved = false;
  for (std::size_t index = 0; index < links_.size(); ++index) {
    Link& link = links_[index];
    const std::optional progress = link.way == Way::offered ? flag_from(link) : std::nullopt;
    if (!progress) continue;
    link.way = (*progress & kOffers) != 0 ? Way::read : Way::packed;
    if (link.way == Way::read) {
      for (std::size_t array = 0; array < locations_.size(); ++array) {
        const auto offset =
            kernels::host::element_at<std::uint64_t>(mailbox(link, link.incoming), 1 + array);
        work.read(index, array,
                  zero_copy_.follow({Location::Kind::shared, offset}, link.local_index, DType::u8)
                      .mapped);
      }
      // A neighbor that has given up may have reused its arrays.
      node_->check_peer(link.local_index);
    } else {
      for (std::size_t piece = 0; piece < packed_; ++piece)
        work.pack(index, piece, mailbox(link, link.outgoing) + header_bytes_);
    }
    set_flag(link, link.way == Way::read ? kOffers | pieces_ : packed_);
    has_moved = true;
  }
  return has_moved;
}

void NeighborExchange::pack_next(const NeighborWork& work) {
  for (std::size_t index = 0; index < links_.size(); ++index) {
    const Link& link = links_[index];
    if (!link.is_on_node() || link.way != Way::packed) continue;
    work.pack(index, packed_, mailbox(link, link.outgoing) + header_bytes_);
    set_flag(link, packed_ + 1);
  }
  work.copy_own(packed_++);
}

/// The pieces of the link's message that can be unpacked.
std::size_t NeighborExchange::arrived(const Link& link) {
  if (!link.is_on_node()) return link.arrival->is_met() ? pieces_ : 0;
  return link.way == Way::offered ? 0 : flag_from(link).value_or(0) % kOffers;
}

// A piece is unpacked no sooner than this member has packed its own. The two then lie in the same
// cache lines of the field, and neither member runs far ahead of the other.
bool NeighborExchange::unpack_arrived(const NeighborWork& work) {
  if (work.is_reverse && packed_ < pieces_) return false;
  bool has_moved = settle_offers(work);
  for (std::size_t index = 0; index < links_.size(); ++index) {
    Link& link = links_[index];
    if (link.unpacked == pieces_) continue;
    const std::byte* const message =
        mailbox(link, link.incoming) + (link.is_on_node() ? header_bytes_ : 0);
    for (const std::size_t end = std::min(arrived(link), packed_); link.unpacked < end;
         ++link.unpacked) {
      if (link.way == Way::packed) work.unpack(index, link.unpacked, message);
      has_moved = true;
    }
    if (work.is_reverse && link.unpacked < pieces_) break;
  }
  return has_moved;
}

Progress NeighborExchange::poll(const NeighborWork& work) {
  if (!is_running_) start(work);
  if (packed_ < pieces_) {
    pack_next(work);
    if (packed_ < pieces_) {
      if (work.receives) unpack_arrived(work);
      return Progress::advanced;
    }
  }
  if (!work.receives) return Progress::done;
  const auto is_unpacked = [&](const Link& link) { return link.unpacked == pieces_; };
  bool has_moved = false;
  for (int spins = needs_mpi() ? 0 : spins_; spins >= 0; --spins) {
    has_moved = unpack_arrived(work) || has_moved;
    if (!std::ranges::all_of(links_, is_unpacked) || !sends_.is_met()) continue;
    is_running_ = false;
    return Progress::done;
  }
  if (has_moved) return Progress::advanced;
  for (const Link& link : links_) {
    if (!link.is_on_node() || is_unpacked(link)) continue;
    try {
      node_->check_peer(link.local_index);
    } catch (const Error&) {
      // The neighbor may have posted everything before it gave up.
      if (arrived(link) < pieces_) throw;
    }
  }
  return Progress::blocked;
}

std::vector<int> NeighborExchange::missing_ranks() {
  std::vector<int> ranks;
  for (const Link& link : links_) {
    if (link.unpacked < pieces_ && arrived(link) < pieces_)
      ranks.push_back(members_.ranks[link.sizes.member]);
  }
  return ranks.empty() ? sends_.missing_ranks() : ranks;
}

}  // namespace meshard::detail
