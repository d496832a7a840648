#include "comm/transports/shm/arena_map.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {

ArenaMap::ArenaMap(NodeFile file, int own_local_rank, int local_size)
    : file_(std::move(file)),
      own_local_rank_(own_local_rank),
      arenas_(arena_of(file_.bytes_per_rank)),
      entries_(static_cast<std::size_t>(local_size) * arenas_) {}

bool ArenaMap::map(int local_rank, int arena) {
  if (!file_.descriptor) fail(ErrorCode::out_of_memory, "{}", file_.problem);
  if (arena >= arenas_)
    fail(ErrorCode::out_of_memory,
         "the machine's memory, or the limit on a file's size (ulimit -f), is too small");
  if (entry(local_rank, arena).base != nullptr) return false;
  void* const base = mmap(nullptr, bytes_of(arena), PROT_READ | PROT_WRITE, MAP_SHARED,
                          file_.descriptor.get(), file_offset(local_rank, start_of(arena)));
  if (base == MAP_FAILED) {
    fail(ErrorCode::out_of_memory,
         "mapping {} failed: {}; is the address space limited (ulimit -v)?",
         describe_bytes(bytes_of(arena)), std::strerror(errno));
  }
  // A core dump would otherwise hold the buffers of the whole node.
  if (local_rank != own_local_rank_) madvise(base, bytes_of(arena), MADV_DONTDUMP);
  entry(local_rank, arena).base = static_cast<std::byte*>(base);
  return true;
}

void ArenaMap::unmap(int local_rank, int arena) noexcept {
  if (std::byte* const base = entry(local_rank, arena).base.exchange(nullptr))
    munmap(base, bytes_of(arena));
}

void ArenaMap::close() noexcept {
  for (int index = 0; index < std::ssize(entries_); ++index)
    unmap(index / arenas_, index % arenas_);
  file_.descriptor = FileDescriptor();
}

bool ArenaMap::all_can_read(int arena, const std::vector<int>& local_ranks) const {
  return std::ranges::all_of(
      local_ranks, [&](int local_rank) { return entry(local_rank, arena).reads_own.load(); });
}

int ArenaMap::find_arena(int local_rank, const void* pointer) const {
  int arena = 0;
  for (; arena < arenas_; ++arena) {
    const auto base = reinterpret_cast<std::uintptr_t>(entry(local_rank, arena).base.load());
    if (base != 0 && reinterpret_cast<std::uintptr_t>(pointer) - base < bytes_of(arena)) break;
  }
  return arena;
}

Location ArenaMap::locate(ConstView view, const std::vector<int>& readers) const {
  const int arena = find_arena(own_local_rank_, view.data());
  if (arena == arenas_ || !all_can_read(arena, readers)) return {};
  const auto inside = static_cast<std::uint64_t>(static_cast<const std::byte*>(view.data()) -
                                                 entry(own_local_rank_, arena).base);
  if (view.bytes() > bytes_of(arena) - inside) return {};
  return {Location::Kind::shared, start_of(arena) + inside};
}

void ArenaMap::discard(int local_rank, std::uint64_t offset, std::uint64_t bytes) const noexcept {
  if (fallocate(file_.descriptor.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                file_offset(local_rank, offset), static_cast<off_t>(bytes)) != 0) {
    // Some sandboxes cannot punch holes. The next buffer there must still start as zeros.
    if (entry(local_rank, arena_of(offset)).base != nullptr)
      std::memset(address(local_rank, offset), 0, bytes);
  }
}

std::size_t page_bytes() {
  static const auto bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

void populate(std::byte* begin, std::size_t bytes) {
  if (bytes == 0) return;
#ifdef MADV_POPULATE_WRITE
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(begin) % page_bytes();
  int status = 0;
  do {
    status = madvise(begin - lead, lead + bytes, MADV_POPULATE_WRITE);
  } while (status != 0 && errno == EINTR);
  if (status == 0) return;
  // Linux before 5.14 does not know the advice.
  if (errno != EINVAL)
    fail(ErrorCode::out_of_memory, "the system has no {} for shared memory", describe_bytes(bytes));
#endif
  // A read is enough to allocate a page of shared memory, and unlike a write it cannot overwrite a
  // peer's data.
  for (std::size_t at = 0; at < bytes; at += kPage) {
    [[maybe_unused]] const std::byte read = static_cast<volatile const std::byte*>(begin)[at];
  }
}

}  // namespace meshard::detail
