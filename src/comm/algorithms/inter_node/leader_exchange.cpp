#include "comm/algorithms/inter_node/leader_exchange.hpp"

#include <algorithm>
#include <cstring>

#include "comm/algorithms/epilogue.hpp"
#include "comm/descriptors/mismatch.hpp"

namespace meshard::detail {
namespace {

Agreement agreement_at(const void* place) {
  Agreement agreement;
  std::memcpy(&agreement, place, sizeof(agreement));
  return agreement;
}

void merge_agreement(std::byte* place, const void* next) {
  Agreement both = agreement_at(place);
  both.merge(agreement_at(next));
  std::memcpy(place, &both, sizeof(both));
}

}  // namespace

/// Starts each message, and names the first of the members that the message covers. If another of
/// them has a different signature, the payload is that member's Header.
struct LeaderExchange::Header {
  static constexpr std::uint32_t kDiffers = UINT32_MAX;

  Signature signature;
  int rank = 0;
  std::uint32_t bytes = 0;  ///< Of the payload, or kDiffers.

  static Header at(const std::byte* message) {
    Header header;
    std::memcpy(&header, message, sizeof(header));
    return header;
  }

  void put(std::byte* message) const { std::memcpy(message, this, sizeof(*this)); }

  void put_with_difference(std::byte* message, const Header& other) const {
    Header{signature, rank, kDiffers}.put(message);
    other.put(message + sizeof(Header));
  }

  [[nodiscard]] std::size_t message_bytes() const {
    return sizeof(Header) + (bytes == kDiffers ? sizeof(Header) : bytes);
  }
};

LeaderExchange::LeaderExchange(Rounds* rounds, const Members& members, const GroupChannel& channel,
                               std::size_t most_data_bytes, TreeSum& sum, bool nodes_add)
    : rounds_(rounds),
      members_(members),
      sum_(sum),
      nodes_add_(nodes_add),
      steps_(tree_walk(members.node_of[members.self], static_cast<int>(members.nodes.size()))),
      messages_(channel, 2),
      capacity_(members.local_index == 0 ? round_up(sizeof(Header) + most_data_bytes, kCacheLine)
                                         : 0),
      memory_(make_shared_bytes(2 * capacity_)),
      merged_(memory_.get()),
      received_(merged_ + capacity_),
      terms_(members.local_members().size()) {}

Coroutine LeaderExchange::run(const Call& call, Agreement* agreement) {
  using enum TreeStep::Arrival;
  const bool has_data = agreement == nullptr;
  const Payload payload = payload_of(call, agreement);
  const bool leads = members_.local_index == 0;
  if (rounds_ != nullptr) {
    // A node must not throw on a mismatch among its members before the other nodes have heard of
    // it.
    rounds_->begin(call.signature, call.number, /*compares=*/false);
    co_await rounds_->room();
    leads ? rounds_->post_nothing() : post(payload);
    const Awaiter next = leads ? rounds_->all() : rounds_->room();
    co_await next;
  }
  const std::byte* result = nullptr;
  if (leads) {
    merge_node(call, payload, has_data);
    for (const TreeStep& step : steps_) {
      const int peer = members_.nodes[step.peer][0];
      if (step.sends) {
        messages_.send({merged_, Header::at(merged_).message_bytes(), DType::u8}, peer,
                       Traffic::leader);
      }
      if (step.arrival != none)
        messages_.receive({received_, capacity_, DType::u8}, peer, Traffic::leader);
      co_await messages_.finished();
      take_arrival(call, has_data, step.arrival);
    }
    result = merged_;
    if (rounds_ != nullptr) {
      const std::size_t bytes = Header::at(result).message_bytes();
      post({{result, bytes, DType::u8}, DType::u8, bytes, NodeChannel::Senders::any});
    }
  } else {
    // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): it shares memory with its leader.
    rounds_->post_nothing();
    co_await rounds_->from(0);
    result = rounds_->channel().inbox(0, rounds_->header_from(0).bytes, NodeChannel::Senders::any);
  }

  if (const Header first = Header::at(result); first.bytes == Header::kDiffers) {
    const Header other = Header::at(result + sizeof(Header));
    report_mismatch(call.number, first.rank, first.signature, other.rank, other.signature);
  }
  if (has_data) {
    write_output(call, result + sizeof(Header));
  } else {
    *agreement = agreement_at(result + sizeof(Header));
  }
}

void LeaderExchange::take_arrival(const Call& call, bool has_data, TreeStep::Arrival arrival) {
  using enum TreeStep::Arrival;
  if (arrival == left || arrival == whole) std::swap(merged_, received_);
  if (arrival == left || arrival == right) merge(call, has_data, merged_, received_);
}

LeaderExchange::Payload LeaderExchange::payload_of(const Call& call,
                                                   const Agreement* agreement) const {
  using enum NodeChannel::Senders;
  if (agreement != nullptr)
    return {{agreement, sizeof(Agreement), DType::u8}, DType::u8, sizeof(Agreement), all_alike};
  const std::size_t longest =
      reduces(call.collective) ? call.input.count() : call.inputs_of_all(members_.size()).longest();
  return {call.input, call.sent_dtype(), longest * size_of(call.sent_dtype()),
          call.source() == kNobody ? all_alike : any};
}

void LeaderExchange::post(const Payload& payload) {
  if (payload.own.count() == 0) {
    rounds_->post_nothing();
    return;
  }
  std::byte* const message = rounds_->channel().outbox(payload.room, payload.senders);
  kernels::host::cast(payload.own, {message, payload.own.count(), payload.dtype});
  rounds_->post(MessageHeader::kStaged, payload.room, payload.dtype);
}

void LeaderExchange::merge_node(const Call& call, const Payload& payload, bool has_data) {
  Header node{call.signature, members_.ranks[members_.self]};
  if (const std::optional other = rounds_ != nullptr ? rounds_->first_to_differ() : std::nullopt) {
    node.put_with_difference(
        merged_, {rounds_->header_from(*other).signature, members_.rank_of_local(*other)});
    return;
  }
  terms_[0] = payload.own.data();
  for (int peer = 1; peer < std::ssize(terms_); ++peer)
    terms_[peer] = rounds_->channel().inbox(peer, payload.room, payload.senders);
  std::byte* const data = merged_ + sizeof(Header);
  View own(data, payload.own.count(), payload.dtype);
  if (has_data && reduces(call.collective) && nodes_add_) {
    own = View(data, own.count(), call.wide_dtype());
    kernels::host::reduce(
        {.inputs = terms_, .input_dtype = payload.dtype, .output = own, .op = call.op});
  } else {
    kernels::host::cast(payload.own, own);
  }
  std::size_t bytes = own.bytes();
  if (!has_data) {
    for (const void* term : std::span(terms_).subspan(1)) merge_agreement(data, term);
  } else if (!reduces(call.collective) && terms_.size() > 1) {
    const Slices inputs = call.inputs_of_all(members_.size());
    for (std::size_t peer = 1; peer < terms_.size(); ++peer) {
      const std::size_t more =
          inputs.count(members_.local_members()[peer]) * size_of(payload.dtype);
      std::memcpy(data + bytes, terms_[peer], more);
      bytes += more;
    }
  }
  node.bytes = static_cast<std::uint32_t>(bytes);
  node.put(merged_);
}

void LeaderExchange::merge(const Call& call, bool has_data, std::byte* left,
                           const std::byte* right) const {
  Header both = Header::at(left);
  const Header second = Header::at(right);
  std::byte* const data = left + sizeof(Header);
  const std::byte* const more = right + sizeof(Header);
  if (both.bytes == Header::kDiffers) return;
  if (!both.signature.matches(second.signature)) {
    both.put_with_difference(left, second);
  } else if (second.bytes == Header::kDiffers) {
    both.put_with_difference(left, Header::at(more));
  } else if (!has_data) {
    merge_agreement(data, more);
  } else if (reduces(call.collective) && nodes_add_) {
    const std::array<const void*, 2> terms = {data, more};
    kernels::host::reduce({.inputs = terms,
                           .input_dtype = call.wide_dtype(),
                           .output = {data, call.input.count(), call.wide_dtype()},
                           .op = call.op});
  } else {
    std::memcpy(data + both.bytes, more, second.bytes);
    both.bytes += second.bytes;
    both.put(left);
  }
}

void LeaderExchange::write_output(const Call& call, const std::byte* data) {
  if (call.output.count() == 0) return;
  const int size = members_.size();
  const bool is_scattered = scatters(call.collective);
  if (reduces(call.collective)) {
    const std::size_t start = is_scattered ? call.input_slices(size).start(members_.self) : 0;
    const DType wide = call.wide_dtype();
    const std::array<const void*, 1> sum = {data + (start * size_of(wide))};
    const kernels::host::Reduction last = epilogue_of(call, members_, sum, wide, call.output);
    if (nodes_add_) {
      kernels::host::reduce(last);
      return;
    }
    const DType dtype = call.input.dtype();
    for (int member = 0; member < size; ++member)
      sum_[member] = {data + (((member * call.input.count()) + start) * size_of(dtype)), dtype};
    sum_.add(wide, last);
    return;
  }
  const Slices inputs = call.inputs_of_all(size);
  const Slices outputs = call.output_slices(size);
  const std::size_t element = size_of(call.transfer_dtype());
  const auto copy_from = [&](int member) {
    const View target = outputs.of(call.output, member);
    const std::size_t start = is_scattered ? members_.self * target.count() : 0;
    kernels::host::cast({data + (start * element), target.count(), call.transfer_dtype()}, target);
    data += inputs.count(member) * element;
  };
  if (call.source() != kNobody) {
    copy_from(call.root);
    return;
  }
  for (const std::vector<int>& node : members_.nodes) std::ranges::for_each(node, copy_from);
}

}  // namespace meshard::detail
