#include "comm/transports/shm/single_copy.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <system_error>

#include "core/fail.hpp"

namespace meshard::detail {
namespace {

/// Returns 0, or the value of errno.
int read_process(int process, std::uint64_t address, void* target, std::size_t bytes) {
  for (std::size_t done = 0; done < bytes;) {
    const iovec here{static_cast<std::byte*>(target) + done, bytes - done};
    // NOLINTNEXTLINE(performance-no-int-to-ptr): an address in another process.
    const iovec there{reinterpret_cast<void*>(address + done), bytes - done};
    const ssize_t moved = process_vm_readv(process, &here, 1, &there, 1, 0);
    if (moved <= 0) return moved < 0 ? errno : EFAULT;
    done += moved;
  }
  return 0;
}

}  // namespace

void SingleCopy::probe(Bootstrap& everyone, const Topology& topology, bool wanted, const Log& log) {
  constexpr std::string_view kWhat = "trying process_vm_readv";
  if (!everyone.all(kWhat, wanted)) return;
  // If ranks run in separate PID namespaces, a peer's process id may name another process here.
  // Reading a random token proves that it is the right one.
  token_ = std::random_device()();
  const std::vector<std::uint64_t> processes = everyone.all_gather(kWhat, getpid());
  const std::vector<std::uint64_t> addresses =
      everyone.all_gather(kWhat, reinterpret_cast<std::uintptr_t>(&token_));
  const std::vector<std::uint64_t> tokens = everyone.all_gather(kWhat, token_);

  int error_number = 0;
  for (std::size_t rank = 0; rank < processes.size(); ++rank) {
    if (topology.node_of[rank] != topology.node_of[topology.rank]) continue;
    processes_.push_back(static_cast<int>(processes[rank]));
    if (error_number != 0 || static_cast<int>(rank) == topology.rank) continue;
    std::uint64_t token = 0;
    error_number = read_process(processes_.back(), addresses[rank], &token, sizeof(token));
    if (error_number == 0 && token != tokens[rank]) error_number = ESRCH;
  }
  const std::string problem = everyone.first_text(
      kWhat, error_number == 0
                 ? ""
                 : fmt::format("rank {} may not use process_vm_readv ({})", topology.rank,
                               std::generic_category().message(error_number)));
  works_ = problem.empty();
  if (!works_ && topology.rank == 0) {
    log.write(LogLevel::warn,
              "{}, so all take a slower path for large buffers that are not from Group::allocate; "
              "MESHARD_SINGLE_COPY=off skips this test",
              problem);
  }
}

void SingleCopy::read(int local_rank, std::uint64_t address, void* target,
                      std::size_t bytes) const {
  if (const int error_number = read_process(processes_[local_rank], address, target, bytes)) {
    fail(ErrorCode::peer_failed,
         "reading a peer's buffer with process_vm_readv failed: {}; if that rank is alive and its "
         "buffer is valid, set MESHARD_SINGLE_COPY=off",
         std::generic_category().message(error_number));
  }
}

}  // namespace meshard::detail
