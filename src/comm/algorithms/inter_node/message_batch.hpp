#pragma once

#include <mpi.h>

#include <vector>

#include "comm/algorithms/coroutine.hpp"
#include "meshard/view.hpp"

#include "comm/bootstrap/group_channel.hpp"
#include "comm/transports/network/limits.hpp"

namespace meshard::detail {

/// MPI messages to and from members on other nodes, which a routine waits for together.
/// Their memory is never the user's, since MPI cannot give it back when a call is given up.
class MessageBatch final : public WaitCondition {
 public:
  /// It allocates nothing for up to `most` at a time.
  MessageBatch(const GroupChannel& channel, std::size_t most);

  // Empty ones are left out, on both sides.
  void send(ConstView data, int member, Traffic kind, bool waits_for_receiver = false);
  void receive(View room, int member, Traffic kind);

  [[nodiscard]] Awaiter finished() { return Awaiter(*this); }

  bool is_met() override;
  std::vector<int> missing_ranks() override;

  /// For a call that was given up. MPI keeps `memory`, in which the messages lie, until it is done
  /// with it.
  void abandon(const std::shared_ptr<const void>& memory) noexcept;

 private:
  struct Peer {
    int member;
    bool sends;
  };

  const GroupChannel& channel_;
  std::vector<MPI_Request> requests_;
  std::vector<Peer> peers_;  ///< By request.
};

}  // namespace meshard::detail
