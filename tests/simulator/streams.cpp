#include "simulator/streams.hpp"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <list>
#include <thread>

#include "simulator/memory.hpp"
#include "simulator/peer_memory.hpp"

namespace meshard::sim {
namespace {

constexpr std::chrono::microseconds kTimeBetweenPolls{300};

struct Queues {
  std::deque<Stream> streams = std::deque<Stream>(1);
  std::list<WorkPtr> pending;
  Clock host;
};

struct Doorbell {
  std::mutex mutex;
  std::condition_variable rung;
  bool ringing = false;
  std::once_flag started;
};

thread_local cudaStreamCaptureMode mode_of_thread = cudaStreamCaptureModeGlobal;

Queues& queues() { return immortal<Queues>(); }

void join(Clock& clock, const Clock& other) {
  clock.resize(std::max(clock.size(), other.size()));
  for (std::size_t i = 0; i < other.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

void want(const WorkPtr& target) {
  for (std::vector<Work*> open = {target.get()}; !open.empty();) {
    Work& work = *open.back();
    open.pop_back();
    if (std::exchange(work.wanted, true)) continue;
    for (const WorkPtr& before : work.after) open.push_back(before.get());
  }
}

bool try_to_finish(Work& work) {
  for (const Footprint& footprint : std::exchange(work.in_shared_memory, {})) {
    const Region* region = region_of(footprint.begin);
    if (region == nullptr) continue;
    const std::size_t begin = static_cast<const std::byte*>(footprint.begin) - region->address;
    region->shared->note_access(work, begin, begin + footprint.bytes, footprint.writes);
  }
  return !work.run || work.run();
}

bool some_work_polls() {
  return std::ranges::any_of(queues().pending, [](const WorkPtr& work) { return work->polls; });
}

bool run_one() {
  std::vector<WorkPtr> ready;
  for (const WorkPtr& work : queues().pending) {
    if (!work->wanted && work->awaited && work->awaited()) want(work);
  }
  for (const WorkPtr& work : queues().pending) {
    std::erase_if(work->after, [](const WorkPtr& before) { return before->done; });
    if (work->wanted && work->after.empty()) ready.push_back(work);
  }
  std::shuffle(ready.begin(), ready.end(), state().random);
  const auto finished = std::find_if(ready.begin(), ready.end(),
                                     [](const WorkPtr& work) { return try_to_finish(*work); });
  if (finished == ready.end()) return false;
  (*finished)->done = true;
  (*finished)->done_at = std::chrono::steady_clock::now();
  (*finished)->run = (*finished)->awaited = (*finished)->needs_peers = nullptr;
  --queues().streams[(*finished)->stream].unfinished;
  queues().pending.remove(*finished);
  return true;
}

}  // namespace

cudaStream_t make_stream(bool blocking, int priority) {
  ++state().counts.allocations;
  return reinterpret_cast<cudaStream_t>(&queues().streams.emplace_back(Stream{
      .number = streams_made(), .gpu = current_gpu(), .priority = priority, .blocking = blocking}));
}

Stream& stream_of(cudaStream_t handle) {
  if (handle == nullptr || handle == cudaStreamLegacy) {
    queues().streams[0].gpu = current_gpu();
    return queues().streams[0];
  }
  auto& stream = *reinterpret_cast<Stream*>(handle);
  require(stream.alive, "stream {} was used after cudaStreamDestroy", stream.number);
  return stream;
}

int number_of(cudaStream_t stream) {
  const Locked locked;
  return stream_of(stream).number;
}

int streams_made() {
  const Locked locked;
  return static_cast<int>(queues().streams.size());
}

cudaStreamCaptureMode& capture_mode() { return mode_of_thread; }

bool a_stream_captures() {
  return std::ranges::any_of(queues().streams,
                             [](const Stream& each) { return each.capture != nullptr; });
}

bool a_blocking_stream_captures() {
  return std::ranges::any_of(queues().streams,
                             [](const Stream& each) { return each.blocking && each.capture; });
}

WorkPtr enqueue(Stream& stream, const std::string& name, const std::vector<Footprint>& footprints,
                std::function<bool()> run, const WorkPtr& also) {
  require(stream.number != 0 || !a_blocking_stream_captures(),
          "{} on the legacy stream spoils a capture", name);
  require(!stream.nccl_in_progress, "{} came before NCCL had enqueued its work on the stream",
          name);
  auto work = std::make_shared<Work>();
  work->name = name;
  work->stream = stream.number;
  work->run = std::move(run);
  work->clock = queues().host;
  const auto follow = [&](const WorkPtr& before) {
    if (!before) return;
    join(work->clock, before->clock);
    if (!before->done) work->after.push_back(before);
  };
  follow(stream.last);
  follow(also);
  if (stream.blocking) follow(queues().streams[0].last);
  for (const Stream& other : queues().streams) {
    if (stream.number == 0 && other.blocking) follow(other.last);
  }
  work->clock.resize(queues().streams.size());
  ++work->clock[stream.number];
  const std::vector<Footprint> runs = unrolled(footprints);
  for (const Footprint& footprint : runs) {
    note_access(*work, footprint);
    const Region* region = region_of(footprint.begin);
    if (region != nullptr && region->shared) work->in_shared_memory.push_back(footprint);
  }
  if (state().launches != nullptr && work->run) {
    state().launches->push_back(
        {name, work->stream, work->clock, std::this_thread::get_id(), runs});
  }
  stream.last = work;
  ++stream.unfinished;
  queues().pending.push_back(work);
  return work;
}

bool query(const WorkPtr& work) {
  // meshard watches its collectives in this mode. What it happens to see must order nothing.
  const bool watching = capture_mode() == cudaStreamCaptureModeRelaxed;
  if (!watching) ++state().counts.host_waits;
  if (!work) return true;
  // The first answer is no, for code that would take its luck for a rule.
  if (!work->done && ++work->queries > 1) {
    want(work);
    advance();
  }
  if (work->done && !watching) join(queues().host, work->clock);
  return work->done;
}

void wait_for_room(const Stream& stream) {
  while (stream.unfinished >= state().machine.queue_depth) {
    want(stream.last);
    if (!run_one()) nap();
  }
}

void advance() {
  while (run_one()) {
  }
}

void poke() {
  auto& bell = immortal<Doorbell>();
  std::call_once(bell.started, [&] {
    std::thread([&bell] {
      for (bool polls = false;;) {
        std::unique_lock lock(bell.mutex);
        bell.rung.wait_for(lock, polls ? kTimeBetweenPolls : std::chrono::hours(1),
                           [&] { return std::exchange(bell.ringing, false); });
        lock.unlock();
        const Locked locked;
        advance();
        polls = some_work_polls();
      }
    }).detach();
  });
  const std::lock_guard lock(bell.mutex);
  bell.ringing = true;
  bell.rung.notify_one();
}

bool nccl_is_pending() {
  return std::ranges::any_of(queues().pending, [](const WorkPtr& work) {
    return work->needs_peers && work->needs_peers();
  });
}

void refuse_beside_nccl(std::string_view call) {
  ++state().counts.host_waits;
  require(!nccl_is_pending(), "{} may wait for the whole GPU, but a collective is pending", call);
}

void finish_all() {
  for (const WorkPtr& work : queues().pending) want(work);
  advance();
  for (Stream& stream : queues().streams) {
    if (!stream.last || !stream.last->done) continue;
    join(queues().host, stream.last->clock);
    // The host's clock now covers that work. If destroyed streams kept theirs, this loop would
    // grow slower with every stream ever made.
    if (!stream.alive) stream.last.reset();
  }
}

bool host_knows(const Launch& work) {
  return Launch{.name = {}, .stream = 0, .clock = queues().host}.follows(work);
}

}  // namespace meshard::sim
