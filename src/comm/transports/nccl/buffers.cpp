#include "comm/transports/nccl/buffers.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/arithmetic.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kAllocatingOnGpus = "allocate on GPUs";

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

std::shared_ptr<Allocation> GpuBuffers::allocate(std::size_t count, DType dtype, bool symmetric) {
  device_.drain();
  drop_unused();
  std::shared_ptr<Allocation> memory;
  // One rank may be out of memory alone, and the others must not wait for it.
  bootstrap_.all_or_none(kAllocatingOnGpus,
                         [&] { memory = device_.allocate(kNcclMemory, count, dtype); });
  if (!symmetric || communicator_ == nullptr) return memory;

  const std::shared_ptr<Allocation> lease(
      memory.get(), [memory](Allocation* /*same*/) mutable { memory.reset(); });
  Registered& arena = registered_.emplace_back(memory, lease, ++registrations_);
  manager_.issue(*communicator_, "registering a buffer", [&] {
    return register_buffer(communicator_->handle, kind_, memory->view(),
                           &communicator_->new_registration);
  });
  arena.handle = communicator_->new_registration;
  return lease;
}

std::uint64_t GpuBuffers::place_of(ConstView view) const {
  for (const Registered& arena : registered_) {
    const View whole = arena.memory->view();
    if (!overlap(whole, view)) continue;
    return mix(mix(0, arena.number),
               static_cast<const std::byte*>(view.data()) - static_cast<std::byte*>(whole.data()));
  }
  return 0;
}

// Only those that all ranks have let go of, so that NCCL lays the next out alike on all.
void GpuBuffers::drop_unused() {
  constexpr int kVotes = 64;
  for (auto arena = registered_.begin(); arena != registered_.end();) {
    std::uint64_t unused = 0;
    int asked = 0;
    for (auto next = arena; next != registered_.end() && asked < kVotes; ++next, ++asked) {
      if (next->lease.expired()) unused |= std::uint64_t{1} << asked;
    }
    const std::vector<std::uint64_t> votes = bootstrap_.gather(kAllocatingOnGpus, unused);
    unused = std::accumulate(votes.begin(), votes.end(), unused, std::bit_and<>());
    for (; asked > 0; --asked, unused /= 2) {
      if (unused % 2 == 1) deregister(*arena);
      arena = unused % 2 == 1 ? registered_.erase(arena) : std::next(arena);
    }
  }
}

void GpuBuffers::deregister(const Registered& arena) {
  manager_.issue(*communicator_, "deregistering a buffer",
                 [&] { return deregister_buffer(communicator_->handle, kind_, arena.handle); });
}

void GpuBuffers::deregister_all() {
  for (; !registered_.empty(); registered_.pop_front()) deregister(registered_.front());
}

}  // namespace meshard::detail
