#include "comm/algorithms/host/host_backend.hpp"

#include "comm/api/runtime.hpp"
#include "comm/bootstrap/communicators.hpp"
#include "comm/transports/network/mpi_node_channel.hpp"
#include "comm/transports/shm/shm_node_channel.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kMakingAGroup = "making a group";

Neighbourhood find_neighbours(Runtime& runtime, const Members& members, Bootstrap& setup) {
  if (members.nodes.size() == 1) return {.members = members, .setup = setup, .comm = setup.comm()};
  setup.guard(kMakingAGroup);
  return {.members = members,
          .setup = setup,
          .comm = runtime.keep(split_by_node(setup.comm(), members))};
}

/// Each neighbour's shared memory: its part of the wire, and then its ends of the pipes.
std::vector<std::byte*> map_parts(Runtime& runtime, const Neighbourhood& group) {
  const Members& members = group.members;
  if (std::ssize(members.nodes) == members.size()) return {};
  const std::size_t chunk_bytes = runtime.settings().chunk_bytes;
  const std::size_t neighbours = members.neighbours().size();
  const Window* window = runtime.windows().make(
      group, neighbours == 1 ? 0
                             : ShmNodeChannel::part_bytes(chunk_bytes, neighbours) +
                                   PointToPoint::part_bytes(chunk_bytes, neighbours));
  if (members.self == 0 && neighbours > 1) {
    runtime.log().write(LogLevel::info, "{} on {} communicates inside a node through {}",
                        members.describe(), counted(members.nodes.size(), "node"),
                        window != nullptr ? "shared memory" : "MPI");
  }
  std::vector<std::byte*> parts;
  for (std::size_t index = 0; window != nullptr && index < neighbours; ++index) {
    parts.push_back(window->parts[members.neighbour_places[index]]);
  }
  return parts;
}

std::unique_ptr<NodeChannel> make_node_channel(const std::vector<std::byte*>& parts,
                                               const Neighbourhood& group,
                                               std::size_t chunk_bytes) {
  if (parts.empty()) return std::make_unique<MpiNodeChannel>(group.comm, chunk_bytes);
  return std::make_unique<ShmNodeChannel>(parts, group.members, chunk_bytes);
}

/// About a microsecond, in which a peer that is on time arrives. Leaving the routine and coming
/// back would add a third to a short call.
int spins_of(const Runtime& runtime) { return runtime.topology().has_a_core_each() ? 256 : 0; }

std::vector<std::byte*> after_node_channel(std::vector<std::byte*> parts, std::size_t chunk_bytes) {
  for (std::byte*& part : parts) part += ShmNodeChannel::part_bytes(chunk_bytes, parts.size());
  return parts;
}

}  // namespace

// An enqueued task stores a Call, and a blocking one a reference to it.
template <class StoredCall>
class HostBackend::CollectiveTask final : public Task {
 public:
  CollectiveTask(HostBackend& backend, StoredCall call)
      : backend_(&backend), call_(std::forward<StoredCall>(call)) {}

  Progress poll(Poller poller) override { return backend_->poll(call_, poller); }
  void cancel(const Error& cause) noexcept override { backend_->cancel(call_, cause); }

 private:
  HostBackend* backend_;
  StoredCall call_;
};

template <class StoredCall>
class HostBackend::PairwiseTask final : public Task {
 public:
  PairwiseTask(HostBackend& backend, const TrackedCall& call)
      : backend_(&backend), call_(call), timer_(backend.timeout_, backend.untimed_polls_) {
    backend.point_to_point_.enqueue(call, transfer_);
  }

  Progress poll(Poller poller) override { return backend_->poll(call_, transfer_, timer_, poller); }
  void cancel(const Error& cause) noexcept override { backend_->cancel(call_, cause); }

 private:
  HostBackend* backend_;
  StoredCall call_;
  PointToPoint::Transfer transfer_;
  WaitTimer timer_;
};

bool HostBackend::WaitTimer::is_over() {
  if (polls_ <= untimed_polls_) ++polls_;
  return polls_ > untimed_polls_ && deadline_.expired();
}

void HostBackend::WaitTimer::add_wait() {
  static_cast<void>(deadline_.expired());
  total_ += std::chrono::duration_cast<Clock::duration>(deadline_.waited());
  deadline_.restart();
}

HostBackend::HostBackend(Runtime& runtime, const Members& members, Bootstrap& setup)
    : members_(members),
      engine_(runtime.engine()),
      watchdog_(runtime.watchdog()),
      windows_(runtime.windows()),
      log_(runtime.log()),
      timeout_(runtime.settings().timeout),
      // Where ranks share cores, a single pause can be long.
      untimed_polls_(runtime.topology().has_a_core_each() ? 32 : 0),
      neighbourhood_(find_neighbours(runtime, members, setup)),
      pool_(neighbourhood_, runtime.windows(), runtime.host(), runtime.weak_from_this()),
      parts_(map_parts(runtime, neighbourhood_)),
      rounds_(make_node_channel(parts_, neighbourhood_, runtime.settings().chunk_bytes), members,
              spins_of(runtime)),
      zero_copy_(members, windows_, runtime.single_copy(), runtime.settings().chunk_bytes),
      node_(rounds_, members, zero_copy_),
      point_to_point_(members, after_node_channel(parts_, runtime.settings().chunk_bytes),
                      rounds_.channel(), zero_copy_, setup.comm(), runtime.settings().chunk_bytes,
                      spins_of(runtime)),
      mpi_from_any_thread_(runtime.mpi_from_any_thread()),
      needs_mpi_(members.nodes.size() > 1 || (parts_.empty() && members.size() > 1)),
      must_warn_of_no_overlap_(members.nodes.size() > 1 && !mpi_from_any_thread_ &&
                               runtime.topology().rank == 0 &&
                               runtime.settings().progress != ProgressMode::caller),
      timer_(timeout_, untimed_polls_) {
  set_shape({.ranks = members.size()});
  if (members.nodes.size() == 1) return;
  const std::vector<std::uint64_t> capacities =
      setup.gather(kMakingAGroup, rounds_.channel().capacity(NodeChannel::Pattern::broadcast));
  const Engine::ProgressGuard guard(engine_);
  inter_node_.emplace(rounds_, node_, members, setup.comm(), runtime.settings().chunk_bytes,
                      std::ranges::min(capacities), runtime.scratch());
  set_shape(
      {members.size(), static_cast<int>(members.nodes.size()), inter_node_->leader_tree_bytes()});
}

void HostBackend::warn_of_no_overlap() {
  must_warn_of_no_overlap_ = false;
  log_.write(LogLevel::warn,
             "enqueued calls between nodes do not overlap compute, because MPI was started without "
             "MPI_THREAD_MULTIPLE; ask MPI_Init_thread for it, or set MESHARD_PROGRESS=caller");
}

void HostBackend::launch(const TrackedCall& call, DeviceStream& stream) {
  HostStream& host = HostStream::of(stream);
  if (must_warn_of_no_overlap_ && !host.is_caller()) warn_of_no_overlap();
  if (is_pairwise(call.collective)) {
    host.is_caller() ? host.run(PairwiseTask<const TrackedCall&>(*this, call))
                     : host.submit(PairwiseTask<TrackedCall>(*this, call));
  } else {
    host.is_caller() ? host.run(CollectiveTask<const TrackedCall&>(*this, call))
                     : host.submit(CollectiveTask<TrackedCall>(*this, call));
  }
}

std::shared_ptr<Allocation> HostBackend::allocate(std::size_t count, DType dtype,
                                                  bool /*symmetric*/) {
  return pool_.allocate(count, dtype);
}

std::shared_ptr<Allocation> HostBackend::allocate_node_copy(std::size_t count, DType dtype) {
  return pool_.allocate_node_copy(count, dtype);
}

void HostBackend::prepare(SumOrder /*order*/) {
  if (!inter_node_) return;
  const Engine::ProgressGuard guard(engine_);
  inter_node_->expect_overlap();
}

void HostBackend::close(bool /*together*/) noexcept {
  rounds_.channel().close();
  point_to_point_.close();
  if (inter_node_) inter_node_->close();
}

Coroutine HostBackend::start(const TrackedCall& call) {
  const bool into_node_copy =
      call.collective == Collective::shared_gather && windows_.is_node_copy(call.output.data());
  const Algorithm algorithm = algorithm_for(call);
  return inter_node_ ? inter_node_->run(call, algorithm, into_node_copy)
                     : node_.run(call, algorithm, into_node_copy);
}

Progress HostBackend::poll(const TrackedCall& call, Poller poller) {
  if (const Error* cause = failure()) throw Error(*cause);
  // The call before this one has its own deadline.
  if (call.number != calls_done_ + 1) return Progress::blocked;
  if (needs_mpi_ && !may_call_mpi(poller)) return Progress::blocked;
  try {
    if (!runner_.busy()) {
      FlightRecorder::start(*call.record);
      runner_.start([&] { return start(call); });
    }
    if (WaitCondition* condition = runner_.awaited().condition;
        condition != nullptr && !condition->is_met()) {
      if (!has_run_out(timer_, call, poller)) return Progress::blocked;
      // Across nodes, a rank sees only a few of those that it waits for.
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
  if (const Error* cause = failure()) throw Error(*cause);
  if (!may_call_mpi(poller) && point_to_point_.needs_mpi(call)) return Progress::blocked;
  if (call.record->is_queued()) FlightRecorder::start(*call.record);
  try {
    const Progress progress = point_to_point_.poll(call, transfer);
    // The transfer before this one has its own deadline.
    if (progress != Progress::blocked || !transfer.waits_for_a_peer()) {
      timer.end_wait();
    } else if (has_run_out(timer, call, poller)) {
      report_timeout(call, point_to_point_.missing_ranks(call, transfer));
    }
    if (progress == Progress::done) watchdog_.recorder().finish(*call.record, timer.take_total());
    return progress;
  } catch (const Error& error) {
    report_failure(call, error, poller);
  }
}

// A call that is dropped leaves a gap in the order, so the whole group fails with it.
void HostBackend::cancel(const TrackedCall& call, const Error& cause) noexcept {
  set_failure(cause);
  runner_.reset();
  rounds_.channel().give_up();
  watchdog_.recorder().give_up(*call.record);
}

bool HostBackend::has_run_out(WaitTimer& timer, const TrackedCall& call, Poller poller) {
  // A thread that cannot ask where the ranks are leaves the timeout to the caller.
  if (timer.is_over()) return may_call_mpi(poller);
  watchdog_.check_refusals(call.record->operation, timer.present_wait(), may_call_mpi(poller));
  return false;
}

void HostBackend::report_timeout(const TrackedCall& call, const std::vector<int>& awaited) const {
  throw watchdog_.explain({ErrorCode::timeout, ""}, call.record->operation, timeout_,
                          RankSet::of(awaited));
}

void HostBackend::report_failure(const TrackedCall& call, const Error& error, Poller poller) const {
  throw watchdog_.with_record(prefixed(members_.describe(call, call.site),
                                       watchdog_.with_sources(error, may_call_mpi(poller))));
}

}  // namespace meshard::detail
