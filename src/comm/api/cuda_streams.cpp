#include "comm/api/cuda_streams.hpp"

#include "comm/api/context_state.hpp"
#include "core/access.hpp"
#include "device/cuda/cuda_stream.hpp"
#include "meshard/cuda.hpp"

namespace meshard::cuda {

using detail::Access;

Stream wrap(const Context& context, cudaStream_t stream, const std::string& name) {
  detail::check_stream_name(name);
  auto& device =
      static_cast<detail::CudaDevice&>(Access::state(context).rank().device(Device::cuda));
  return Access::make<Stream>(device.wrap(stream, name));
}

cudaStream_t native(const Stream& stream) {
  if (stream.device() != Device::cuda) {
    detail::refuse("stream \"{}\" is a host stream, and has no cudaStream_t", stream.name());
  }
  return detail::CudaStream::of(Access::state(stream)).native();
}

}  // namespace meshard::cuda

namespace meshard::detail {

Stream wrap_cuda_stream(const Context& context, void* stream, const std::string& name) {
  return cuda::wrap(context, static_cast<cudaStream_t>(stream), name);
}

void* native_cuda_stream(const Stream& stream) { return cuda::native(stream); }

}  // namespace meshard::detail
