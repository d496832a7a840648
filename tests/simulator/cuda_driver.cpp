// The driver's calls for memory handles, which meshard looks up by name.

#include <cuda.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "simulator/memory.hpp"
#include "simulator/peer_memory.hpp"

namespace meshard::sim {
namespace {

// NOLINTBEGIN(performance-no-int-to-ptr): the driver passes addresses as numbers.
/// Of this process's memory, or else of a peer's.
struct Handle {
  Region* own;
  std::shared_ptr<SharedMemory> imported;
};

Handle& handle_of(CUmemGenericAllocationHandle number) {
  return *reinterpret_cast<Handle*>(number);
}
std::byte* address_of(CUdeviceptr number) { return reinterpret_cast<std::byte*>(number); }
// NOLINTEND(performance-no-int-to-ptr)

CUmemGenericAllocationHandle new_handle(Handle memory) {
  ++state().counts.memory_handles;
  return reinterpret_cast<CUmemGenericAllocationHandle>(new Handle(std::move(memory)));
}

template <class Body>
CUresult driver_call(std::string_view name, const Body& body) {
  const Locked locked;
  if (const int status = injected(name)) return static_cast<CUresult>(status);
  body();
  return CUDA_SUCCESS;
}

CUresult get_range(CUdeviceptr* base, std::size_t* bytes, CUdeviceptr address) {
  return driver_call("cuMemGetAddressRange", [&] {
    const Region& region = *region_of(address_of(address));
    *base = reinterpret_cast<CUdeviceptr>(region.address);
    *bytes = whole_granules(region.size);
  });
}

CUresult retain(CUmemGenericAllocationHandle* handle, void* address) {
  const Locked locked;
  Region& region = *region_of(address);
  if (region.kind != Kind::nccl) return CUDA_ERROR_INVALID_VALUE;
  return driver_call("cuMemRetainAllocationHandle",
                     [&] { *handle = new_handle({&region, nullptr}); });
}

CUresult release_handle(CUmemGenericAllocationHandle handle) {
  return driver_call("cuMemRelease", [&] {
    --state().counts.memory_handles;
    delete &handle_of(handle);
  });
}

CUresult share(void* descriptor, CUmemGenericAllocationHandle handle,
               CUmemAllocationHandleType /*type*/, unsigned long long /*flags*/) {
  return driver_call("cuMemExportToShareableHandle", [&] {
    Region& region = *handle_of(handle).own;
    if (!region.shared) {
      region.shared = std::make_shared<SharedMemory>(region.size);
      std::ranges::copy(std::exchange(region.bytes, {}), region.shared->data());
    }
    *static_cast<int*>(descriptor) = dup(region.shared->descriptor());
  });
}

CUresult open_shared(CUmemGenericAllocationHandle* handle, void* number,
                     CUmemAllocationHandleType /*type*/) {
  return driver_call("cuMemImportFromShareableHandle", [&] {
    const auto descriptor = static_cast<int>(reinterpret_cast<std::intptr_t>(number));
    struct stat file{};
    require(fstat(descriptor, &file) == 0, "a memory handle is no open file");
    *handle = new_handle({nullptr, std::make_shared<SharedMemory>(descriptor, file.st_size)});
  });
}

CUresult reserve(CUdeviceptr* start, std::size_t bytes, std::size_t /*alignment*/,
                 CUdeviceptr /*wanted*/, unsigned long long /*flags*/) {
  return driver_call("cuMemAddressReserve",
                     [&] { *start = reinterpret_cast<CUdeviceptr>(take_addresses(bytes)); });
}

CUresult unreserve(CUdeviceptr start, std::size_t bytes) {
  return driver_call("cuMemAddressFree", [&] {
    const auto mapped = regions().lower_bound(address_of(start));
    require(mapped == regions().end() || mapped->first >= address_of(start + bytes),
            "addresses were freed while they are mapped");
  });
}

CUresult map(CUdeviceptr address, std::size_t bytes, std::size_t /*offset*/,
             CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  return driver_call("cuMemMap", [&] {
    const std::shared_ptr<SharedMemory>& memory = handle_of(handle).imported;
    require(bytes == whole_granules(memory->size()), "a mapping is not of its memory's size");
    ++state().counts.peer_mappings;
    regions()[address_of(address)] = {.address = address_of(address),
                                      .size = memory->size(),
                                      .kind = Kind::peer,
                                      .gpu = kNoAccess,
                                      .shared = memory};
  });
}

CUresult unmap(CUdeviceptr address, std::size_t /*bytes*/) {
  return driver_call("cuMemUnmap", [&] { release(address_of(address), Kind::peer); });
}

CUresult set_access(CUdeviceptr address, std::size_t /*bytes*/, const CUmemAccessDesc* access,
                    std::size_t /*count*/) {
  return driver_call("cuMemSetAccess",
                     [&] { region_of(address_of(address))->gpu = access->location.id; });
}

/// The type comes from CUDA's header, so a signature that differs does not compile.
template <class Function>
void* entry(Function* function) {
  return reinterpret_cast<void*>(function);
}

void* entry_point(std::string_view name) {
  const std::map<std::string_view, void*> entries = {
      {"cuMemGetAddressRange", entry<decltype(cuMemGetAddressRange)>(get_range)},
      {"cuMemRetainAllocationHandle", entry<decltype(cuMemRetainAllocationHandle)>(retain)},
      {"cuMemRelease", entry<decltype(cuMemRelease)>(release_handle)},
      {"cuMemExportToShareableHandle", entry<decltype(cuMemExportToShareableHandle)>(share)},
      {"cuMemImportFromShareableHandle",
       entry<decltype(cuMemImportFromShareableHandle)>(open_shared)},
      {"cuMemAddressReserve", entry<decltype(cuMemAddressReserve)>(reserve)},
      {"cuMemAddressFree", entry<decltype(cuMemAddressFree)>(unreserve)},
      {"cuMemMap", entry<decltype(cuMemMap)>(map)},
      {"cuMemUnmap", entry<decltype(cuMemUnmap)>(unmap)},
      {"cuMemSetAccess", entry<decltype(cuMemSetAccess)>(set_access)}};
  return entries.at(name);
}

}  // namespace
}  // namespace meshard::sim

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*found*/) {
#else
cudaError_t cudaGetDriverEntryPoint(const char* name, void** address, unsigned long long /*flags*/,
                                    cudaDriverEntryPointQueryResult* /*found*/) {
#endif
  *address = meshard::sim::entry_point(name);
  return cudaSuccess;
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
