#include "comm/algorithms/host/host_backend.hpp"

#include <mutex>
#include <thread>

#include "comm/algorithms/local_copy.hpp"
#include "comm/transports/shm/first_touch.hpp"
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

/// A group's buffer on the host, in shared or in private memory.
class HostBuffer final : public Allocation {
 public:
  HostBuffer(View view, std::shared_ptr<void> memory, const HostContext& context,
             bool is_node_copy = false)
      : view_(view),
        memory_(std::move(memory)),
        heap_(context.heap),
        buffers_(context.buffers),
        is_node_copy_(is_node_copy) {
    buffers_->add(view_, memory_);
  }
  HostBuffer(const HostBuffer&) = delete;
  HostBuffer& operator=(const HostBuffer&) = delete;
  ~HostBuffer() override { buffers_->remove(view_); }

  [[nodiscard]] View view() const override {
    if (heap_->is_closed())
      fail(ErrorCode::misuse, "a buffer was used after its context ended, or after MPI_Finalize");
    return view_;
  }

  [[nodiscard]] bool is_node_copy() const override { return is_node_copy_; }

 private:
  View view_;
  std::shared_ptr<void> memory_;
  std::shared_ptr<const SharedHeap> heap_;
  std::shared_ptr<LibraryBuffers> buffers_;
  bool is_node_copy_;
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
    const std::lock_guard lock(backend.lock_);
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

template <class StoredCall>
class HostBackend::NeighborTask final : public Task {
 public:
  // NOLINTNEXTLINE(modernize-pass-by-value): a blocking call is not copied.
  NeighborTask(HostBackend& backend, const TrackedCall& call)
      : backend_(&backend), call_(call), timer_(untimed_polls_of(backend.context_)) {}

  Progress poll(Poller poller) override { return backend_->poll(call_, timer_, poller); }
  void cancel(const Error& cause) noexcept override { backend_->cancel(call_, cause); }

 private:
  HostBackend* backend_;
  StoredCall call_;
  WaitTimer timer_;
};

HostBackend::OnNode::OnNode(const HostBackend& backend, SharedMemory block,
                            const NodeLayout& layout)
    : memory(std::move(block)),
      channel(memory.get(), layout, backend.members_,
              !backend.context_.services.topology.has_a_core_each()),
      rounds(channel, backend.members_, spins_of(backend.context_)),
      eager(rounds),
      collectives(rounds, backend.members_, backend.zero_copy_, backend.stores_,
                  backend.chunk_bytes_) {}

HostBackend::HostBackend(HostContext& context, const GroupServices& group)
    : context_(context),
      group_(group),
      members_(group.members),
      watchdog_(context.services.watchdog),
      chunk_bytes_(context.services.settings.chunk_bytes),
      stores_(context.services.topology.cache_bytes),
      zero_copy_(members_, context.heap->arenas(), context.single_copy, chunk_bytes_),
      mpi_from_any_thread_(context.services.mpi_from_any_thread),
      must_warn_of_no_overlap_(members_.nodes.size() > 1 && !mpi_from_any_thread_ &&
                               context.services.topology.rank == 0 &&
                               context.services.settings.progress != ProgressMode::caller),
      timer_(untimed_polls_of(context)) {
  nodes_share_memory_ = connect_node();
  if (members_.self == 0 && members_.local_members().size() > 1) {
    context.services.log.write(
        LogLevel::info, "{} on {} communicates inside a node through {}{}", members_.describe(),
        counted(members_.nodes.size(), "node"), on_node_ ? "shared memory" : "MPI",
        on_node_ && on_node_->channel.layout().has_tree ? ", with a flag_tree" : "");
  }
  GroupShape shape{.ranks = members_.size(),
                   .shares_cores = on_node_ && on_node_->channel.shares_cores(),
                   .chunk_bytes = chunk_bytes_,
                   .step_bytes = on_node_ ? on_node_->channel.layout().round_bytes : 0,
                   .preferred = context.preferred};
  if (members_.nodes.size() > 1 || !nodes_share_memory_) {
    // This reserves scratch memory, of which one rank may be short alone.
    group.bootstrap.all_or_none(kMakingChannels, [&] {
      inter_node_ = std::make_unique<InterNodeCollectives>(InterNodeCollectives::Services{
          .members = members_,
          .nodes_share_memory = nodes_share_memory_,
          .on_node = on_node_ ? &on_node_->collectives : nullptr,
          .channel = *group.channel,
          .chunk_bytes = chunk_bytes_,
          .has_fast_network = context.services.topology.has_fast_network,
          .spins = spins_of(context) / 8,  // A poll of MPI takes longer than that of a flag.
          .stores = stores_,
          .scratch = context.scratch,
          .library_buffers = *context.buffers});
    });
    inter_node_->describe(shape);
  }
  set_shape(shape);
}

bool HostBackend::connect_node() {
  if (std::ssize(members_.nodes) == members_.size()) return true;
  const std::size_t local_size = members_.local_members().size();
  const bool spans_nodes = members_.nodes.size() > 1;
  std::optional<NodeLayout> layout;
  if (local_size > 1) {
    const bool is_fast = context_.services.topology.has_fast_network;
    layout.emplace(chunk_bytes_, local_size,
                   selects_flag_tree(local_size, members_.domains().size(), context_.preferred),
                   spans_nodes ? NetworkPlan(members_, chunk_bytes_, is_fast).window_bytes : 0);
  }
  SharedMemory block = context_.allocator.allocate_per_node(
      members_, group_.bootstrap, kMakingChannels, layout ? layout->bytes() : 0,
      [&](std::byte* made) {
        if (layout) NodeChannel::prepare(made, *layout, members_.local_index);
      });
  if (block && layout) on_node_ = std::make_unique<OnNode>(*this, std::move(block), *layout);
  // A member that is alone on its node gets no memory in either case.
  return spans_nodes ? group_.bootstrap.all(kMakingChannels, on_node_ || local_size == 1)
                     : on_node_ != nullptr;
}

PointToPoint& HostBackend::point_to_point() {
  if (!point_to_point_) {
    point_to_point_ = std::make_unique<PointToPoint>(
        members_, on_node_ ? &on_node_->channel : nullptr, zero_copy_, *group_.channel,
        chunk_bytes_, context_.services.topology.has_fast_network, spins_of(context_), stores_);
  }
  return *point_to_point_;
}

std::shared_ptr<Allocation> HostBackend::allocate(const AllocationRequest& request) {
  const std::size_t element = size_of(request.dtype);
  return shared_or_private(context_.allocator.allocate_each(
                               members_, group_.bootstrap, kAllocating, request.count * element,
                               (request.count - request.padding) * element),
                           request, /*is_node_copy=*/false);
}

std::shared_ptr<Allocation> HostBackend::allocate_node_copy(std::size_t count, DType dtype) {
  const std::size_t bytes = std::max<std::size_t>(count * size_of(dtype), 1);
  const auto prepare = [&](std::byte* block) {
    for_each_own_stripe(members_, bytes, [&](std::size_t offset, std::size_t length) {
      populate(block + offset, length);
    });
  };
  // Without a node channel, nothing would order the members' accesses to one copy.
  return shared_or_private(nodes_share_memory_
                               ? context_.allocator.allocate_per_node(members_, group_.bootstrap,
                                                                      kAllocating, bytes, prepare)
                               : nullptr,
                           {.count = count, .dtype = dtype}, /*is_node_copy=*/true);
}

// Collective, because one rank may be out of memory alone, and the others must not wait for it.
std::shared_ptr<Allocation> HostBackend::shared_or_private(SharedMemory shared,
                                                           const AllocationRequest& request,
                                                           bool is_node_copy) {
  std::shared_ptr<Allocation> buffer;
  group_.bootstrap.all_or_none(kAllocating, [&] {
    if (shared) {
      buffer = std::make_shared<HostBuffer>(View(shared.get(), request.count, request.dtype),
                                            shared, context_, is_node_copy);
      return;
    }
    const std::shared_ptr pages =
        HostDevice::allocate_padded(request.count, request.dtype, request.count - request.padding);
    buffer = std::make_shared<HostBuffer>(pages->view(), pages, context_);
  });
  return buffer;
}

void HostBackend::prepare(SumOrder /*order*/, DType /*dtype*/) {
  if (inter_node_) inter_node_->expect_overlap();
}

void HostBackend::connect_neighbors(const NeighborPattern& pattern) {
  neighbors_ =
      std::make_unique<NeighborExchange>(context_, group_, on_node_ ? &on_node_->channel : nullptr,
                                         nodes_share_memory_, zero_copy_, pattern);
}

std::uint64_t HostBackend::late_balance() {
  const std::lock_guard lock(lock_);
  return point_to_point_ ? point_to_point_->late_balance() : 0;
}

void HostBackend::compare_calls(bool may_call_mpi) {
  const std::lock_guard lock(lock_);
  // If two ranks each post a header and then drop the group, this fence makes at least one of them
  // see the other's header.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (on_node_) on_node_->rounds.catch_up();
  if (may_call_mpi && inter_node_ && inter_node_->pair() != nullptr)
    inter_node_->pair()->catch_up();
}

std::uint64_t HostBackend::uncompared_call() const {
  return inter_node_ && inter_node_->pair() != nullptr ? inter_node_->pair()->last_call() : 0;
}

void HostBackend::launch(std::span<const TrackedCall> calls, DeviceStream& stream) {
  const TrackedCall& call = calls.front();
  HostStream& host = HostStream::of(stream);
  if (must_warn_of_no_overlap_ && !host.is_caller()) warn_of_no_overlap();
  if (call.collective == Collective::neighbor_exchange) {
    host.is_caller() ? host.run(NeighborTask<const TrackedCall&>(*this, call))
                     : host.submit(NeighborTask<TrackedCall>(*this, call));
  } else if (is_pairwise(call.collective)) {
    host.is_caller() ? host.run(PointToPointTask<const TrackedCall&>(*this, call))
                     : host.submit(PointToPointTask<TrackedCall>(*this, call));
  } else {
    host.is_caller() ? host.run(CollectiveTask<const TrackedCall&>(*this, call))
                     : host.submit(CollectiveTask<TrackedCall>(*this, call));
  }
}

Coroutine HostBackend::start(const Call& call) {
  if (early_failure_) std::rethrow_exception(std::exchange(early_failure_, nullptr));
  const bool is_posted = std::exchange(is_posted_, false);
  const Algorithm algorithm = algorithm_for(call);
  if (algorithm == Algorithm::local_copy)
    return run_alone(call, members_, stores_.for_output_of(call));
  if (algorithm == Algorithm::composed) return composer().run(call);
  if (algorithm == Algorithm::node_eager)
    return run_eagerly(on_node_->eager, call, members_, is_posted);
  if (algorithm == Algorithm::pair_exchange)
    return run_eagerly(*inter_node_->pair(), call, members_, is_posted);
  const bool into_node_copy =
      call.collective == Collective::shared_gather && on_node_ &&
      context_.heap->arenas().contains(members_.local_ranks[0], call.output.data());
  return inter_node_ ? inter_node_->run(call, algorithm, into_node_copy)
                     : on_node_->collectives.run(call, algorithm, into_node_copy);
}

Coroutine HostBackend::compare(const Call& call) {
  if (inter_node_) {
    Agreement nothing;
    co_await inter_node_->agree(call, nothing);
  } else {
    on_node_->rounds.begin(call.signature, call.number);
    co_await on_node_->rounds.barrier();
  }
}

Composer& HostBackend::composer() {
  if (!composer_) {
    composer_ = std::make_unique<HostComposer>(
        members_, chunk_bytes_, [this](const Call& part) { return start(part); },
        [this](const Call& call) { return compare(call); });
  }
  return *composer_;
}

// A rank that shares its core sleeps in a wait that is likely to be long, unless it has other work
// or MPI to advance. In a short wait, yielding is quicker than being woken.
bool HostBackend::is_met(WaitCondition& condition, const Call& call) {
  constexpr Seconds kShortWait{0.001};
  constexpr std::size_t kLongCall = std::size_t{1} << 20;
  if (condition.is_met()) return true;
  if (!call.hints.is_blocking || inter_node_ || !context_.services.engine->idle()) return false;
  if (timer_.present_wait() < kShortWait && call.bytes() < kLongCall) return false;
  condition.sleep();
  return condition.is_met();
}

Progress HostBackend::poll(const TrackedCall& call, Poller poller) {
  const std::unique_lock lock(lock_, std::try_to_lock);
  if (!lock) return Progress::blocked;
  if (const Error* cause = failure()) throw Error(*cause);
  // This wait needs no deadline: the earlier collective has one.
  if (call.number != calls_done_ + 1) return Progress::blocked;
  if (inter_node_ && !may_call_mpi(poller)) return Progress::blocked;
  try {
    if (!runner_.busy()) {
      FlightRecorder::start(*call.record);
      runner_.start([&] { return start(call); });
    }
    if (WaitCondition* condition = runner_.awaited().condition;
        condition != nullptr && !is_met(*condition, call)) {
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
    if (progress != Progress::blocked || !point_to_point_->waits_for_a_peer(call, transfer)) {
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

Progress HostBackend::poll(const TrackedCall& call, WaitTimer& timer, Poller poller) {
  const std::unique_lock lock(lock_, std::try_to_lock);
  if (!lock) return Progress::blocked;
  if (const Error* cause = failure()) throw Error(*cause);
  if (!may_call_mpi(poller) && neighbors_->needs_mpi()) return Progress::blocked;
  if (call.record->is_queued()) FlightRecorder::start(*call.record);
  try {
    const Progress progress = neighbors_->poll(*call.neighbors);
    if (progress != Progress::blocked) {
      timer.end_wait();
    } else if (has_timed_out(timer, call, poller)) {
      report_timeout(call, neighbors_->missing_ranks());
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
  if (is_dropped_message && call.to == kNobody && call.neighbors == nullptr) {
    cancelled_balance_ += call.balance(members_.self, members_.size());
  } else {
    has_lost_other_calls_ = true;
  }
  if (is_dropped_message && failure() == nullptr) announce_cancellation(call, cause);
  set_failure(cause);
  watchdog_.recorder().give_up(*call.record);
  if (call.hints.is_blocking && is_pairwise(call.collective) && point_to_point_)
    take_back_or_exit(point_to_point_->direct().give_up(), cause);
  if (inter_node_ && inter_node_->must_finish()) {
    // Only the thread of that blocking call may finish it. Its next poll finds the failure.
    if (!call.hints.is_blocking || is_pairwise(call.collective)) return;
    finish_after_failure();
  }
  runner_.reset();
  if (on_node_) on_node_->channel.give_up(cause);
  if (inter_node_) abandon_messages(cause);
}

// See DirectBuffers.
void HostBackend::finish_after_failure() noexcept {
  try {
    for (Deadline stalled(kGracePeriod - timer_.present_wait()); runner_.can_resume();) {
      if (runner_.is_ready()) {
        runner_.resume();
        stalled = Deadline(kGracePeriod);
      } else if (stalled.limit() <= Seconds::zero() || stalled.expired()) {
        return;
      } else {
        std::this_thread::yield();
      }
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): the call has failed already.
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
void HostBackend::abandon_messages(const Error& cause) noexcept {
  context_.heap->keep_mapped();
  take_back_or_exit(inter_node_->give_up(on_node_ ? on_node_->memory : nullptr), cause);
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
void HostBackend::take_back_or_exit(const std::weak_ptr<const void>& held,
                                    const Error& cause) noexcept {
  for (Deadline deadline(kGracePeriod); !held.expired(); std::this_thread::yield()) {
    group_.channel->endpoint().reap();
    if (held.expired() || !deadline.expired()) continue;
    watchdog_.exit_at_once(
        suffixed(cause,
                 "a peer has stopped in mid-transfer, and MPI cannot give this rank's buffer "
                 "back, so the job must end"),
        /*may_call_mpi=*/true);
  }
}

std::optional<std::uint64_t> HostBackend::cancelled_receives() const {
  if (failure() == nullptr || has_lost_other_calls_) return std::nullopt;
  return cancelled_balance_;
}

// A peer on another node cannot see this rank's flag, and would wait until its deadline.
void HostBackend::announce_cancellation(const TrackedCall& call, const Error& cause) noexcept {
  if (!inter_node_) return;
  try {
    std::vector<int> peers;
    for (const int peer : {call.to, call.from}) {
      if (peer >= 0) peers.push_back(members_.ranks[peer]);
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
  const Error error = watchdog_.explain({ErrorCode::timeout, ""}, call.record->operation,
                                        group_.waits.scope().timeout.load(), RankSet::of(awaited));
  const std::string unexpected =
      call.from != kNobody ? point_to_point_->matching().describe_unexpected() : "";
  throw unexpected.empty() ? error : suffixed(error, unexpected);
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
