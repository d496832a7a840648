#include "device/host/host_device.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

/// Zeroed pages that only this process maps.
class PrivatePages final : public Allocation {
 public:
  PrivatePages(std::size_t count, DType dtype, std::size_t used)
      : bytes_(std::max<std::size_t>(count * size_of(dtype), 1)) {
    void* pages = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) {
      fail(ErrorCode::out_of_memory, "out of memory: cannot allocate {}", describe_bytes(bytes_));
    }
    const std::size_t used_bytes = used * size_of(dtype);
    // Only advice: kernels stream through this memory, and huge pages spare them TLB misses.
    madvise(pages, used_bytes, MADV_HUGEPAGE);
    // Touching the pages puts them on this rank's NUMA node, and keeps their page faults out of the
    // first training step.
    for (std::size_t at = 0; at < used_bytes; at += kPage)
      static_cast<volatile char*>(pages)[at] = 0;
    view_ = View(pages, count, dtype);
  }

  PrivatePages(const PrivatePages&) = delete;
  PrivatePages& operator=(const PrivatePages&) = delete;
  ~PrivatePages() override { munmap(view_.data(), bytes_); }

  [[nodiscard]] View view() const override { return view_; }

 private:
  std::size_t bytes_;
  View view_;
};

}  // namespace

std::shared_ptr<Allocation> HostDevice::allocate(std::size_t count, DType dtype) {
  return allocate_padded(count, dtype, count);
}

std::shared_ptr<Allocation> HostDevice::allocate_padded(std::size_t count, DType dtype,
                                                        std::size_t used) {
  return std::make_shared<PrivatePages>(count, dtype, used);
}

std::shared_ptr<DeviceStream> HostDevice::make_stream(const std::string& name,
                                                      Priority /*priority*/) {
  return std::make_shared<HostStream>(engine_, name, HostStream::Kind::queued);
}

std::shared_ptr<DeviceEvent> HostDevice::make_event() {
  return std::make_shared<HostEvent>(engine_);
}

bool HostDevice::owns(const DeviceStream& stream) const {
  return stream.device() == Device::host &&
         &static_cast<const HostStream&>(stream).engine() == engine_.get();
}

}  // namespace meshard::detail
