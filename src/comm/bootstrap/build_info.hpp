#pragma once

#include <mpi.h>

#include <array>
#include <cstring>
#include <string>
#include <vector>

// The libraries that this build runs on. Neither function needs MPI to be running.

namespace meshard::detail {

/// The MPI library's name and version, as in "Open MPI v4.1.4".
inline std::string mpi_library() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  return {text.data(), std::strcspn(text.data(), ",\n")};
}

/// One line with the versions of CUDA and NCCL, and then one for each GPU, or one that says why
/// there is no GPU.
std::vector<std::string> describe_gpus();

}  // namespace meshard::detail
