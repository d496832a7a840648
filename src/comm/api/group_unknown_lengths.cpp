// Group's calls that find out how much they receive.

#include <numeric>

#include "comm/api/group_state.hpp"
#include "comm/api/make_call.hpp"
#include "comm/descriptors/uneven_slices.hpp"
#include "core/bytes.hpp"

namespace meshard {

using detail::Collective;
using detail::GroupState;
using Lengths = std::vector<std::size_t>;

namespace {

/// Runs a local step of a call. If it throws, the call counts as refused, so that the other ranks
/// do not wait for it.
template <class Step>
auto or_refuse(const Group& group, detail::TrackedCall call, const Step& step) {
  try {
    return step();
  } catch (...) {
    GroupState::of(group).refuse_call(call, detail::current_error());
  }
}

std::size_t records_in(ConstRecords input) {
  const std::size_t count = input.view().count();
  if (input.record_size() == 0 || count % input.record_size() != 0) {
    detail::refuse("the input holds {} elements, which are no whole number of records of {}", count,
                   input.record_size());
  }
  return count / input.record_size();
}

Records make_room(const Resizable& output, const Lengths& counts, ConstView input) {
  if (detail::overlap(output.present(), input)) {
    detail::refuse(
        "the output is the input, which resizing it would free; give it a vector of its own");
  }
  return output.resize(std::reduce(counts.begin(), counts.end()));
}

/// Forwards only the counts that are not 0.
Lengths swap_sparse_counts(const Group& group, Counts counts) {
  detail::Bootstrap::Texts texts;
  for (int member = 0; member < group.size(); ++member) {
    if (counts[member] > 0) texts[member] = detail::ByteWriter().put(counts[member]).bytes;
  }
  Lengths received(group.size());
  for (const auto& [member, text] :
       GroupState::of(group).bootstrap().all_to_all("finding the counts of an all_to_all_v", texts))
    received[member] = detail::ByteReader(text).number();
  return received;
}

MessageInfo look_for(const Group& group, Envelope from, detail::Length length, Caller caller) {
  MessageInfo info;
  detail::TrackedCall call =
      detail::pairwise_call(Collective::probe, {}, kNobody, {}, from, caller);
  call.length = length;
  call.info = &info;
  GroupState::of(group).submit_in_place(call, nullptr, {});
  return info;
}

}  // namespace

Lengths Group::receive_counts(Counts send_counts, Caller caller) const {
  // Up to here, all counts together fit in a few short messages.
  constexpr int kMostForDenseCounts = 16;
  or_refuse(*this, detail::move_call(Collective::all_to_all_v, {}, {}, caller),
            [&] { detail::check_counts(send_counts, "input", size()); });
  if (size() > kMostForDenseCounts && GroupState::of(*this).members().nodes.size() > 1)
    return swap_sparse_counts(*this, send_counts);
  Lengths received(size());
  all_to_all({send_counts.data(), send_counts.size()}, received, {}, caller);
  return received;
}

Lengths Group::all_to_all_v(ConstRecords input, const Resizable& output, Counts input_counts,
                            Caller caller) const {
  const detail::TrackedCall call = detail::move_call(Collective::all_to_all_v, {}, {}, caller);
  // Before the peers make room for counts that cannot be right.
  or_refuse(*this, call, [&] {
    thread_local Lengths starts;
    starts.resize(detail::starts_needed(size()));
    detail::list_slices(input_counts, input.record_size(), input.view(), "input", starts.data(),
                        size());
  });
  Lengths counts = receive_counts(input_counts, caller);
  all_to_all_v(input,
               or_refuse(*this, call, [&] { return make_room(output, counts, input.view()); }),
               input_counts, counts, {}, caller);
  return counts;
}

Lengths Group::all_gather_v(ConstRecords input, const Resizable& output, Caller caller) const {
  const detail::TrackedCall call = detail::move_call(Collective::all_gather_v, {}, {}, caller);
  const std::size_t own = or_refuse(*this, call, [&] { return records_in(input); });
  Lengths counts(size());
  all_gather({&own, 1}, counts, {}, caller);
  all_gather_v(input,
               or_refuse(*this, call, [&] { return make_room(output, counts, input.view()); }),
               counts, {}, caller);
  return counts;
}

Lengths Group::gather_v(ConstRecords input, const Resizable& output, int root,
                        Caller caller) const {
  const detail::TrackedCall call = detail::move_call(Collective::gather_v, {}, {}, caller);
  const std::size_t own = or_refuse(*this, call, [&] { return records_in(input); });
  Lengths counts(rank() == root ? size() : 0);
  gather({&own, 1}, counts, root, {}, caller);
  const Records room =
      rank() == root
          ? or_refuse(*this, call, [&] { return make_room(output, counts, input.view()); })
          : Records();
  gather_v(input, room, counts, root, {}, caller);
  return counts;
}

MessageInfo Group::recv_up_to(Records output, Envelope from, Caller caller) const {
  MessageInfo info;
  detail::TrackedCall call = detail::recv_up_to_call(output, from, info, caller);
  GroupState::of(*this).submit_in_place(call, nullptr, {});
  return info;
}

MessageInfo Group::recv(const Resizable& output, Envelope from, Caller caller) const {
  const MessageInfo waiting = probe(from, caller);
  if (waiting.source == kNobody) return waiting;
  // If this throws, the message is still there.
  const Records room =
      output.resize(waiting.count / std::max<std::size_t>(output.record_size(), 1));
  return recv_up_to(room, {waiting.source, waiting.tag}, caller);
}

MessageInfo Group::probe(Envelope from, Caller caller) const {
  return look_for(*this, from, detail::Length::up_to, caller);
}

std::optional<MessageInfo> Group::try_probe(Envelope from, Caller caller) const {
  const MessageInfo info = look_for(*this, from, detail::Length::if_arrived, caller);
  return info.source != kNobody ? std::optional(info) : std::nullopt;
}

}  // namespace meshard
