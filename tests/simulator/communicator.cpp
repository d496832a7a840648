#include "simulator/communicator.hpp"

#include <bit>
#include <cstdlib>

#include "simulator/graphs.hpp"

namespace meshard::sim {
namespace {

// NCCL's memory on a node of eight H100s, where a communicator has up to 32 channels: 2.6 GiB for
// sends and receives among all eight, and 0.5 GiB for rings and NVLS. The size at the start is a
// guess on the high side; NCCL's source allocates only a few small tables there.
constexpr std::size_t kMostChannels = 32;
constexpr std::size_t kBytesAtStart = std::size_t{16} << 20;
constexpr std::size_t kRingBytesPerChannel = std::size_t{16} << 20;
constexpr std::size_t kPeerBytesPerChannel = std::size_t{12} << 20;

struct LastLaunch {
  WorkPtr work;
  const Communicator* on = nullptr;
};

void check_launch_order(const Communicator& communicator, const WorkPtr& work) {
  const char* implicit = std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
  const LastLaunch before = std::exchange(immortal<LastLaunch>(), {work, &communicator});
  if (implicit != nullptr && implicit == std::string_view("1")) return;
  require(!before.work || before.on == &communicator || !before.on->mailbox ||
              work->follows(*before.work),
          "{} is in no order with the last launch on another communicator", work->name);
}

}  // namespace

Meeting Communicator::with_all(const std::string& terms) const {
  Meeting meeting;
  for (int peer = 0; peer < size; ++peer) meeting.terms[peer] = terms;
  return meeting;
}

bool Communicator::attend(Meeting& meeting) {
  if (!mailbox || is_revoked) return !meeting.ignores_abort;
  for (const auto& [peer, terms] : meeting.terms) {
    if (error != ncclSuccess || meeting.sent.contains(peer)) continue;
    if (mailbox->send(peer, terms + '\0' + meeting.data_for(peer))) {
      meeting.sent.insert(peer);
    } else if (started) {
      error = ncclRemoteError;
    }
  }
  for (const auto& [peer, terms] : meeting.terms) {
    if (error != ncclSuccess || meeting.received.contains(peer)) continue;
    const std::optional<std::string> message = mailbox->take(peer);
    if (!message) continue;
    const std::string theirs = message->substr(0, message->find('\0'));
    const Mismatch outcome = state().machine.mismatch;
    if (theirs != terms && outcome == Mismatch::finding) {
      report(fmt::format("ranks disagree: rank {} has '{}', but rank {} has '{}'", rank, terms,
                         peer, theirs));
      error = ncclInternalError;
    } else if (theirs != terms) {
      (outcome == Mismatch::hang ? is_stuck : meeting.is_garbled) = true;
    }
    meeting.received[peer] = message->substr(theirs.size() + 1);
  }
  const std::size_t peers = meeting.terms.size();
  if (error != ncclSuccess || is_stuck || meeting.sent.size() < peers ||
      meeting.received.size() < peers) {
    return false;
  }
  if (!meeting.is_garbled) meeting.finish(meeting.received);
  return true;
}

void Communicator::check_ready(std::string_view call) const {
  require(mailbox != nullptr, "{} on a communicator that has ended", call);
  require(!in_progress, "{} on a communicator that is still in progress", call);
  require(!finalized || call == "ncclCommDestroy", "{} after ncclCommFinalize", call);
}

ncclResult_t Communicator::start(std::function<bool()> step, bool claims_success) {
  require(unfinished_call() == nullptr || unfinished_call() == this || !unfinished_call()->mailbox,
          "before 2.26, NCCL crashes if a polled call is followed by one on another communicator");
  if (simulated_nccl() < NCCL_VERSION(2, 26, 0)) unfinished_call() = this;
  in_progress = std::move(step);
  if (blocking) {
    is_in_a_call = true;
    while (poll() == ncclInProgress) nap(std::chrono::microseconds(100));
    is_in_a_call = false;
    return is_revoked ? ncclInternalError : error;
  }
  ++state().counts.nccl_threads;
  if (claims_success) return ncclSuccess;
  // Both answers are allowed, so callers must handle both.
  return state().random() % 2 == 0 ? ncclInProgress : poll();
}

ncclResult_t Communicator::poll() {
  if (in_progress && in_progress()) in_progress = nullptr;
  return error == ncclSuccess && in_progress ? ncclInProgress : error;
}

ncclResult_t Communicator::launch(const std::string& name, cudaStream_t handle,
                                  const std::vector<Footprint>& footprints,
                                  const Meeting& meeting) {
  check_ready(name);
  Stream& stream = stream_of(handle);
  require(stream.gpu == gpu, "{} on another GPU's stream", name);
  // A launch blocks while CUDA's queue is full.
  is_in_a_call = blocking;
  if (blocking) wait_for_room(stream);
  stream.nccl_in_progress = true;
  // It also runs if the communicator is aborted first, to let go of the stream.
  return start([=, this, &stream, stalls = std::exchange(state().stalls_next_operation, false)] {
    const bool has_ended = !mailbox || is_revoked;
    if (stalls && !has_ended) return false;
    stream.nccl_in_progress = false;
    if (has_ended) return true;
    submit(stream, [=, this, in_a_graph = graphs](Stream& target) {
      enqueue_meeting(name, target, footprints, meeting);
    });
    return true;
  });
}

void Communicator::enqueue_meeting(const std::string& name, Stream& stream,
                                   const std::vector<Footprint>& footprints,
                                   const Meeting& meeting) {
  const WorkPtr before = last;
  Meeting own = state().machine.computes ? meeting : Meeting{.terms = meeting.terms};
  last = enqueue(stream, name, footprints, [this, own]() mutable { return attend(own); });
  if (state().launches != nullptr) state().launches->back().nccl_ranks = size;
  // NCCL runs a communicator's work in order, but meshard must not count on that for its memory.
  if (before && !before->done) last->after.push_back(before);
  last->awaited = [this, before] {
    return mailbox && (!before || before->done) && mailbox->has_mail();
  };
  last->needs_peers = [this, stays = meeting.ignores_abort] {
    return (mailbox && !is_revoked) || stays;
  };
  if (meeting.ignores_abort) last_ignoring_abort = last;
  check_launch_order(*this, last);
  if (mailbox && mailbox->has_mail()) poke();
}

const Registration* Communicator::registration_of(const void* buffer) const {
  const auto* byte = static_cast<const std::byte*>(buffer);
  for (const Registration& each : registrations) {
    if (byte >= each.begin && byte < each.begin + each.bytes) return &each;
  }
  return nullptr;
}

std::string Communicator::describe(const void* buffer, bool with_place, cudaStream_t stream) const {
  const Registration* registration = registration_of(buffer);
  if (registration == nullptr) {
    // In a capture, NCCL registers all memory that has a handle.
    const char* setting = std::getenv("NCCL_GRAPH_REGISTER");
    const Region* region = region_of(buffer);
    return stream_of(stream).capture && region != nullptr && region->kind == Kind::nccl &&
                   (setting == nullptr || setting != std::string_view("0"))
               ? "registered"
               : "unregistered";
  }
  if (!with_place) return "registered";
  return fmt::format("registered {} + {}", registration->number,
                     static_cast<const std::byte*>(buffer) - registration->begin);
}

void Communicator::charge(std::size_t bytes) {
  bytes_held += bytes;
  state().counts.nccl_bytes += bytes;
}

void Communicator::open(int most_ctas) {
  channels = most_ctas > 0
                 ? std::min<std::size_t>(std::bit_ceil<std::size_t>(most_ctas), kMostChannels)
                 : kMostChannels;
  charge(kBytesAtStart);
  // Older versions connect the rings and trees when they start.
  if (simulated_nccl() < NCCL_VERSION(2, 22, 0)) connect_rings();
}

void Communicator::connect_rings() {
  if (!std::exchange(has_rings, true)) charge(channels * kRingBytesPerChannel);
}

bool Communicator::connect(const std::string& route) {
  if (!routes.insert(route).second) return false;
  ++state().counts.host_waits;
  ++state().counts.connections;
  return true;
}

void Communicator::connect_collective(const std::string& name) {
  connect(name);
  connect_rings();
}

void Communicator::connect_peer(int peer, bool sends) {
  if (connect(fmt::format("{} {}", sends ? "to" : "from", peer)) && peer != rank)
    charge(channels * kPeerBytesPerChannel / 2);
}

void Communicator::drop_registrations() {
  for (const Registration& each : registrations) {
    --each.region->registrations;
    --(each.is_window ? state().counts.windows : state().counts.registrations);
  }
  registrations.clear();
}

void Communicator::close() {
  drop_registrations();
  state().counts.nccl_bytes -= std::exchange(bytes_held, 0);
  mailbox.reset();
  poll();
  --state().counts.live_communicators;
}

void break_network() {
  const Locked locked;
  for (Communicator& communicator : communicators()) communicator.error = ncclRemoteError;
}

}  // namespace meshard::sim
