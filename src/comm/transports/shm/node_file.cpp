#include "comm/transports/shm/node_file.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <bit>
#include <optional>

#include "core/machine.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kSharingMemory = "sharing memory";

void make_file(NodeFile& file, int ranks) {
  // SharedHeap's arenas double in size, so this leaves room for a buffer as large as the machine's
  // memory.
  std::uint64_t bytes = 4 * std::bit_ceil(physical_memory());
  // A file beyond `ulimit -f` would end the process with SIGXFSZ.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0)
    bytes = std::min<std::uint64_t>(bytes, std::bit_floor(limit.rlim_cur / ranks));
  FileDescriptor made(memfd_create("meshard", MFD_CLOEXEC));
  check_system_call(static_cast<bool>(made), "memfd_create");
  check_system_call(ftruncate(made.get(), static_cast<off_t>(bytes * ranks)) == 0, "ftruncate");
  file.descriptor = std::move(made);
  file.bytes_per_rank = bytes;
}

}  // namespace

NodeFile open_node_file(Bootstrap& everyone, const Topology& topology) {
  NodeFile file;
  const auto attempt = [&](const auto& step) {
    try {
      if (topology.local_size > 1 && file.problem.empty()) step();
    } catch (const std::exception& error) {
      file = {.descriptor = FileDescriptor(), .problem = error.what()};
    }
  };
  const bool is_first = topology.local_rank_of[topology.rank] == 0;
  std::optional<DescriptorInbox> inbox;
  attempt([&] {
    if (is_first) {
      make_file(file, topology.local_size);
    } else {
      inbox.emplace();
    }
  });
  const DescriptorInbox::Address own = inbox ? inbox->address() : DescriptorInbox::Address();
  const std::vector<std::uint64_t> names = everyone.all_gather(kSharingMemory, own.name);
  const std::vector<std::uint64_t> secrets = everyone.all_gather(kSharingMemory, own.secret);
  for (std::size_t rank = 0; is_first && rank < names.size(); ++rank) {
    if (names[rank] == 0 || topology.node_of[rank] != topology.node_of[topology.rank]) continue;
    attempt([&] {
      DescriptorInbox::send({names[rank], secrets[rank]}, file.descriptor, file.bytes_per_rank);
    });
  }
  everyone.barrier(kSharingMemory);
  attempt([&] {
    if (!inbox) return;
    DescriptorInbox::Message message = inbox->receive();
    file.descriptor = std::move(message.descriptor);
    file.bytes_per_rank = message.number;
  });
  return file;
}

}  // namespace meshard::detail
