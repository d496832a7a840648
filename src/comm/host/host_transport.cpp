#include "comm/host/host_transport.hpp"

#include "comm/mpi/communicators.hpp"
#include "comm/mpi/mpi_wire.hpp"
#include "comm/runtime.hpp"
#include "comm/shm/shm_wire.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kMakingAGroup = "making a group";

Neighbourhood find_neighbours(Runtime& runtime, const Members& members, SetupChannel& setup) {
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
                             : ShmWire::part_bytes(chunk_bytes, neighbours) +
                                   Messenger::part_bytes(chunk_bytes, neighbours));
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

std::unique_ptr<Wire> make_wire(const std::vector<std::byte*>& parts, const Neighbourhood& group,
                                std::size_t chunk_bytes) {
  if (parts.empty()) return std::make_unique<MpiWire>(group.comm, chunk_bytes);
  return std::make_unique<ShmWire>(parts, group.members, chunk_bytes);
}

/// About a microsecond, in which a peer that is on time arrives. Leaving the routine and coming
/// back would add a third to a short call.
int spins_of(const Runtime& runtime) { return runtime.topology().has_a_core_each() ? 256 : 0; }

std::vector<std::byte*> after_the_wire(std::vector<std::byte*> parts, std::size_t chunk_bytes) {
  for (std::byte*& part : parts) part += ShmWire::part_bytes(chunk_bytes, parts.size());
  return parts;
}

}  // namespace

// An enqueued task stores a Call, and a blocking one a reference to it.
template <class StoredCall>
class HostTransport::CollectiveTask final : public Task {
 public:
  CollectiveTask(HostTransport& transport, StoredCall call)
      : transport_(&transport), call_(std::forward<StoredCall>(call)) {}

  Progress poll(Poller poller) override { return transport_->poll(call_, poller); }
  void cancel(const Error& cause) noexcept override { transport_->cancel(call_, cause); }

 private:
  HostTransport* transport_;
  StoredCall call_;
};

template <class StoredCall>
class HostTransport::PairwiseTask final : public Task {
 public:
  PairwiseTask(HostTransport& transport, const Call& call)
      : transport_(&transport),
        call_(call),
        patience_(transport.timeout_, transport.untimed_polls_) {
    transport.messenger_.enrol(call, transfer_);
  }

  Progress poll(Poller poller) override {
    return transport_->poll(call_, transfer_, patience_, poller);
  }
  void cancel(const Error& cause) noexcept override { transport_->cancel(call_, cause); }

 private:
  HostTransport* transport_;
  StoredCall call_;
  Messenger::Transfer transfer_;
  Patience patience_;
};

bool HostTransport::Patience::is_over() {
  if (polls_ <= untimed_polls_) ++polls_;
  return polls_ > untimed_polls_ && deadline_.expired();
}

void HostTransport::Patience::add_wait() {
  static_cast<void>(deadline_.expired());
  total_ += std::chrono::duration_cast<Clock::duration>(deadline_.waited());
  deadline_.restart();
}

HostTransport::HostTransport(Runtime& runtime, const Members& members, SetupChannel& setup)
    : members_(members),
      engine_(runtime.engine()),
      watch_(runtime.watch()),
      windows_(runtime.windows()),
      log_(runtime.log()),
      timeout_(runtime.settings().timeout),
      // Where ranks share cores, a single pause can be long.
      untimed_polls_(runtime.topology().has_a_core_each() ? 32 : 0),
      neighbourhood_(find_neighbours(runtime, members, setup)),
      pool_(neighbourhood_, runtime.windows(), runtime.host(), runtime.weak_from_this()),
      parts_(map_parts(runtime, neighbourhood_)),
      rounds_(make_wire(parts_, neighbourhood_, runtime.settings().chunk_bytes), members,
              spins_of(runtime)),
      loans_(members, windows_, runtime.single_copy(), runtime.settings().chunk_bytes),
      node_(rounds_, members, loans_),
      messenger_(members, after_the_wire(parts_, runtime.settings().chunk_bytes), rounds_.wire(),
                 loans_, setup.comm(), runtime.settings().chunk_bytes, spins_of(runtime)),
      mpi_from_any_thread_(runtime.mpi_from_any_thread()),
      needs_mpi_(members.nodes.size() > 1 || (parts_.empty() && members.size() > 1)),
      must_warn_of_no_overlap_(members.nodes.size() > 1 && !mpi_from_any_thread_ &&
                               runtime.topology().rank == 0 &&
                               runtime.settings().progress != ProgressMode::caller),
      patience_(timeout_, untimed_polls_) {
  if (members.nodes.size() == 1) return;
  const std::vector<std::uint64_t> capacities =
      setup.gather(kMakingAGroup, rounds_.wire().capacity(Wire::Pattern::broadcast));
  const Engine::Visit visit(engine_);
  across_.emplace(rounds_, node_, members, setup.comm(), runtime.settings().chunk_bytes,
                  std::ranges::min(capacities), runtime.scratch());
}

void HostTransport::warn_of_no_overlap() {
  must_warn_of_no_overlap_ = false;
  log_.write(LogLevel::warn,
             "enqueued calls between nodes do not overlap compute, because MPI was started without "
             "MPI_THREAD_MULTIPLE; ask MPI_Init_thread for it, or set MESHARD_PROGRESS=caller");
}

void HostTransport::launch(const Call& call, DeviceStream& stream) {
  HostStream& host = HostStream::of(stream);
  if (must_warn_of_no_overlap_ && !host.is_caller()) warn_of_no_overlap();
  if (is_pairwise(call.collective)) {
    host.is_caller() ? host.run(PairwiseTask<const Call&>(*this, call))
                     : host.submit(PairwiseTask<Call>(*this, call));
  } else {
    host.is_caller() ? host.run(CollectiveTask<const Call&>(*this, call))
                     : host.submit(CollectiveTask<Call>(*this, call));
  }
}

std::shared_ptr<Allocation> HostTransport::allocate(std::size_t count, DType dtype,
                                                    bool /*symmetric*/) {
  return pool_.allocate(count, dtype);
}

std::shared_ptr<Allocation> HostTransport::allocate_node_copy(std::size_t count, DType dtype) {
  return pool_.allocate_node_copy(count, dtype);
}

void HostTransport::prepare(SumOrder /*order*/) {
  if (!across_) return;
  const Engine::Visit visit(engine_);
  across_->expect_overlap();
}

void HostTransport::close(bool /*together*/) noexcept {
  rounds_.wire().close();
  messenger_.close();
  if (across_) across_->close();
}

Routine HostTransport::start(const Call& call) {
  const bool into_node_copy =
      call.collective == Collective::shared_gather && windows_.is_node_copy(call.output.data());
  return across_ ? across_->run(call, into_node_copy) : node_.run(call, into_node_copy);
}

Progress HostTransport::poll(const Call& call, Poller poller) {
  if (const Error* cause = failure()) throw Error(*cause);
  // The call before this one has its own deadline.
  if (call.number != calls_done_ + 1) return Progress::blocked;
  if (needs_mpi_ && !may_call_mpi(poller)) return Progress::blocked;
  try {
    if (!runner_.busy()) {
      Recorder::start(*call.record);
      runner_.start([&] { return start(call); });
    }
    if (Obstacle* obstacle = runner_.awaited().obstacle;
        obstacle != nullptr && !obstacle->passed()) {
      if (!has_run_out(patience_, call, poller)) return Progress::blocked;
      // Across nodes, a rank sees only a few of those that it waits for.
      report_timeout(call, across_ ? std::vector<int>() : obstacle->absent());
    }
    patience_.end_wait();
    if (!runner_.resume()) return Progress::advanced;
  } catch (const Error& error) {
    report_failure(call, error, poller);
  }
  ++calls_done_;
  watch_.recorder().finish(*call.record, patience_.take_total());
  return Progress::done;
}

Progress HostTransport::poll(const Call& call, Messenger::Transfer& transfer, Patience& patience,
                             Poller poller) {
  if (const Error* cause = failure()) throw Error(*cause);
  if (!may_call_mpi(poller) && messenger_.needs_mpi(call)) return Progress::blocked;
  if (call.record->is_queued()) Recorder::start(*call.record);
  try {
    const Progress progress = messenger_.poll(call, transfer);
    // The transfer before this one has its own deadline.
    if (progress != Progress::blocked || !transfer.waits_for_a_peer()) {
      patience.end_wait();
    } else if (has_run_out(patience, call, poller)) {
      report_timeout(call, messenger_.absent(call, transfer));
    }
    if (progress == Progress::done) watch_.recorder().finish(*call.record, patience.take_total());
    return progress;
  } catch (const Error& error) {
    report_failure(call, error, poller);
  }
}

// A call that is dropped leaves a gap in the order, so the whole group fails with it.
void HostTransport::cancel(const Call& call, const Error& cause) noexcept {
  set_failure(cause);
  runner_.reset();
  rounds_.wire().give_up();
  watch_.recorder().give_up(*call.record);
}

bool HostTransport::has_run_out(Patience& patience, const Call& call, Poller poller) {
  // A thread that cannot ask where the ranks are leaves the timeout to the caller.
  if (patience.is_over()) return may_call_mpi(poller);
  watch_.check_refusals(call.record->operation, patience.present_wait(), may_call_mpi(poller));
  return false;
}

void HostTransport::report_timeout(const Call& call, const std::vector<int>& awaited) const {
  throw watch_.explain({ErrorCode::timeout, ""}, call.record->operation, timeout_,
                       RankSet::of(awaited));
}

void HostTransport::report_failure(const Call& call, const Error& error, Poller poller) const {
  throw watch_.with_record(
      prefixed(members_.describe(call), watch_.with_sources(error, may_call_mpi(poller))));
}

}  // namespace meshard::detail
