#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/descriptors/topology.hpp"

namespace meshard::detail {

class FileDescriptor {
 public:
  explicit FileDescriptor(int number = -1) : number_(number) {}
  FileDescriptor(FileDescriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileDescriptor();

  explicit operator bool() const { return number_ >= 0; }
  [[nodiscard]] int get() const { return number_; }

 private:
  int number_;
};

/// The one sparse file in which all shared memory of a context's node lies. Each rank of the node
/// owns an equal range of it. It is a memfd: it has no name, so a kill leaves nothing behind, and
/// the size of /dev/shm does not limit it.
struct NodeFile {
  FileDescriptor descriptor;  ///< Empty if this rank could not get the file.
  std::uint64_t bytes_per_rank = 0;
  std::string problem;  ///< Why it could not.
};

/// Collective over the context. The first rank of each node makes the file, and passes its
/// descriptor to the others through Unix sockets. A failure is not thrown, so that the ranks can
/// fall back.
NodeFile open_node_file(Bootstrap& everyone, const Topology& topology);

}  // namespace meshard::detail
