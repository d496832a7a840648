#pragma once

#include "comm/host/algorithms.hpp"
#include "comm/host/rounds.hpp"
#include "comm/host/routine.hpp"
#include "comm/shm/pool.hpp"
#include "comm/transport.hpp"

namespace meshard::detail {

class Runtime;

/// A group's collectives on the CPU. Its calls run one at a time, in the order of their numbers,
/// as tasks on host streams: over shared memory on one node, and over MPI otherwise.
class HostTransport final : public Transport {
 public:
  /// Collective.
  HostTransport(Runtime& runtime, const Members& members, SetupChannel& setup);

  void launch(const Call& call, DeviceStream& stream) override;
  std::shared_ptr<Allocation> allocate(std::size_t count, DType dtype, bool symmetric) override;
  std::shared_ptr<Allocation> allocate_node_copy(std::size_t count, DType dtype) override;
  void close(bool together) noexcept override;

 private:
  class CallTask;

  Progress poll(const Call& call, Poller poller);
  void cancel(const Error& cause) noexcept;

  const Members& members_;
  Neighbourhood neighbourhood_;
  Pool pool_;
  Rounds rounds_;
  Algorithms algorithms_;
  Runner runner_;
  std::uint64_t calls_done_ = 0;
};

}  // namespace meshard::detail
