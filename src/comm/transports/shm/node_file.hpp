#pragma once

#include <cstdint>
#include <string>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/descriptors/topology.hpp"
#include "comm/transports/descriptor_passing.hpp"

namespace meshard::detail {

/// The one sparse file in which all shared memory of a context's node lies. Each rank of the node
/// owns an equal range of it. It is a memfd: it has no name, so a kill leaves nothing behind, and
/// the size of /dev/shm does not limit it.
struct NodeFile {
  FileDescriptor descriptor;  ///< Empty if this rank could not get the file.
  std::uint64_t bytes_per_rank = 0;
  std::string problem;  ///< Why this rank has no file.
};

/// Collective over the context. The first rank of each node makes the file, and passes its
/// descriptor to the others through Unix sockets. A failed system call sets `problem` and does not
/// throw, so that groups can fall back to MPI. A rank that is alone on its node gets no file.
NodeFile open_node_file(Bootstrap& everyone, const Topology& topology);

}  // namespace meshard::detail
