#include "comm/algorithms/host/host_backend.hpp"

#include <mutex>

#include "comm/transports/network/mpi_node_channel.hpp"
#include "comm/transports/shm/shm_node_channel.hpp"
#include "core/text.hpp"
#include "device/host/host_device.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kMakingChannels = "making a group";
constexpr std::string_view kAllocating = "allocate";

/// How often a wait polls before it suspends: about a microsecond, in which a peer that is on time
/// arrives. Suspending and resuming the coroutine would make a short call a third slower.
int spins_of(const HostContext& context) {
  return context.services.topology.has_a_core_each() ? 256 : 0;
}

/// See WaitTimer. Where ranks share cores, a single yield can be long, so every wait is timed from
/// its start.
int untimed_polls_of(const HostContext& context) {
  return context.services.topology.has_a_core_each() ? 32 : 0;
}

std::size_t channel_bytes_per_rank(std::size_t chunk_bytes, std::size_t local_size) {
  if (local_size == 1) return 0;
  return round_up(ShmNodeChannel::part_bytes(chunk_bytes, local_size) +
                      PointToPoint::part_bytes(chunk_bytes, local_size),
                  page_bytes());
}

/// A group's buffer on the host, in shared or in private memory.
class HostBuffer final : public Allocation {
 public:
  HostBuffer(View view, std::shared_ptr<void> memory, std::shared_ptr<const SharedHeap> heap)
      : view_(view), memory_(std::move(memory)), heap_(std::move(heap)) {}

  [[nodiscard]] View view() const override {
    if (heap_->is_closed())
      fail(ErrorCode::misuse, "a buffer was used after its context ended, or after MPI_Finalize");
    return view_;
  }

 private:
  View view_;
  std::shared_ptr<void> memory_;
  std::shared_ptr<const SharedHeap> heap_;
};

}  // namespace

// StoredCall is a TrackedCall for an enqueued call, and a reference to one for a blocking call.
template <class StoredCall>
class HostBackend::CollectiveTask final : public Task {
 public:
  // NOLINTNEXTLINE(modernize-pass-by-value): a blocking call is not copied.
  CollectiveTask(HostBackend& backend, const TrackedCall& call) : backend_(&backend), call_(call) {}

  Progress poll(Poller poller) override { return backend_->poll(call_, poller); }
  void cancel(const Error& cause) noexcept override { backend_->cancel(call_, cause); }

 private:
  HostBackend* backend_;
  StoredCall call_;
};

template <class StoredCall>
class HostBackend::PointToPointTask final : public Task {
 public:
  PointToPointTask(HostBackend& backend, const TrackedCall& call)
      : backend_(&backend), call_(call), timer_(untimed_polls_of(backend.context_)) {
    backend.point_to_point().enqueue(call, transfer_);
  }

  Progress poll(Poller poller) override { return backend_->poll(call_, transfer_, timer_, poller); }
  void cancel(const Error& cause) noexcept override { backend_->cancel(call_, cause); }

 private:
  HostBackend* backend_;
  StoredCall call_;
  PointToPoint::Transfer transfer_;
  WaitTimer timer_;
};

HostBackend::HostBackend(HostContext& context, const GroupServices& group)
    : context_(context),
      group_(group),
      members_(group.members),
      watchdog_(context.services.watchdog),
      chunk_bytes_(context.services.settings.chunk_bytes),
      channel_memory_(context.allocator.allocate_per_node(
          members_, group.bootstrap, kMakingChannels,
          channel_bytes_per_rank(chunk_bytes_, members_.local_members().size()),
          ShmNodeChannel::head_bytes())),
      rounds_(make_node_channel(), members_, spins_of(context)),
      zero_copy_(members_, context.heap->arenas(), context.single_copy, chunk_bytes_),
      intra_node_(rounds_, members_, zero_copy_),
      mpi_from_any_thread_(context.services.mpi_from_any_thread),
      needs_mpi_(members_.nodes.size() > 1 || (!channel_memory_ && members_.size() > 1)),
      must_warn_of_no_overlap_(members_.nodes.size() > 1 && !mpi_from_any_thread_ &&
                               context.services.topology.rank == 0 &&
                               context.services.settings.progress != ProgressMode::caller),
      timer_(untimed_polls_of(context)) {
  if (members_.self == 0 && members_.local_members().size() > 1) {
    context.services.log.write(LogLevel::info, "{} on {} communicates inside a node through {}",
                               members_.describe(), counted(members_.nodes.size(), "node"),
                               channel_memory_ ? "shared memory" : "MPI");
  }
  GroupShape shape{.ranks = members_.size(), .nodes = static_cast<int>(members_.nodes.size())};
  if (shape.nodes > 1) {
    const std::uint64_t capacity = group.bootstrap.all_reduce_min(
        kMakingChannels, {rounds_.channel().capacity(NodeChannel::Pattern::broadcast)})[0];
    // This reserves scratch memory, of which one rank may be short alone.
    group.bootstrap.all_or_none(kMakingChannels, [&] {
      inter_node_ = std::make_unique<InterNodeCollectives>(
          rounds_, intra_node_, members_, *group.channel, chunk_bytes_, capacity, context.scratch);
    });
    shape.leader_tree_bytes = inter_node_->leader_tree_bytes();
  }
  set_shape(shape);
}

std::vector<std::byte*> HostBackend::parts(std::size_t offset) const {
  const std::size_t local_size = channel_memory_ ? members_.local_members().size() : 0;
  std::vector<std::byte*> starts(local_size);
  for (std::size_t index = 0; index < local_size; ++index) {
    starts[index] =
        channel_memory_.get() + (index * channel_bytes_per_rank(chunk_bytes_, local_size)) + offset;
  }
  return starts;
}

std::unique_ptr<NodeChannel> HostBackend::make_node_channel() const {
  if (!channel_memory_)
    return std::make_unique<MpiNodeChannel>(*group_.channel, members_, chunk_bytes_);
  return std::make_unique<ShmNodeChannel>(parts(0), members_, chunk_bytes_);
}

PointToPoint& HostBackend::point_to_point() {
  if (!point_to_point_) {
    point_to_point_ = std::make_unique<PointToPoint>(
        members_, parts(ShmNodeChannel::part_bytes(chunk_bytes_, members_.local_members().size())),
        rounds_.channel(), zero_copy_, *group_.channel, chunk_bytes_, spins_of(context_));
  }
  return *point_to_point_;
}

std::shared_ptr<Allocation> HostBackend::allocate(const AllocationRequest& request) {
  const std::size_t element = size_of(request.dtype);
  return shared_or_private(context_.allocator.allocate_each(
                               members_, group_.bootstrap, kAllocating, request.count * element,
                               (request.count - request.padding) * element),
                           request);
}

std::shared_ptr<Allocation> HostBackend::allocate_node_copy(std::size_t count, DType dtype) {
  // Each rank of the node faults in an equal part of the pages.
  const std::size_t bytes_per_rank = round_up(
      ceil_div(std::max<std::size_t>(count * size_of(dtype), 1), members_.local_members().size()),
      page_bytes());
  return shared_or_private(
      context_.allocator.allocate_per_node(members_, group_.bootstrap, kAllocating, bytes_per_rank,
                                           bytes_per_rank),
      {.count = count, .dtype = dtype});
}

// Collective, because one rank may be out of memory alone, and the others must not wait for it.
std::shared_ptr<Allocation> HostBackend::shared_or_private(SharedMemory shared,
                                                           const AllocationRequest& request) {
  std::shared_ptr<Allocation> buffer;
  group_.bootstrap.all_or_none(kAllocating, [&] {
    if (shared) {
      buffer = std::make_shared<HostBuffer>(View(shared.get(), request.count, request.dtype),
                                            shared, context_.heap);
      return;
    }
    const std::shared_ptr pages =
        HostDevice::allocate_padded(request.count, request.dtype, request.count - request.padding);
    buffer = std::make_shared<HostBuffer>(pages->view(), pages, context_.heap);
  });
  return buffer;
}

void HostBackend::prepare(SumOrder /*order*/, DType /*dtype*/) {
  if (inter_node_) inter_node_->expect_overlap();
}

void HostBackend::compare_calls() {
  const std::lock_guard lock(lock_);
  // If two ranks each post a header and then drop the group, this fence makes at least one of them
  // see the other's header.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  rounds_.catch_up();
}

void HostBackend::launch(std::span<const TrackedCall> calls, DeviceStream& stream) {
  const TrackedCall& call = calls.front();
  HostStream& host = HostStream::of(stream);
  if (must_warn_of_no_overlap_ && !host.is_caller()) warn_of_no_overlap();
  if (is_pairwise(call.collective)) {
    host.is_caller() ? host.run(PointToPointTask<const TrackedCall&>(*this, call))
                     : host.submit(PointToPointTask<TrackedCall>(*this, call));
  } else {
    host.is_caller() ? host.run(CollectiveTask<const TrackedCall&>(*this, call))
                     : host.submit(CollectiveTask<TrackedCall>(*this, call));
  }
}

Coroutine HostBackend::start(const Call& call) {
  const bool into_node_copy =
      call.collective == Collective::shared_gather &&
      context_.heap->arenas().contains(members_.local_ranks[0], call.output.data());
  const Algorithm algorithm = algorithm_for(call);
  return inter_node_ ? inter_node_->run(call, algorithm, into_node_copy)
                     : intra_node_.run(call, algorithm, into_node_copy);
}

Progress HostBackend::poll(const TrackedCall& call, Poller poller) {
  const std::unique_lock lock(lock_, std::try_to_lock);
  if (!lock) return Progress::blocked;
  if (const Error* cause = failure()) throw Error(*cause);
  // This wait needs no deadline: the earlier collective has one.
  if (call.number != calls_done_ + 1) return Progress::blocked;
  if (needs_mpi_ && !may_call_mpi(poller)) return Progress::blocked;
  try {
    if (!runner_.busy()) {
      FlightRecorder::start(*call.record);
      runner_.start([&] { return start(call); });
    }
    if (WaitCondition* condition = runner_.awaited().condition;
        condition != nullptr && !condition->is_met()) {
      if (!has_timed_out(timer_, call, poller)) return Progress::blocked;
      // Across nodes, a rank talks to only a few of the ranks that it depends on, so the hang probe
      // must find the missing ones.
      report_timeout(call, inter_node_ ? std::vector<int>() : condition->missing_ranks());
    }
    timer_.end_wait();
    if (!runner_.resume()) return Progress::advanced;
  } catch (const Error& error) {
    report_failure(call, error, poller);
  }
  ++calls_done_;
  watchdog_.recorder().finish(*call.record, timer_.take_total());
  return Progress::done;
}

Progress HostBackend::poll(const TrackedCall& call, PointToPoint::Transfer& transfer,
                           WaitTimer& timer, Poller poller) {
  const std::unique_lock lock(lock_, std::try_to_lock);
  if (!lock) return Progress::blocked;
  if (const Error* cause = failure()) throw Error(*cause);
  if (!may_call_mpi(poller) && point_to_point_->needs_mpi(call)) return Progress::blocked;
  if (call.record->is_queued()) FlightRecorder::start(*call.record);
  try {
    const Progress progress = point_to_point_->poll(call, transfer);
    // A transfer that is queued behind another is not timed: the earlier transfer has a deadline.
    if (progress != Progress::blocked || !transfer.waits_for_a_peer()) {
      timer.end_wait();
    } else if (has_timed_out(timer, call, poller)) {
      report_timeout(call, point_to_point_->missing_ranks(call, transfer));
    }
    if (progress == Progress::done) watchdog_.recorder().finish(*call.record, timer.take_total());
    return progress;
  } catch (const Error& error) {
    report_failure(call, error, poller);
  }
}

// A dropped call leaves a gap in the group's order, so the whole group fails with it.
void HostBackend::cancel(const TrackedCall& call, const Error& cause) noexcept {
  const std::lock_guard lock(lock_);
  const bool is_dropped_message =
      cause.code() == ErrorCode::cancelled && is_pairwise(call.collective);
  if (is_dropped_message && call.to == kNobody) {
    cancelled_balance_ += call.balance(members_.self, members_.size());
  } else {
    has_lost_other_calls_ = true;
  }
  if (is_dropped_message && failure() == nullptr) announce_cancellation(call, cause);
  set_failure(cause);
  runner_.reset();
  rounds_.channel().give_up(cause);
  watchdog_.recorder().give_up(*call.record);
}

std::optional<std::uint64_t> HostBackend::cancelled_receives() const {
  if (failure() == nullptr || has_lost_other_calls_) return std::nullopt;
  return cancelled_balance_;
}

// A peer on another node cannot see this rank's flag, and would wait until its deadline.
void HostBackend::announce_cancellation(const TrackedCall& call, const Error& cause) noexcept {
  if (!needs_mpi_) return;
  try {
    std::vector<int> peers;
    for (const int peer : {call.to, call.from}) {
      if (peer != kNobody) peers.push_back(members_.ranks[peer]);
    }
    watchdog_.announce_refusal(group_.waits.scope(), Refusals::Reach::cancelled, cause.what(),
                               peers);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the peers then wait until their deadline.
  }
}

bool HostBackend::has_timed_out(WaitTimer& timer, const TrackedCall& call, Poller poller) {
  // A thread that may not call MPI cannot run the hang probe, so it leaves reporting the timeout to
  // an application thread.
  if (timer.has_expired(group_.waits.scope().timeout.load(std::memory_order_relaxed)))
    return may_call_mpi(poller);
  watchdog_.check_refusals(call.record->operation, timer.present_wait(), may_call_mpi(poller));
  return false;
}

void HostBackend::report_timeout(const TrackedCall& call, const std::vector<int>& awaited) const {
  throw watchdog_.explain({ErrorCode::timeout, ""}, call.record->operation,
                          group_.waits.scope().timeout.load(), RankSet::of(awaited));
}

void HostBackend::report_failure(const TrackedCall& call, const Error& error, Poller poller) const {
  throw watchdog_.with_record(prefixed(members_.describe(call, call.site),
                                       watchdog_.with_source_names(error, may_call_mpi(poller))));
}

void HostBackend::warn_of_no_overlap() {
  must_warn_of_no_overlap_ = false;
  context_.services.log.write(
      LogLevel::warn,
      "enqueued calls between nodes do not overlap compute, because MPI was started without "
      "MPI_THREAD_MULTIPLE; ask for it in MPI_Init_thread or thread_level, or set "
      "MESHARD_PROGRESS=caller");
}

}  // namespace meshard::detail
