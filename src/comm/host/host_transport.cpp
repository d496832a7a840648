#include "comm/host/host_transport.hpp"

#include "comm/mpi/communicators.hpp"
#include "comm/mpi/mpi_wire.hpp"
#include "comm/runtime.hpp"
#include "comm/shm/shm_wire.hpp"

namespace meshard::detail {
namespace {

Neighbourhood find_neighbours(Runtime& runtime, const Members& members, SetupChannel& setup) {
  if (members.nodes.size() == 1) return {.members = members, .setup = setup, .comm = setup.comm()};
  setup.guard("making a group");
  return {.members = members,
          .setup = setup,
          .comm = runtime.keep(split_by_node(setup.comm(), members))};
}

std::unique_ptr<Wire> make_wire(Runtime& runtime, const Neighbourhood& group) {
  const Members& members = group.members;
  const std::size_t chunk_bytes = runtime.settings().chunk_bytes;
  const Window* window = nullptr;
  if (members.nodes.size() == 1 && members.size() > 1) {
    window = runtime.windows().make(group, ShmWire::part_bytes(chunk_bytes, members.size()));
  }
  if (members.self == 0 && members.size() > 1) {
    runtime.log().write(LogLevel::info, "{} communicates through {}", members.describe(),
                        window != nullptr ? "shared memory" : "MPI");
  }
  if (window != nullptr) return std::make_unique<ShmWire>(*window, members, chunk_bytes);
  return std::make_unique<MpiWire>(group.setup.comm(), members, chunk_bytes,
                                   runtime.mpi_from_any_thread());
}

}  // namespace

class HostTransport::CallTask final : public Task {
 public:
  CallTask(HostTransport& transport, const Call& call) : transport_(&transport), call_(call) {}

  Progress poll(Poller poller) override { return transport_->poll(call_, poller); }
  void cancel(const Error& cause) noexcept override { transport_->cancel(cause); }

 private:
  HostTransport* transport_;
  Call call_;
};

HostTransport::HostTransport(Runtime& runtime, const Members& members, SetupChannel& setup)
    : members_(members),
      neighbourhood_(find_neighbours(runtime, members, setup)),
      pool_(neighbourhood_, runtime.windows(), runtime.host(), runtime.weak_from_this()),
      rounds_(make_wire(runtime, neighbourhood_), members, runtime.windows(),
              runtime.settings().timeout),
      algorithms_(rounds_, members, runtime.windows()) {}

void HostTransport::launch(const Call& call, DeviceStream& stream) {
  HostStream::of(stream).submit(CallTask(*this, call));
}

std::shared_ptr<Allocation> HostTransport::allocate(std::size_t count, DType dtype,
                                                    bool /*symmetric*/) {
  return pool_.allocate(count, dtype);
}

std::shared_ptr<Allocation> HostTransport::allocate_node_copy(std::size_t count, DType dtype) {
  return pool_.allocate_node_copy(count, dtype);
}

void HostTransport::close(bool /*together*/) noexcept { rounds_.wire().close(); }

Progress HostTransport::poll(const Call& call, Poller poller) {
  if (const Error* cause = failure()) throw Error(*cause);
  // The call before this one has its own deadline.
  if (call.number != calls_done_ + 1) return Progress::blocked;
  try {
    if (!runner_.busy()) runner_.start([&] { return algorithms_.run(call); });
    if (!rounds_.poll(poller)) return Progress::blocked;
    if (!runner_.resume()) return Progress::advanced;
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", members_.describe(call), error.what());
  }
  ++calls_done_;
  return Progress::done;
}

// A call that is dropped leaves a gap in the order, so the whole group fails with it.
void HostTransport::cancel(const Error& cause) noexcept {
  set_failure(cause);
  runner_.reset();
  rounds_.wire().give_up();
}

}  // namespace meshard::detail
