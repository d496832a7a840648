#include "comm/transports/gpu_peers/address_range.hpp"

#include <cuda.h>

#include <memory>

#include "device/cuda/check.hpp"

namespace meshard::detail {
namespace {

/// A function of the driver's. It is looked up, so that programs start on machines without one.
template <class Function>
class DriverFunction {
 public:
  explicit DriverFunction(const char* name) : name_(name) {
    void* address = nullptr;
#if CUDART_VERSION >= 12050
    check_cuda(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault), name);
#else
    check_cuda(cudaGetDriverEntryPoint(name, &address, cudaEnableDefault), name);
#endif
    if (address == nullptr) fail(ErrorCode::cuda, "the NVIDIA driver lacks {}", name);
    unchecked = reinterpret_cast<Function*>(address);
  }

  template <class... Arguments>
  void operator()(Arguments... arguments) const {
    if (const CUresult status = unchecked(arguments...); status != CUDA_SUCCESS)
      fail(ErrorCode::cuda, "{} failed with CUDA's error {}", name_, static_cast<int>(status));
  }

  Function* unchecked = nullptr;

 private:
  const char* name_;
};

struct Driver {
  DriverFunction<decltype(cuMemGetAddressRange)> get_range{"cuMemGetAddressRange"};
  DriverFunction<decltype(cuMemRetainAllocationHandle)> retain{"cuMemRetainAllocationHandle"};
  DriverFunction<decltype(cuMemRelease)> release{"cuMemRelease"};
  DriverFunction<decltype(cuMemExportToShareableHandle)> share{"cuMemExportToShareableHandle"};
  DriverFunction<decltype(cuMemImportFromShareableHandle)> open{"cuMemImportFromShareableHandle"};
  DriverFunction<decltype(cuMemAddressReserve)> reserve{"cuMemAddressReserve"};
  DriverFunction<decltype(cuMemAddressFree)> unreserve{"cuMemAddressFree"};
  DriverFunction<decltype(cuMemMap)> map{"cuMemMap"};
  DriverFunction<decltype(cuMemUnmap)> unmap{"cuMemUnmap"};
  DriverFunction<decltype(cuMemSetAccess)> set_access{"cuMemSetAccess"};
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

/// Releases a handle at the end of a scope.
auto releasing(CUmemGenericAllocationHandle& handle) {
  const auto release = [](const CUmemGenericAllocationHandle* held) {
    driver().release.unchecked(*held);
  };
  return std::unique_ptr<CUmemGenericAllocationHandle, decltype(release)>(&handle, release);
}

CUdeviceptr as_number(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

}  // namespace

ExportedMemory export_memory(void* start) {
  CUdeviceptr base = 0;
  std::size_t bytes = 0;
  driver().get_range(&base, &bytes, as_number(start));
  CUmemGenericAllocationHandle handle = 0;
  driver().retain(&handle, start);
  const auto held = releasing(handle);
  int descriptor = -1;
  driver().share(&descriptor, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0U);
  return {FileDescriptor(descriptor), bytes};
}

// NOLINTBEGIN(performance-no-int-to-ptr): the driver passes addresses as numbers, and the reverse.
AddressRange::AddressRange(std::size_t places, std::size_t bytes_each)
    : pitch_(bytes_each), is_mapped_(places) {
  CUdeviceptr start = 0;
  driver().reserve(&start, places * pitch_, 0U, 0U, 0U);
  start_ = reinterpret_cast<std::byte*>(start);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has looked the functions up.
AddressRange::~AddressRange() {
  for (std::size_t place = 0; place < is_mapped_.size(); ++place) {
    if (is_mapped_[place]) driver().unmap.unchecked(as_number(start_ + (place * pitch_)), pitch_);
  }
  driver().unreserve.unchecked(as_number(start_), is_mapped_.size() * pitch_);
}

void AddressRange::map(std::size_t place, const FileDescriptor& exported, int gpu) {
  CUmemGenericAllocationHandle handle = 0;
  driver().open(&handle, reinterpret_cast<void*>(std::intptr_t{exported.get()}),
                CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  const auto held = releasing(handle);
  const CUdeviceptr address = as_number(start_ + (place * pitch_));
  driver().map(address, pitch_, 0U, handle, 0U);
  is_mapped_[place] = true;
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = gpu;
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  driver().set_access(address, pitch_, &access, 1U);
}
// NOLINTEND(performance-no-int-to-ptr)

}  // namespace meshard::detail
