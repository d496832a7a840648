#pragma once

#include <optional>

#include "comm/host/across_nodes.hpp"
#include "comm/host/messenger.hpp"
#include "comm/shm/pool.hpp"
#include "comm/transport.hpp"

namespace meshard::detail {

class Runtime;

/// A group's calls on the CPU, as tasks on host streams. Its collectives run one at a time, in the
/// order of their numbers.
class HostTransport final : public Transport {
 public:
  /// Collective.
  HostTransport(Runtime& runtime, const Members& members, SetupChannel& setup);

  void launch(const Call& call, DeviceStream& stream) override;
  std::shared_ptr<Allocation> allocate(std::size_t count, DType dtype, bool symmetric) override;
  std::shared_ptr<Allocation> allocate_node_copy(std::size_t count, DType dtype) override;
  void prepare(SumOrder order) override;
  void compare_calls() override { rounds_.catch_up(); }
  void close(bool together) noexcept override;

 private:
  template <class StoredCall>
  class CollectiveTask;
  template <class StoredCall>
  class PairwiseTask;

  /// A deadline that starts after a few polls, since a short wait has no time for the clock.
  struct Patience {
    explicit Patience(Seconds limit) : deadline(limit) {}

    [[nodiscard]] bool is_over(int relays);
    void restart() { polls = 0; }

    Deadline deadline;
    int polls = 0;
  };

  Progress poll(const Call& call, Poller poller);
  Progress poll(const Call& call, Messenger::Transfer& transfer, Patience& patience, Poller poller);
  Routine start(const Call& call);
  void cancel(const Error& cause) noexcept;
  [[noreturn]] void report_timeout(const Call& call, const std::vector<int>& absent,
                                   int relays) const;

  const Members& members_;
  Engine& engine_;
  const Windows& windows_;
  Seconds timeout_;
  Neighbourhood neighbourhood_;
  Pool pool_;
  std::vector<std::byte*> parts_;  ///< By neighbour; empty without shared memory.
  Rounds rounds_;
  Loans loans_;
  NodeCollectives node_;
  std::optional<AcrossNodes> across_;
  Messenger messenger_;
  bool mpi_from_any_thread_;
  bool needs_mpi_;
  Patience patience_;
  Runner runner_;
  std::uint64_t calls_done_ = 0;
};

}  // namespace meshard::detail
