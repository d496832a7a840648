#include "comm/transports/nccl/buffers.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kAllocatingOnGpus = "allocate on GPUs";

constexpr MemorySource kNcclMemory = {
    .take = [](std::size_t bytes) -> void* {
      void* memory = nullptr;
      // NCCL has no error code for running out of memory, which is by far the likeliest cause.
      if (ncclMemAlloc(&memory, whole_pages(bytes)) == ncclSuccess) return memory;
      static_cast<void>(cudaGetLastError());
      return nullptr;
    },
    .give_back = [](void* memory) { ncclMemFree(memory); },
    .place = Device::cuda};

}  // namespace

std::shared_ptr<Allocation> GpuBuffers::allocate(Bootstrap& setup, std::size_t count, DType dtype,
                                                 bool symmetric) {
  device_.drain();
  drop_unused(setup);
  std::shared_ptr<Allocation> memory;
  // One rank may be out of memory alone, and the others must not wait for it.
  setup.all_or_none(kAllocatingOnGpus,
                    [&] { memory = device_.allocate(kNcclMemory, count, dtype); });
  if (!symmetric || communicator_ == nullptr) return memory;

  const std::shared_ptr<Allocation> user_pointer(
      memory.get(), [memory](Allocation* /*same*/) mutable { memory.reset(); });
  const std::lock_guard lock(device_.launch_order().mutex);
  Registered& buffer = registered_.emplace_back(memory, user_pointer, ++registrations_);
  manager_.issue(*communicator_, "registering a buffer",
                 [&, whole = memory->view()](ncclComm_t comm) {
                   return register_buffer(comm, kind_, whole, &communicator_->new_registration);
                 });
  buffer.handle = communicator_->new_registration;
  return user_pointer;
}

std::uint64_t GpuBuffers::slice_hash(ConstView view) const {
  for (const Registered& buffer : registered_) {
    const View whole = buffer.memory->view();
    if (!overlap(whole, view)) continue;
    return mix(mix(0, buffer.number),
               static_cast<const std::byte*>(view.data()) - static_cast<std::byte*>(whole.data()));
  }
  return 0;
}

std::shared_ptr<Allocation> GpuBuffers::symmetric_buffer_of(ConstView view) const {
  for (const Registered& buffer : registered_) {
    if (overlap(buffer.memory->view(), view)) return buffer.user_pointer.lock();
  }
  return nullptr;
}

// Frees only the buffers that all ranks have dropped, so that NCCL gives the next buffer the same
// offset on all ranks.
void GpuBuffers::drop_unused(Bootstrap& setup) {
  if (registered_.empty()) return;
  std::vector<std::uint64_t> is_unused;
  for (const Registered& buffer : registered_)
    is_unused.push_back(buffer.user_pointer.expired() ? 1 : 0);
  is_unused = setup.all_reduce_min(kAllocatingOnGpus, is_unused);
  if (std::ranges::count(is_unused, 1) == 0) return;
  {
    const std::lock_guard lock(device_.launch_order().mutex);
    auto buffer = registered_.begin();
    for (const std::uint64_t on_all_ranks : is_unused) {
      if (on_all_ranks == 1) deregister(*buffer);
      buffer = on_all_ranks == 1 ? registered_.erase(buffer) : std::next(buffer);
    }
  }
  // The GPU gets a buffer's memory back only when no peer has it mapped.
  device_.free_unused();
  setup.barrier(kAllocatingOnGpus);
}

std::size_t GpuBuffers::live_symmetric_buffers() const {
  return std::ranges::count_if(
      registered_, [](const Registered& buffer) { return !buffer.user_pointer.expired(); });
}

void GpuBuffers::deregister(const Registered& buffer) {
  manager_.issue(*communicator_, "deregistering a buffer",
                 [&](ncclComm_t comm) { return deregister_buffer(comm, kind_, buffer.handle); });
}

void GpuBuffers::deregister_all() {
  for (; !registered_.empty(); registered_.pop_front()) deregister(registered_.front());
}

}  // namespace meshard::detail
