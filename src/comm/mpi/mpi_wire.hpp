#pragma once

#include <mpi.h>

#include <vector>

#include "comm/members.hpp"
#include "comm/wire.hpp"

namespace meshard::detail {

/// Rounds as MPI messages between all pairs of members, each a note and then the data.
/// MPI sees only this wire's own memory, so a call that is given up leaves no pointer to the
/// user's.
class MpiWire final : public Wire {
 public:
  MpiWire(MPI_Comm comm, const Members& members, std::size_t chunk_bytes, bool any_thread);

  [[nodiscard]] std::size_t capacity(Pattern /*pattern*/) const override { return capacity_; }
  [[nodiscard]] bool shares_memory() const override { return false; }
  [[nodiscard]] std::byte* outbox(Pattern pattern, int peer) override;
  void post(const Note& note, Pattern pattern, std::size_t bytes) override;
  bool poll() override;
  [[nodiscard]] bool allows(Poller poller) const override;
  [[nodiscard]] const Note& note_from(int peer) const override;
  [[nodiscard]] const std::byte* inbox(Pattern pattern, int peer) const override;
  [[nodiscard]] std::vector<int> absent() override;
  void close() noexcept override;

 private:
  [[nodiscard]] std::size_t offset_of(int member) const;
  [[nodiscard]] std::byte* outgoing(Pattern pattern, int peer);
  void start_round();

  MPI_Comm comm_;
  int self_;
  int size_;
  bool any_thread_;
  std::size_t capacity_;
  std::vector<std::byte> outgoing_;
  std::vector<std::byte> incoming_;
  std::vector<MPI_Request> requests_;  ///< By member: its receive, then its send.

  Note note_;
  Pattern pattern_ = Pattern::broadcast;
  std::size_t bytes_ = 0;
  bool started_ = false;
};

}  // namespace meshard::detail
