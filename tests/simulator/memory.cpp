#include "simulator/memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <map>

#include "core/arithmetic.hpp"
#include "simulator/peer_memory.hpp"
#include "simulator/streams.hpp"

namespace meshard::sim {
namespace {

constexpr std::size_t kAddresses = std::size_t{1} << 38;
constexpr std::size_t kLargest = std::size_t{1} << 33;
constexpr std::size_t kPageBytes = 4096;

std::byte* first_address = nullptr;
struct sigaction fault_action_before;

bool is_gpu_address(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  return first_address != nullptr && byte >= first_address && byte < first_address + kAddresses;
}

void on_fault(int /*signal*/, siginfo_t* fault, void* /*context*/) {
  if (is_gpu_address(fault->si_addr)) {
    constexpr std::string_view kText = "GPU simulator: the host touched GPU memory\n";
    std::ignore = write(STDERR_FILENO, kText.data(), kText.size());
    std::abort();
  }
  sigaction(SIGSEGV, &fault_action_before, nullptr);
}

struct AddressSpace {
  AddressSpace() {
    first_address = static_cast<std::byte*>(
        mmap(nullptr, kAddresses, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    require(first_address != MAP_FAILED, "there is no room for the GPU's addresses");
    struct sigaction action{};
    action.sa_sigaction = on_fault;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &action, &fault_action_before);
  }

  std::map<const std::byte*, Region> regions;
  std::size_t used = 0;
};

}  // namespace

std::map<const std::byte*, Region>& regions() { return immortal<AddressSpace>().regions; }

std::size_t whole_granules(std::size_t bytes) { return detail::round_up(bytes, 4 * kPageBytes); }

std::byte* take_addresses(std::size_t bytes) {
  std::size_t& used = immortal<AddressSpace>().used;
  return first_address + std::exchange(used, used + (((bytes / kPageBytes) + 2) * kPageBytes));
}

void* allocate(std::size_t bytes, Kind kind) {
  refuse_beside_nccl("an allocation");
  auto& space = immortal<AddressSpace>();
  if (bytes > kLargest || space.used + bytes > kAddresses / 2) return nullptr;
  Region region{.size = bytes, .kind = kind, .gpu = current_gpu()};
  if (state().machine.computes || kind == Kind::pinned) region.bytes.assign(bytes, kPoison);
  // cudaMalloc promises no more than 256.
  region.address = kind == Kind::pinned ? region.bytes.data()
                                        : take_addresses(bytes) + (kind == Kind::gpu ? 256 : 0);
  ++state().counts.allocations;
  ++state().counts.live_allocations;
  if (kind != Kind::pinned) state().counts.allocated_bytes += bytes;
  std::byte* address = region.address;
  space.regions.emplace(address, std::move(region));
  return address;
}

void release(void* address, Kind kind) {
  refuse_beside_nccl("freeing memory");
  const Region* region = region_of(address);
  if (!require(region != nullptr && region->address == address && region->kind == kind,
               "memory was freed twice, or by the wrong call")) {
    return;
  }
  require(region->registrations == 0, "memory was freed while it is registered");
  for (const Region::Access& access : region->accesses) {
    if (!require(host_knows(access.by), "memory was freed under {}", access.by.name)) return;
  }
  --(kind == Kind::peer ? state().counts.peer_mappings : state().counts.live_allocations);
  if (kind == Kind::gpu || kind == Kind::nccl) state().counts.allocated_bytes -= region->size;
  regions().erase(region->address);
}

Region* region_of(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  auto after = regions().upper_bound(byte);
  if (after == regions().begin()) return nullptr;
  Region& region = (--after)->second;
  return byte < region.address + region.size ? &region : nullptr;
}

std::byte* bytes_at(const void* address) {
  auto* byte = static_cast<std::byte*>(const_cast<void*>(address));
  Region* region = region_of(address);
  if (region == nullptr) return byte;
  return (region->shared ? region->shared->data() : region->bytes.data()) +
         (byte - region->address);
}

bool is_pinned_and_idle(const void* address, std::size_t bytes) {
  const Region* region = region_of(address);
  if (region == nullptr || region->kind != Kind::pinned) return false;
  const std::size_t begin = static_cast<const std::byte*>(address) - region->address;
  return std::ranges::none_of(region->accesses, [&](const Region::Access& access) {
    return access.begin < begin + bytes && begin < access.end && !host_knows(access.by);
  });
}

std::vector<Footprint> unrolled(const std::vector<Footprint>& footprints) {
  std::vector<Footprint> runs;
  for (const auto& [begin, bytes, writes, rows, terms] : footprints) {
    for (std::size_t run = 0; bytes > 0 && run < terms.times * rows.times; ++run) {
      const std::size_t offset = (run / rows.times * terms.pitch) + (run % rows.times * rows.pitch);
      runs.push_back({static_cast<const std::byte*>(begin) + offset, bytes, writes});
    }
  }
  return runs;
}

void note_access(const Launch& work, const Footprint& footprint) {
  if (footprint.bytes == 0) return;
  Region* region = region_of(footprint.begin);
  if (!require(region != nullptr, "{} was given memory that is freed, or not the GPU's",
               work.name)) {
    return;
  }
  const std::size_t begin = static_cast<const std::byte*>(footprint.begin) - region->address;
  const std::size_t end = begin + footprint.bytes;
  require(region->gpu != kNoAccess, "{} was given a mapping without access", work.name);
  require(end <= region->size, "{} passes the end of an allocation", work.name);
  std::erase_if(region->accesses, [&](const Region::Access& old) {
    const bool ordered = work.follows(old.by);
    if (old.begin < end && begin < old.end && (old.writes || footprint.writes)) {
      require(ordered, "a race: {} on stream {} {} what {} on stream {} {}, in no order", work.name,
              work.stream, footprint.writes ? "writes" : "reads", old.by.name, old.by.stream,
              old.writes ? "writes" : "reads");
    }
    // Whatever would conflict with the old access then conflicts with the new one.
    const bool covered = begin <= old.begin && old.end <= end && (footprint.writes || !old.writes);
    return (ordered && covered) || host_knows(old.by);
  });
  region->accesses.push_back({.by = work, .begin = begin, .end = end, .writes = footprint.writes});
}

}  // namespace meshard::sim
