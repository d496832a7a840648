#include "comm/algorithms/intra_node/scatters.hpp"

#include <algorithm>
#include <cstring>

#include "comm/algorithms/local_copy.hpp"
#include "comm/descriptors/mismatch.hpp"

namespace meshard::detail {

struct Scatters::Entry {
  std::uint64_t count = 0;  ///< Of the whole slice, which the receiver checks.
  /// The offset of this round's piece in the message, or the Location::offset of an exposed slice.
  std::uint64_t offset = 0;
  std::uint32_t piece = 0;  ///< In elements.
  Location::Kind exposed = Location::Kind::none;
  DType dtype = DType::u8;
};

struct Scatters::Plan {
  const Call& call;
  Slices sent;
  Slices received;
  DType dtype;
  kernels::host::Stores stores;
  std::size_t data_start;  ///< In a message, behind its directory.
  Location exposed{};
  ProtocolTuner::Sample sample{};
  int unserved = 0;  ///< The peers for which data is still to be staged.
  std::size_t own_done = 0;
};

Scatters::Scatters(Rounds& rounds, const Members& members, const ZeroCopy& zero_copy,
                   PeerBuffers& peers, StorePolicy stores, std::size_t chunk_bytes)
    : rounds_(rounds),
      channel_(rounds.channel()),
      members_(members),
      zero_copy_(zero_copy),
      peers_(peers),
      stores_(stores),
      least_piece_bytes_(NodeLayout::least_piece_bytes(chunk_bytes)),
      self_(rounds.self()),
      size_(rounds.size()),
      sent_(size_),
      received_(size_) {
  static_assert(sizeof(Entry) == NodeLayout::kDirectoryEntryBytes);
}

Coroutine Scatters::run(const Call& call) {
  Plan plan = make_plan(call);
  const int source = call.source();
  MessageHeader::Form all_forms = MessageHeader::kNothing;
  MessageHeader::Form forms = MessageHeader::kContinued;
  for (bool is_first = true; (forms & MessageHeader::kContinued) != 0; is_first = false) {
    if (!is_first) co_await kPause;
    co_await rounds_.room();
    // This rank's own slice is copied while the peers are still posting.
    copy_own(plan, post_round(plan, is_first));
    if (is_first) plan.sample.pause();
    co_await arrival_from(source);
    if (is_first) plan.sample.resume();
    forms = source == kNobody ? rounds_.forms() : rounds_.header_from(source).form;
    all_forms |= forms;
    for (int distance = size_ - 1; distance > 0; --distance) {
      if (source == kNobody || source == peer_at(distance))
        read_from(plan, peer_at(distance), is_first);
    }
  }
  while (plan.own_done < plan.received.count(members_.self)) {
    copy_own(plan, kLocalPiece);
    co_await kPause;
  }
  if ((all_forms & MessageHeader::kZeroCopy) != 0) {
    // Each member starts at another peer, so that they do not all read the same memory at once.
    for (int distance = size_ - 1; distance > 0; --distance) {
      const int peer = peer_at(distance);
      const View slice = plan.received.of(call.output, members_.local_members()[peer]);
      for (std::size_t done = 0; peers_[peer] && done < slice.count(); done += kLocalPiece) {
        zero_copy_.copy(peers_[peer], done, clamp(slice, done, kLocalPiece), plan.stores);
        co_await kPause;
      }
    }
    co_await peers_.finish(static_cast<bool>(plan.exposed));
  }
  plan.sample.finish();
}

Awaiter Scatters::arrival_from(int source) {
  if (source == kNobody) return rounds_.all(FlagLine::kMostBytes);
  return source == self_ ? rounds_.sent() : rounds_.from(source);
}

Scatters::Plan Scatters::make_plan(const Call& call) {
  Plan plan{.call = call,
            .sent = call.input_slices(members_.size()),
            .received = call.output_slices(members_.size()),
            .dtype = call.transfer_dtype(),
            .stores = stores_.for_output_of(call),
            .data_start = pitch_of((size_ - 1) * sizeof(Entry))};
  std::ranges::fill(sent_, 0);
  std::ranges::fill(received_, 0);
  std::size_t bytes = 0;
  for (int distance = 1; distance < size_ && call.input.count() > 0; ++distance) {
    const std::size_t count = plan.sent.count(members_.local_members()[peer_at(distance)]);
    bytes += count * size_of(plan.dtype);
    plan.unserved += count > 0 ? 1 : 0;
  }
  if (bytes <= std::min(plan.unserved * zero_copy_.longest_copy(), channel_.layout().round_bytes))
    return plan;

  const std::size_t bytes_each = bytes / plan.unserved;
  // In place, the peers must not read what this member overwrites. And a gather_v's root may cast,
  // which the operating system's single copy cannot.
  if (call.swaps_in_place) {
    plan.sample = zero_copy_.staging_sample(bytes_each, tuners_.in_place);
  } else if (call.input.dtype() == call.output.dtype() && call.collective != Collective::gather_v) {
    ProtocolTuner& tuner = call.root != kNobody ? tuners_.scatter : tuners_.all_to_all;
    plan.exposed =
        zero_copy_.for_copying(call, bytes_each, ZeroCopy::Readers::one, tuner, plan.sample);
  } else {
    plan.exposed = zero_copy_.in_shared_memory_or_staged(call.input, bytes_each, tuners_.with_cast,
                                                         plan.sample);
  }
  if (plan.exposed) {
    plan.unserved = 0;
  } else {
    plan.data_start = std::max(plan.data_start, NodeLayout::kLeastDirectoryBytes);
  }
  return plan;
}

std::size_t Scatters::post_round(Plan& plan, bool is_first) {
  const ConstView input = plan.call.input;
  if (is_first ? plan.call.source() != kNobody && plan.call.source() != self_
               : plan.unserved == 0) {
    rounds_.post_nothing();
    return 0;
  }
  const std::size_t round_bytes = channel_.layout().round_bytes;
  const std::size_t piece =
      elements_in(std::max(least_piece_bytes_,
                           round_down(round_bytes / std::max(plan.unserved, 1), kCacheLine)),
                  plan.dtype);
  const auto next_piece = [&](int peer, std::size_t used) {
    const ConstView next = plan.sent.of(input, members_.local_members()[peer], sent_[peer], piece);
    const bool fits = used + (next.count() * size_of(plan.dtype)) <= plan.data_start + round_bytes;
    return fits && !plan.exposed ? next : ConstView();
  };
  // The message's size decides where it lies. Under a FlagTree, readers do not look at its header,
  // so it always lies in the slot.
  std::size_t bytes = plan.data_start;
  for (int distance = 1; distance < size_; ++distance)
    bytes += pitch_of(next_piece(peer_at(distance), bytes).count() * size_of(plan.dtype));
  if (channel_.layout().has_tree) bytes = std::max(bytes, FlagLine::kMostBytes + 1);
  std::byte* const message = channel_.outbox(bytes, NodeChannel::Senders::any);

  std::size_t used = plan.data_start;
  for (int distance = 1; distance < size_; ++distance) {
    const int peer = peer_at(distance);
    const int member = members_.local_members()[peer];
    const ConstView next = next_piece(peer, used);
    Entry entry{plan.sent.count(member), used, static_cast<std::uint32_t>(next.count())};
    if (plan.exposed) {
      entry.offset = plan.exposed.offset + (plan.sent.start(member) * size_of(input.dtype()));
      entry.exposed = plan.exposed.kind;
      entry.dtype = input.dtype();
    }
    std::memcpy(message + ((distance - 1) * sizeof(Entry)), &entry, sizeof(Entry));
    kernels::host::cast(next, {message + used, next.count(), plan.dtype}, plan.sample.stores());
    used += pitch_of(next.count() * size_of(plan.dtype));
    sent_[peer] += next.count();
    if (next.count() > 0 && sent_[peer] == entry.count) --plan.unserved;
  }
  const MessageHeader::Form form = plan.exposed ? MessageHeader::kZeroCopy : MessageHeader::kStaged;
  rounds_.post(form | (plan.unserved > 0 ? MessageHeader::kContinued : 0), bytes, plan.dtype);
  return plan.exposed ? kLocalPiece : piece;
}

void Scatters::read_from(const Plan& plan, int peer, bool is_first) {
  const int member = members_.local_members()[peer];
  const std::size_t expected = plan.received.count(member);
  if (!is_first && (received_[peer] == expected || peers_[peer])) return;
  const std::size_t bytes =
      channel_.layout().has_tree ? FlagLine::kMostBytes + 1 : rounds_.header_from(peer).bytes;
  const std::byte* const message = channel_.inbox(peer, bytes, NodeChannel::Senders::any);
  Entry entry;
  std::memcpy(&entry, message + ((self_ - peer - 1 + (peer < self_ ? 0 : size_)) * sizeof(Entry)),
              sizeof(Entry));
  if (entry.count != expected) {
    throw unequal_counts(members_.rank_of_local(peer), entry.count, members_.rank_of_local(self_),
                         expected);
  }
  if (entry.exposed != Location::Kind::none) {
    // An empty slice may start beyond the memory that is mapped.
    if (expected > 0) peers_.note(peer, {entry.exposed, entry.offset}, entry.dtype);
    return;
  }
  kernels::host::cast({message + entry.offset, entry.piece, plan.dtype},
                      plan.received.of(plan.call.output, member, received_[peer], entry.piece),
                      plan.stores);
  received_[peer] += entry.piece;
}

void Scatters::copy_own(Plan& plan, std::size_t count) const {
  const View target = plan.received.of(plan.call.output, members_.self, plan.own_done, count);
  kernels::host::cast(plan.sent.of(plan.call.input, members_.self, plan.own_done, target.count()),
                      target, plan.stores);
  plan.own_done += target.count();
}

}  // namespace meshard::detail
