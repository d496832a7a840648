#pragma once

#include <deque>
#include <vector>

#include "comm/mpi/mpi_pipe.hpp"
#include "comm/shm/loans.hpp"
#include "comm/shm/shm_pipe.hpp"
#include "device/host/task.hpp"

namespace meshard::detail {

/// A group's sends and receives. They wait only for the one before them between the same two ranks
/// and in the same direction, not for the group's collectives.
class Messenger {
 public:
  /// How far one send or receive has come.
  struct Leg {
    std::uint32_t ticket = 0;
    bool over = true;
    bool all_posted = false;
    Pipe* pipe = nullptr;
    std::size_t done = 0;
    Location lent{};
    CopyChoice::Trial trial{};

    [[nodiscard]] bool has_its_turn() const { return !over && pipe != nullptr; }
  };

  struct Transfer {
    Leg send;
    Leg receive;

    [[nodiscard]] bool waits_for_a_peer() const {
      return send.has_its_turn() || receive.has_its_turn();
    }
  };

  /// The size of each neighbour's part of the shared memory.
  static std::size_t part_bytes(std::size_t chunk_bytes, std::size_t neighbours);

  /// `parts` is by neighbour, or empty for a node without shared memory. `wire` knows who gave up.
  Messenger(const Members& members, const std::vector<std::byte*>& parts, const Wire& wire,
            const Loans& loans, MPI_Comm comm, std::size_t chunk_bytes, int spins);

  /// Gives the call its place in the order of issue.
  void enrol(const Call& call, Transfer& transfer);

  [[nodiscard]] bool needs_mpi(const Call& call) const;

  /// Does a bounded piece of the work.
  Progress poll(const Call& call, Transfer& transfer);

  /// The context ranks that it waits for.
  [[nodiscard]] std::vector<int> absent(const Call& call, const Transfer& transfer) const;

  void close() noexcept;

 private:
  struct Queue {
    std::uint32_t enrolled = 0;
    std::uint32_t finished = 0;
  };

  [[nodiscard]] bool shares_memory_with(int member) const;
  bool open(Leg& leg, const Queue& queue, int member, std::size_t messages_expected);
  void finish(Leg& leg, Queue& queue, int member);
  bool advance_send(const Call& call, Leg& leg);
  bool post_next(const Call& call, Leg& leg);
  bool advance_receive(const Call& call, Leg& leg, bool may_spin);
  static bool keep_to_itself(const Call& call, Transfer& transfer);
  void check_peer(int member) const;

  const Members& members_;
  const Wire& wire_;
  const Loans& loans_;
  MPI_Comm comm_;
  std::size_t mpi_capacity_;
  int spins_;
  std::array<CopyChoice, 2> choices_;  ///< For sends, and for exchanges.
  std::deque<ShmPipe> shm_pipes_;      ///< By neighbour.
  std::deque<MpiPipe> mpi_pipes_;      ///< As many as were ever in use at once.
  std::vector<MpiPipe*> idle_pipes_;
  std::vector<Queue> sends_;  ///< By member.
  std::vector<Queue> receives_;
  std::vector<FlowControl> flows_;
};

}  // namespace meshard::detail
