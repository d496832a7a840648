#pragma once

#include <mpi.h>

#include <cstddef>
#include <vector>

namespace meshard::test {

/// A communicator of any size that needs no other process. A rank that receives gets what it has
/// itself sent with that tag, as it would if every other rank did the same as this one. So the real
/// code of one rank runs to its end, and its messages can be counted. One may exist at a time.
class Mirror {
 public:
  struct Sent {
    int to;
    std::size_t bytes;
  };

  explicit Mirror(int size);
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  ~Mirror();

  [[nodiscard]] MPI_Comm comm() const { return comm_; }

  /// The MPI calls that follow are this rank's.
  static void act_as(int rank);

  /// The messages that a rank has sent since this was last called for it.
  static std::vector<Sent> take_sent(int rank);

 private:
  MPI_Comm comm_ = MPI_COMM_NULL;
};

/// How many messages this process has sent with MPI_Isend or MPI_Issend on real communicators.
std::size_t real_messages_sent();

}  // namespace meshard::test
