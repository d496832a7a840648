#pragma once

#include <mpi.h>

#include <vector>

#include "comm/bootstrap/group_channel.hpp"
#include "comm/descriptors/members.hpp"
#include "comm/transports/node_channel.hpp"
#include "core/shared_bytes.hpp"

namespace meshard::detail {

/// A NodeChannel over MPI, for a group that got no shared memory. In a round, each member sends one
/// message, a header and then the payload, to every other member of its node. MPI sees only the
/// channel's own buffers, so a call that is abandoned leaves MPI no pointer to the user's memory.
/// One thread at a time may use the channel.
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
  [[nodiscard]] std::size_t offset_of(int peer) const;
  [[nodiscard]] std::byte* outgoing(Pattern pattern, int peer);

  const GroupChannel& channel_;
  const std::vector<int>& node_members_;
  int self_;
  int size_;
  std::size_t capacity_;
  SharedBytes outgoing_;
  SharedBytes incoming_;
  std::vector<MPI_Request> requests_;  ///< A receive for each peer, and then a send for each.
};

}  // namespace meshard::detail
