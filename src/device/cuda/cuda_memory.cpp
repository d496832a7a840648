#include "device/cuda/cuda_memory.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "core/text.hpp"
#include "core/views.hpp"
#include "device/cuda/check.hpp"

namespace meshard::detail {
namespace {

template <cudaError_t (*kTake)(void**, std::size_t)>
void* take_cuda_memory(std::size_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = kTake(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    take_error(status);
    return nullptr;
  }
  check_cuda(status, "allocating CUDA memory");
  return memory;
}

}  // namespace

const MemorySource kGpuMemory = {
    .take = take_cuda_memory<cudaMalloc>,
    .give_back = [](void* memory) { static_cast<void>(cudaFree(memory)); },
    .place = Device::cuda};

const MemorySource kPinnedMemory = {
    .take = take_cuda_memory<cudaMallocHost>,
    .give_back = [](void* memory) { static_cast<void>(cudaFreeHost(memory)); },
    .place = Device::host};

class CudaMemory::Lease final : public Allocation {
 public:
  explicit Lease(View view) : view_(view) {}

  [[nodiscard]] View view() const override {
    if (ended_) {
      fail(ErrorCode::misuse, "a buffer was used after its context ended, or after MPI_Finalize");
    }
    return view_;
  }

  void end() { ended_ = true; }

 private:
  View view_;
  bool ended_ = false;
};

std::shared_ptr<void> CudaMemory::keep_until_idle(std::shared_ptr<void> object) {
  auto user = std::make_shared<char>();
  kept_.push_back({std::move(object), user});
  return user;
}

void CudaMemory::free_unused() {
  kept_.remove_if([](const Kept& each) { return each.user.expired(); });
  entries_.remove_if([](const Entry& entry) {
    const bool unused = entry.lease.expired();
    if (unused) entry.source->give_back(entry.data);
    return unused;
  });
}

std::shared_ptr<Allocation> CudaMemory::allocate(const MemorySource& source, std::size_t count,
                                                 DType dtype) {
  free_unused();
  const std::size_t bytes = std::max<std::size_t>(count * size_of(dtype), 1);
  void* data = source.take(bytes);
  if (data == nullptr) {
    fail(ErrorCode::out_of_memory, "out of {} memory: cannot allocate {}",
         source.place == Device::cuda ? "GPU" : "pinned", describe_bytes(bytes));
  }
  auto lease = std::make_shared<Lease>(View(data, count, dtype, source.place));
  entries_.push_back({.data = data, .bytes = bytes, .source = &source, .lease = lease});
  if (source.place == Device::host) {
    std::memset(data, 0, bytes);
  } else {
    // Non-blocking streams would not wait for the zeros.
    check_cuda(cudaMemsetAsync(data, 0, bytes, cudaStreamLegacy), "cudaMemsetAsync");
    check_cuda(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  }
  return lease;
}

const CudaMemory::Entry* CudaMemory::entry_at(const void* address) const {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return overlap({entry.data, entry.bytes, DType::u8}, {address, 1, DType::u8});
  });
  return found != entries_.end() ? &*found : nullptr;
}

bool CudaMemory::holds(const void* address) const { return entry_at(address) != nullptr; }

std::shared_ptr<Allocation> CudaMemory::allocation_at(const void* address) const {
  const Entry* entry = entry_at(address);
  return entry != nullptr ? entry->lease.lock() : nullptr;
}

void CudaMemory::close(bool free) noexcept {
  static auto* const never_freed = new (std::nothrow) std::list<Kept>();
  static std::mutex mutex;
  if (!free && never_freed != nullptr) {
    const std::lock_guard lock(mutex);
    never_freed->splice(never_freed->end(), kept_);
  }
  kept_.clear();
  for (const Entry& entry : entries_) {
    if (const std::shared_ptr<Lease> lease = entry.lease.lock()) lease->end();
    if (free) entry.source->give_back(entry.data);
  }
  entries_.clear();
}

}  // namespace meshard::detail
