#include "comm/api/gpu_requests.hpp"

#include <algorithm>

namespace meshard::detail {

DeviceStream& GpuRequests::stream_behind(DeviceStream& after) {
  if (!stream_) {
    before_ = device_.make_event();
    stream_ = device_.make_stream("requests", Priority::high);
  }
  after.record(*before_);
  stream_->wait(*before_);
  return *stream_;
}

std::shared_ptr<GpuWork> GpuRequests::start(DeviceStream& after,
                                            const std::function<void(DeviceStream&)>& enqueue) {
  const std::lock_guard lock(mutex_);
  after.refuse_capture("a non-blocking call");
  const std::uint64_t held_before = calls_held_;
  enqueue(stream_behind(after));
  if (calls_held_ != held_before && held_work_) return held_work_;
  auto work = std::make_shared<GpuWork>();
  work->done = device_.make_event();
  stream_->record(*work->done);
  work->is_launched = true;
  return work;
}

void GpuRequests::launch(const std::shared_ptr<GroupConnection>& group, const TrackedCall& call,
                         DeviceStream& stream) {
  const bool is_message = is_pairwise(call.collective);
  if (holds_any_ || (is_message && call.is_request)) {
    const std::lock_guard lock(mutex_);
    if (is_message && call.is_request) {
      hold(group, call);
      return;
    }
    if (is_message && holds_any_) {
      stream_behind(stream);
      hold(group, call);
      const std::shared_ptr<GpuWork> work = held_work_;
      launch_held();
      if (work->error) throw Error(*work->error);
      stream.wait(*work->done);
      return;
    }
    if (must_start_before(*group->members)) launch_held();
  }
  group->launch_on_gpu({&call, 1}, stream);
}

// A peer may have to receive a held send before it reaches the collective. For that reason a member
// has started its own sends, and its GPU reaches the collective only once they are received.
// A receive from any other rank can wait, and would only hold the collective back.
bool GpuRequests::must_start_before(const Members& collective) const {
  return holds_a_send_ || std::ranges::any_of(collective.ranks, [&](int rank) {
           return held_sources_.contains(rank);
         });
}

void GpuRequests::hold(const std::shared_ptr<GroupConnection>& group, const TrackedCall& call) {
  if (!held_work_) {
    auto work = std::make_shared<GpuWork>();
    work->done = device_.make_event();
    held_work_ = std::move(work);
  }
  HeldCalls& held = held_[group->channel->serial()];
  held.group = group;
  held.calls.push_back(call);
  holds_a_send_ = holds_a_send_ || call.to != kNobody;
  if (call.from != kNobody) held_sources_.insert(group->members->ranks[call.from]);
  holds_any_ = true;
  ++calls_held_;
}

// NOLINTBEGIN(bugprone-exception-escape): only for want of a few bytes of memory.
void GpuRequests::launch_held() noexcept {
  const std::lock_guard lock(mutex_);
  if (!held_work_) return;
  try {
    while (!held_.empty()) {
      const HeldCalls next = std::move(held_.extract(held_.begin()).mapped());
      next.group->launch_on_gpu(next.calls, *stream_);
    }
    stream_->record(*held_work_->done);
    finish_held(std::nullopt);
  } catch (...) {
    finish_held(current_error());
  }
}

void GpuRequests::drop_held(const Error& cause) noexcept {
  const std::lock_guard lock(mutex_);
  if (held_work_) finish_held(cause);
}

void GpuRequests::finish_held(const std::optional<Error>& error) noexcept {
  for (const auto& [serial, never_launched] : held_) {
    for (const TrackedCall& call : never_launched.calls) recorder_.give_up(*call.record);
  }
  held_.clear();
  holds_a_send_ = false;
  held_sources_.clear();
  holds_any_ = false;
  const std::shared_ptr<GpuWork> work = std::move(held_work_);
  work->error = error;
  work->is_launched = true;
}
// NOLINTEND(bugprone-exception-escape)

}  // namespace meshard::detail
