#pragma once

#include <mpi.h>

#include <vector>

#include "comm/algorithms/host/coroutine.hpp"
#include "comm/descriptors/members.hpp"
#include "comm/transports/network/limits.hpp"

namespace meshard::detail {

/// MPI messages to and from members on other nodes, which a routine waits for together.
/// Their memory is never the user's, since MPI cannot give it back when a call is given up.
class MessageBatch final : public WaitCondition {
 public:
  /// It allocates nothing for up to `most` at a time.
  MessageBatch(MPI_Comm comm, const Members& members, std::size_t most);

  // Empty ones are left out, on both sides.
  void send(ConstView data, int member, Tag tag, bool waits_for_receiver = false);
  void receive(View room, int member, Tag tag);

  [[nodiscard]] Awaiter finished() { return Awaiter(*this); }

  bool is_met() override;
  std::vector<int> missing_ranks() override;

  void close() noexcept;

 private:
  struct Peer {
    int member;
    bool sends;
  };

  MPI_Comm comm_;
  const Members& members_;
  std::vector<MPI_Request> requests_;
  std::vector<Peer> peers_;  ///< By request.
};

}  // namespace meshard::detail
