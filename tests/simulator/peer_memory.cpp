#include "simulator/peer_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <set>
#include <thread>

namespace meshard::sim {
namespace {

/// By process: the number of its latest release that is known.
using Releases = std::map<pid_t, std::uint64_t>;

struct Acquisition {
  Launch kernel;
  Releases releases;
};

struct Process {
  std::set<const SharedMemory*> memories;
  std::uint64_t releases = 0;
  std::deque<Acquisition> acquisitions;
  Releases long_ago;  ///< Of acquisitions that are no longer kept. All work counts as behind them.
};

constexpr std::size_t kAcquisitionsKept = 64;

Process& process() { return immortal<Process>(); }

bool has_acquired(const Launch& work, pid_t peer, std::uint64_t release) {
  const auto covers = [&](const Releases& known) {
    return known.contains(peer) && known.at(peer) >= release;
  };
  return covers(process().long_ago) ||
         std::ranges::any_of(process().acquisitions, [&](const Acquisition& each) {
           return work.follows(each.kernel) && covers(each.releases);
         });
}

}  // namespace

struct alignas(4096) SharedMemory::Header {
  struct Access {
    pid_t by;
    int stream;
    std::uint32_t tick;
    bool writes;
    std::uint64_t release;  ///< 0 until there is one behind it.
    std::size_t begin;
    std::size_t end;
    std::array<char, 24> name;

    [[nodiscard]] bool is_before(const Launch& work) const {
      return stream < std::ssize(work.clock) && work.clock[stream] >= tick;
    }
  };

  void lock() {
    while (is_locked.test_and_set()) std::this_thread::yield();
  }
  void unlock() { is_locked.clear(); }

  std::span<Access> logged() { return std::span(log).first(std::min(accesses, log.size())); }

  std::atomic_flag is_locked;
  bool is_unchecked;
  std::size_t size;
  std::size_t accesses;
  std::array<Access, 256> log;  ///< A ring.
  std::array<std::pair<pid_t, std::uint64_t>, 64> releases;
};

SharedMemory::SharedMemory(std::size_t bytes)
    : descriptor_(memfd_create("meshard-simulator", MFD_CLOEXEC)),
      file_bytes_(sizeof(Header) + bytes),
      header_(static_cast<Header*>(
          mmap(nullptr, file_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0))) {
  require(header_ != MAP_FAILED && ftruncate(descriptor_, static_cast<off_t>(file_bytes_)) == 0,
          "there is no room for shared GPU memory");
  header_->size = bytes;
  process().memories.insert(this);
}

SharedMemory::SharedMemory(int descriptor, std::size_t file_bytes)
    : descriptor_(-1),
      file_bytes_(file_bytes),
      header_(static_cast<Header*>(
          mmap(nullptr, file_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0))) {
  require(header_ != MAP_FAILED, "a peer's GPU memory cannot be mapped");
  process().memories.insert(this);
}

SharedMemory::~SharedMemory() {
  process().memories.erase(this);
  munmap(header_, file_bytes_);
  if (descriptor_ >= 0) close(descriptor_);
}

std::size_t SharedMemory::size() const { return header_->size; }
std::byte* SharedMemory::data() const { return reinterpret_cast<std::byte*>(header_ + 1); }

void SharedMemory::note_access(const Launch& work, std::size_t begin, std::size_t end,
                               bool writes) const {
  const pid_t self = getpid();
  std::string finding;
  {
    const std::lock_guard lock(*header_);
    if (header_->is_unchecked || state().machine.mismatch != Mismatch::finding) return;
    for (const Header::Access& old : header_->logged()) {
      if (old.by == self || old.begin >= end || begin >= old.end || !(old.writes || writes) ||
          (old.release != 0 && has_acquired(work, old.by, old.release))) {
        continue;
      }
      finding = fmt::format(
          "a race between GPUs: {} {} what a peer's {} {}, with no barrier between", work.name,
          writes ? "writes" : "reads", old.name.data(), old.writes ? "writes" : "reads");
    }
    Header::Access& own = header_->log.at(header_->accesses++ % header_->log.size());
    own = {self, work.stream, work.clock[work.stream], writes, 0, begin, end, {}};
    work.name.copy(own.name.data(), own.name.size() - 1);
  }
  if (!finding.empty()) report(finding);
}

void SharedMemory::release(const Launch& kernel) const {
  const pid_t self = getpid();
  static std::pair<int, std::uint32_t> last_kernel;
  const std::pair id(kernel.stream, kernel.clock[kernel.stream]);
  if (std::exchange(last_kernel, id) != id) {
    ++process().releases;
    for (const SharedMemory* memory : process().memories) {
      const std::lock_guard lock(*memory->header_);
      for (Header::Access& access : memory->header_->logged()) {
        if (access.by == self && access.release == 0 && access.is_before(kernel))
          access.release = process().releases;
      }
    }
  }
  const std::lock_guard lock(*header_);
  *std::ranges::find_if(header_->releases, [&](const auto& each) {
    return each.first == self || each.first == 0;
  }) = {self, process().releases};
}

void SharedMemory::acquire(const Launch& kernel) const {
  std::deque<Acquisition>& kept = process().acquisitions;
  const std::lock_guard lock(*header_);
  kept.push_back({kernel, {header_->releases.begin(), header_->releases.end()}});
  if (kept.size() <= kAcquisitionsKept) return;
  for (const auto& [peer, release] : kept.front().releases)
    process().long_ago[peer] = std::max(process().long_ago[peer], release);
  kept.pop_front();
}

void SharedMemory::stop_checking() {
  for (const SharedMemory* memory : process().memories) {
    const std::lock_guard lock(*memory->header_);
    memory->header_->is_unchecked = true;
  }
}

}  // namespace meshard::sim
