#include "comm/api/captured_calls.hpp"

#include "comm/api/group_state.hpp"

namespace meshard::detail {
namespace {

/// The group's next call would overwrite the offsets of uneven slices.
void copy_starts(TrackedCall& call, std::size_t members) {
  auto starts = std::make_shared<std::vector<std::size_t>>();
  starts->reserve(starts_needed(members));
  for (const std::size_t** of_view : {&call.input_starts, &call.output_starts}) {
    if (*of_view == nullptr) continue;
    *of_view = &*starts->insert(starts->end(), *of_view, *of_view + (starts_needed(members) / 2));
  }
  call.kept_starts = std::move(starts);
}

/// The result is neither of the two values of TrackedCall::graph that have a meaning.
std::uint64_t hash_with(std::uint64_t graph, const TrackedCall& call) {
  return mix(graph, call.number) | 2;
}

}  // namespace

CapturedCalls& CapturedCalls::of(Capture& capture) {
  static constexpr char kOwner = 0;
  return capture.state<CapturedCalls>(&kOwner);
}

void CapturedCalls::add(GroupState& group, const TrackedCall& call) {
  const auto first = std::ranges::find_if(tracked_, [&](const Tracked& each) {
    return each.group.get() == &group && !is_pairwise(each.call.collective);
  });
  if (first != tracked_.end() && !is_pairwise(call.collective)) {
    first->call.graph = hash_with(first->call.graph, call);
    ++first->more_calls;
    first->more_bytes += call.bytes();
    return;
  }
  Tracked& added = tracked_.emplace_back(std::static_pointer_cast<GroupState>(group.share()), call);
  added.call.graph = hash_with(0, call);
  copy_starts(added.call, group.members().size());
  replayed_.emplace_back();
}

std::span<const ReplayedCall> CapturedCalls::replay(std::string_view subject) {
  for (const Tracked& each : tracked_) each.group->check_can_replay(each.call);
  for (std::size_t index = 0; index < tracked_.size(); ++index) {
    auto& [group, call, more_calls, more_bytes] = tracked_[index];
    call.site.subject = subject;
    replayed_[index] = {&group->replay(call, more_calls, more_bytes), &call};
  }
  return replayed_;
}

void CapturedCalls::announce_refusal(const Error& error) const {
  for (const Tracked& each : tracked_) {
    static_cast<Communicator&>(*each.group).announce_refusal(error);
  }
}

}  // namespace meshard::detail
