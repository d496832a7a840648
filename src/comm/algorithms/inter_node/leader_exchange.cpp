#include "comm/algorithms/inter_node/leader_exchange.hpp"

#include <algorithm>
#include <cstring>

#include "comm/algorithms/epilogue.hpp"
#include "comm/descriptors/mismatch.hpp"

namespace meshard::detail {
namespace {

// The tree moves all data at each level. The pipeline moves it once, but sends a message to each
// node. So the tree's size limit grows with the number of nodes.
constexpr std::size_t kTreeBytesPerNode = std::size_t{8} * 1024;

DType wide_dtype(const Call& call) {
  return accumulator_of(call.signature.input_dtype, call.signature.output_dtype);
}

}  // namespace

/// Starts each message. It sums up the signatures of some members: the first one's, and one that
/// differs from it, if any does.
struct LeaderExchange::Header {
  Signature first;
  Signature other;  ///< Valid if `other_rank` is not kNobody.
  int first_rank = 0;
  int other_rank = kNobody;
  std::uint64_t bytes = 0;  ///< Of the data that follows.

  static Header at(const std::byte* message) {
    Header header;
    std::memcpy(&header, message, sizeof(header));
    return header;
  }

  void put(std::byte* message) const { std::memcpy(message, this, sizeof(*this)); }

  /// Merges in the header of the members that come next, and returns whether all signatures match.
  /// If not, the data is dropped.
  bool merge_signatures(const Header& next) {
    if (other_rank == kNobody) {
      const bool same = first.matches(next.first);
      other = same ? next.other : next.first;
      other_rank = same ? next.other_rank : next.first_rank;
    }
    if (other_rank != kNobody) bytes = 0;
    return other_rank == kNobody;
  }
};

LeaderExchange::LeaderExchange(Rounds& rounds, const Members& members,
                               const SliceLeaders& slice_leaders, const GroupChannel& channel,
                               std::size_t capacity)
    : rounds_(rounds),
      members_(members),
      slice_leaders_(slice_leaders),
      steps_(tree_walk(members.node_of[members.self], static_cast<int>(members.nodes.size()))),
      messages_(channel, 2),
      most_data_bytes_(
          std::min(capacity - sizeof(Header), kTreeBytesPerNode * members.nodes.size())),
      merged_(rounds.self() == 0 ? sizeof(Header) + most_data_bytes_ : 0),
      received_(merged_.size()),
      terms_(rounds.size()) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
LeaderExchange::~LeaderExchange() {
  // Moving a vector leaves its elements where they are.
  messages_.abandon(std::make_shared<std::array<std::vector<std::byte>, 2>>(
      std::array{std::move(merged_), std::move(received_)}));
}

Coroutine LeaderExchange::run(const Call& call, bool with_data) {
  // The rounds get an empty signature, and the real one travels in the Header. Otherwise a node
  // would throw on a mismatch among its own members before the other nodes had heard of it.
  rounds_.begin({}, call.number);
  const ConstView data = call.input.slice(0, with_data ? call.input.count() : 0);
  const std::byte* result = nullptr;
  co_await rounds_.room();
  if (rounds_.self() == 0) {
    rounds_.post_nothing();
    co_await rounds_.all();
    merge_node(call, data);
    co_await exchange_along_tree(call);
    result = merged_.data();
    const std::size_t bytes = sizeof(Header) + Header::at(result).bytes;
    if (rounds_.size() > 1) {
      std::memcpy(rounds_.channel().outbox(NodeChannel::Pattern::broadcast, 0, bytes), result,
                  bytes);
    }
    rounds_.post(NodeChannel::Pattern::broadcast, MessageHeader::Form::staged, bytes, DType::u8);
    co_await rounds_.sent();
  } else {
    post_own(call, data);
    co_await rounds_.room();
    rounds_.post_nothing();
    co_await rounds_.from(0);
    result = rounds_.channel().inbox(NodeChannel::Pattern::broadcast, 0);
  }
  if (const Header all = Header::at(result); all.other_rank != kNobody) {
    report_mismatch(call.number, all.first_rank, all.first, all.other_rank, all.other);
  }
  if (with_data) write_output(call, result + sizeof(Header));
}

void LeaderExchange::post_own(const Call& call, ConstView data) {
  const DType dtype = reduces(call.collective) ? data.dtype() : call.transfer_dtype();
  const Header own{.first = call.signature,
                   .other = {},
                   .first_rank = members_.ranks[members_.self],
                   .bytes = data.count() * size_of(dtype)};
  const std::size_t bytes = sizeof(own) + own.bytes;
  std::byte* message = rounds_.channel().outbox(NodeChannel::Pattern::broadcast, 0, bytes);
  own.put(message);
  kernels::host::cast(data, {message + sizeof(own), data.count(), dtype});
  rounds_.post(NodeChannel::Pattern::broadcast, MessageHeader::Form::staged, bytes, dtype);
}

void LeaderExchange::merge_node(const Call& call, ConstView data) {
  const auto message_of = [&](int peer) {
    return rounds_.channel().inbox(NodeChannel::Pattern::broadcast, peer);
  };
  Header node{.first = call.signature, .other = {}, .first_rank = members_.ranks[members_.self]};
  bool agreed = true;
  for (int peer = 1; peer < rounds_.size(); ++peer) {
    agreed = node.merge_signatures(Header::at(message_of(peer)));
    terms_[peer] = message_of(peer) + sizeof(Header);
  }
  std::byte* const merged = merged_.data() + sizeof(Header);
  if (agreed && reduces(call.collective)) {
    const View sum(merged, data.count(), wide_dtype(call));
    terms_[0] = data.data();
    kernels::host::reduce(
        {.inputs = terms_, .input_dtype = data.dtype(), .output = sum, .op = call.op});
    node.bytes = sum.bytes();
  } else if (agreed) {
    const View own(merged, data.count(), call.transfer_dtype());
    kernels::host::cast(data, own);
    node.bytes = own.bytes();
    for (int peer = 1; peer < rounds_.size(); ++peer) {
      const std::size_t bytes = Header::at(message_of(peer)).bytes;
      std::memcpy(merged + node.bytes, terms_[peer], bytes);
      node.bytes += bytes;
    }
  }
  node.put(merged_.data());
}

Coroutine LeaderExchange::exchange_along_tree(const Call& call) {
  using enum TreeStep::Arrival;
  for (const TreeStep& step : steps_) {
    const int peer = members_.nodes[step.peer][0];
    if (step.arrival != none) {
      messages_.receive({received_.data(), received_.size(), DType::u8}, peer, Traffic::leader);
    }
    if (step.sends) {
      const std::size_t bytes = sizeof(Header) + Header::at(merged_.data()).bytes;
      messages_.send({merged_.data(), bytes, DType::u8}, peer, Traffic::leader);
    }
    co_await messages_.finished();
    if (step.arrival == right) merge(call, merged_, received_);
    if (step.arrival == left) merge(call, received_, merged_);
    if (step.arrival == left || step.arrival == whole) merged_.swap(received_);
  }
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): Header is private.
void LeaderExchange::merge(const Call& call, std::vector<std::byte>& left,
                           const std::vector<std::byte>& right) {
  Header both = Header::at(left.data());
  const Header second = Header::at(right.data());
  std::byte* const data = left.data() + sizeof(Header);
  const std::byte* const more = right.data() + sizeof(Header);
  const bool agreed = both.merge_signatures(second);
  if (agreed && reduces(call.collective)) {
    const DType wide = wide_dtype(call);
    const std::array<const void*, 2> terms = {data, more};
    kernels::host::reduce({.inputs = terms,
                           .input_dtype = wide,
                           .output = {data, both.bytes / size_of(wide), wide},
                           .op = call.op});
  } else if (agreed) {
    std::memcpy(data + both.bytes, more, second.bytes);
    both.bytes += second.bytes;
  }
  both.put(left.data());
}

void LeaderExchange::write_output(const Call& call, const std::byte* data) const {
  if (call.output.count() == 0) return;
  const int size = members_.size();
  if (reduces(call.collective)) {
    const bool scatters = call.collective >= Collective::reduce_scatter;
    const std::size_t start = scatters ? call.input_slices(size).start(members_.self) : 0;
    const std::array<const void*, 1> sum = {data + (start * size_of(wide_dtype(call)))};
    kernels::host::reduce(epilogue_of(call, members_, sum, wide_dtype(call), call.output));
    return;
  }
  const bool scatters =
      call.collective == Collective::scatter || call.collective == Collective::all_to_all;
  const Slices inputs = call.inputs_of_all(size);
  const Slices outputs = call.output_slices(size);
  const std::size_t element = size_of(call.transfer_dtype());
  for (const int member : slice_leaders_.slices) {
    const View target = outputs.of(call.output, member);
    const std::size_t start = scatters ? members_.self * target.count() : 0;
    kernels::host::cast({data + (start * element), target.count(), call.transfer_dtype()}, target);
    data += inputs.count(member) * element;
  }
}

}  // namespace meshard::detail
