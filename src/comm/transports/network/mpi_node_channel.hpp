#pragma once

#include <mpi.h>

#include <vector>

#include "comm/bootstrap/group_channel.hpp"
#include "comm/descriptors/members.hpp"
#include "comm/transports/node_channel.hpp"
#include "core/shared_bytes.hpp"

namespace meshard::detail {

/// Rounds as MPI messages between all pairs of neighbours, each a note and then the data: for a
/// node without shared memory to spare. MPI sees only this wire's own memory, so a call that is
/// given up leaves no pointer to the user's.
class MpiNodeChannel final : public NodeChannel {
 public:
  MpiNodeChannel(const GroupChannel& channel, const Members& members, std::size_t chunk_bytes);
  ~MpiNodeChannel() override;

  [[nodiscard]] std::size_t capacity(Pattern /*pattern*/) const override { return capacity_; }
  [[nodiscard]] bool shares_memory() const override { return false; }
  [[nodiscard]] int lead() const override { return 0; }
  [[nodiscard]] std::byte* outbox(Pattern pattern, int peer, std::size_t bytes) override;
  void post(const MessageHeader& header, Pattern pattern) override;
  [[nodiscard]] const MessageHeader* header_from(int peer, std::uint64_t round) override;
  [[nodiscard]] const std::byte* inbox(Pattern pattern, int peer) const override;

 private:
  [[nodiscard]] std::size_t offset_of(int neighbour) const;
  [[nodiscard]] std::byte* outgoing(Pattern pattern, int peer);

  const GroupChannel& channel_;
  const std::vector<int>& neighbours_;
  int self_;
  int size_;
  std::size_t capacity_;
  SharedBytes outgoing_;
  SharedBytes incoming_;
  std::vector<MPI_Request> requests_;  ///< By neighbour: its receive, then its send.
};

}  // namespace meshard::detail
