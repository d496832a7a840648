#include "support/footprint.hpp"

#include <fmt/core.h>
#include <malloc.h>
#include <mpi.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>

namespace {

std::atomic<int> live_communicators = 0;

int count_made(int status, const MPI_Comm* made) {
  if (status == MPI_SUCCESS && *made != MPI_COMM_NULL) ++live_communicators;
  return status;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
int MPI_Comm_dup(MPI_Comm comm, MPI_Comm* made) {
  return count_made(PMPI_Comm_dup(comm, made), made);
}
int MPI_Comm_split(MPI_Comm comm, int color, int key, MPI_Comm* made) {
  return count_made(PMPI_Comm_split(comm, color, key, made), made);
}
int MPI_Comm_split_type(MPI_Comm comm, int type, int key, MPI_Info info, MPI_Comm* made) {
  return count_made(PMPI_Comm_split_type(comm, type, key, info, made), made);
}
int MPI_Comm_create_group(MPI_Comm comm, MPI_Group group, int tag, MPI_Comm* made) {
  return count_made(PMPI_Comm_create_group(comm, group, tag, made), made);
}
int MPI_Comm_free(MPI_Comm* comm) {
  --live_communicators;
  return PMPI_Comm_free(comm);
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

namespace meshard::test {

Footprint Footprint::now() {
  Footprint footprint{.communicators = live_communicators};
  const struct mallinfo2 heap = mallinfo2();
  footprint.heap_bytes = static_cast<std::int64_t>(heap.uordblks + heap.hblkhd);
  std::int64_t pages = 0;
  std::int64_t resident = 0;
  std::int64_t shared = 0;
  std::ifstream("/proc/self/statm") >> pages >> resident >> shared;
  footprint.address_bytes = pages * sysconf(_SC_PAGESIZE);
  footprint.resident_bytes = (resident - shared) * sysconf(_SC_PAGESIZE);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line); ++footprint.mappings) {
    if (line.find(" ---p ") == std::string::npos) continue;
    footprint.reserved_bytes += static_cast<std::int64_t>(
        std::stoull(line.substr(line.find('-') + 1), nullptr, 16) - std::stoull(line, nullptr, 16));
  }
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    ++footprint.descriptors;
    std::error_code closed_meanwhile;
    struct stat file{};
    if (read_symlink(entry.path(), closed_meanwhile).string().starts_with("/memfd:meshard") &&
        stat(entry.path().c_str(), &file) == 0) {
      footprint.shared_bytes += file.st_blocks * 512;
    }
  }
  return footprint;
}

std::ostream& operator<<(std::ostream& out, const Footprint& footprint) {
  const auto mib = [](std::int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); };
  return out << fmt::format(
             "heap {:.1f} MiB, resident {:.1f} MiB, shared on the node {:.1f} MiB, addresses "
             "{:.0f} MiB, {} mappings, {} descriptors, {} communicators",
             mib(footprint.heap_bytes), mib(footprint.resident_bytes), mib(footprint.shared_bytes),
             mib(footprint.address_bytes), footprint.mappings, footprint.descriptors,
             footprint.communicators);
}

}  // namespace meshard::test
