#include "comm/nccl/arenas.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/arithmetic.hpp"

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
// So that a program that was built with these still starts with an older library.
#pragma weak ncclCommWindowRegister
#pragma weak ncclCommWindowDeregister
#endif

namespace meshard::detail {
namespace {

constexpr std::string_view kAllocatingOnGpus = "allocate on GPUs";

// Windows come in whole pages.
std::size_t whole_pages(std::size_t bytes) {
  return round_up(std::max<std::size_t>(bytes, 1), kPage);
}

constexpr MemorySource kNcclMemory = {
    .take = [](std::size_t bytes) -> void* {
      void* memory = nullptr;
      // NCCL has no code for a lack of memory, which is by far the likeliest cause.
      if (ncclMemAlloc(&memory, whole_pages(bytes)) == ncclSuccess) return memory;
      static_cast<void>(cudaGetLastError());
      return nullptr;
    },
    .give_back = [](void* memory) { ncclMemFree(memory); },
    .place = Device::cuda};

}  // namespace

std::shared_ptr<Allocation> Arenas::allocate(std::size_t count, DType dtype, bool symmetric) {
  device_.drain();
  drop_unused();
  std::shared_ptr<Allocation> memory;
  // One rank may be out of memory alone, and the others must not wait for it.
  setup_.all_or_none(kAllocatingOnGpus,
                     [&] { memory = device_.allocate(kNcclMemory, count, dtype); });
  if (!symmetric || communicator_ == nullptr) return memory;

  const std::shared_ptr<Allocation> lease(
      memory.get(), [memory](Allocation* /*same*/) mutable { memory.reset(); });
  Registered& arena = registered_.emplace_back(memory, lease);
  fleet_.issue(*communicator_, "registering a buffer", [&] { return start_registering(arena); });
  return lease;
}

// Only those that all ranks have let go of, so that NCCL lays the next out alike on all.
void Arenas::drop_unused() {
  constexpr int kVotes = 64;
  for (auto arena = registered_.begin(); arena != registered_.end();) {
    std::uint64_t unused = 0;
    int asked = 0;
    for (auto next = arena; next != registered_.end() && asked < kVotes; ++next, ++asked) {
      if (next->lease.expired()) unused |= std::uint64_t{1} << asked;
    }
    const std::vector<std::uint64_t> votes = setup_.gather(kAllocatingOnGpus, unused);
    unused = std::accumulate(votes.begin(), votes.end(), unused, std::bit_and<>());
    for (; asked > 0; --asked, unused /= 2) {
      if (unused % 2 == 1) deregister(*arena);
      arena = unused % 2 == 1 ? registered_.erase(arena) : std::next(arena);
    }
  }
}

ncclResult_t Arenas::start_registering(Registered& arena) const {
  const View view = arena.memory->view();
  const std::size_t bytes = whole_pages(view.bytes());
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
  if (nccl_version() >= NCCL_VERSION(2, 27, 0)) {
    return ncclCommWindowRegister(communicator_->handle, view.data(), bytes, &arena.window,
                                  NCCL_WIN_COLL_SYMMETRIC);
  }
#endif
  return ncclCommRegister(communicator_->handle, view.data(), bytes, &arena.handle);
}

void Arenas::deregister(const Registered& arena) {
  fleet_.issue(*communicator_, "deregistering a buffer", [&] {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
    if (arena.window != nullptr) {
      return ncclCommWindowDeregister(communicator_->handle, arena.window);
    }
#endif
    // NCCL gives no handle where it has not registered.
    return arena.handle == nullptr ? ncclSuccess
                                   : ncclCommDeregister(communicator_->handle, arena.handle);
  });
}

void Arenas::deregister_all() {
  for (; !registered_.empty(); registered_.pop_front()) deregister(registered_.front());
}

}  // namespace meshard::detail
