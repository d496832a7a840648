#pragma once

#include <mpi.h>

#include <vector>

#include "comm/host/routine.hpp"
#include "comm/members.hpp"
#include "comm/mpi/traffic.hpp"

namespace meshard::detail {

/// MPI messages to and from members on other nodes, which a routine waits for together.
/// Their memory is never the user's, since MPI cannot give it back when a call is given up.
class Messages final : public Obstacle {
 public:
  /// It allocates nothing for up to `most` at a time.
  Messages(MPI_Comm comm, const Members& members, std::size_t most);

  // Empty ones are left out, on both sides.
  void send(ConstView data, int member, Tag tag, bool waits_for_receiver = false);
  void receive(View room, int member, Tag tag);

  [[nodiscard]] Until finished() { return Until(*this); }

  bool passed() override;
  std::vector<int> absent() override;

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
