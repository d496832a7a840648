#include "core/access.hpp"
#include "core/views.hpp"
#include "kernels/host/kernels.hpp"
#include "kernels/launch.hpp"
#include "meshard/cast.hpp"

namespace meshard {
namespace {

constexpr std::string_view kCastInput = "input of a cast";
constexpr std::string_view kCastOutput = "output of a cast";

void check_cast(ConstView input, ConstView output) {
  detail::check_view(input, kCastInput);
  detail::check_view(output, kCastOutput);
  const auto is_float = [](DType dtype) {
    return is_castable_float(dtype) || detail::is_float8(dtype);
  };
  if (!is_float(input.dtype()) || !is_float(output.dtype()))
    detail::check_castable(input.dtype(), output.dtype());
  if (input.count() != output.count()) {
    detail::refuse("cast: the input holds {} elements, but the output {}", input.count(),
                   output.count());
  }
  if (detail::overlap(input, output) && !detail::identical(input, output)) {
    detail::refuse("cast: the input and the output overlap; give the output its own memory");
  }
  if (input.device() != output.device() && input.dtype() != output.dtype()) {
    detail::refuse(
        "cast: between the host and a GPU it only copies, so {} cannot become {}; cast on one side",
        name_of(input.dtype()), name_of(output.dtype()));
  }
}

void cast_on_a_gpu_now(ConstView input, View output) {
  if (input.count() == 0) return;
  const std::shared_ptr<detail::AnyDevice> gpu = input.device() == Device::cuda
                                                     ? detail::gpu_of(input, kCastInput)
                                                     : detail::gpu_of(output, kCastOutput);
  detail::DeviceStream& stream = gpu->caller_stream();
  stream.refuse_capture("cast");
  // A copy of pageable memory would wait for the stream inside CUDA, without a deadline.
  if (input.device() != output.device()) stream.synchronize();
  kernels::launcher_for(stream).cast(stream, input, output);
  stream.synchronize();
}

}  // namespace

void cast(ConstView input, View output, const CallOptions& options) {
  check_cast(input, output);
  const bool on_a_gpu = input.device() == Device::cuda || output.device() == Device::cuda;
  if (const auto& stream = detail::Access::pointer(options.stream)) {
    if (on_a_gpu != (stream->device() == Device::cuda)) {
      detail::refuse("cast: stream \"{}\" is a {} stream, but this is work for the {}",
                     stream->name(), name_of(stream->device()), on_a_gpu ? "GPU" : "host");
    }
    kernels::launcher_for(*stream).cast(*stream, input, output);
  } else if (on_a_gpu) {
    cast_on_a_gpu_now(input, output);
  } else {
    kernels::host::cast(input, output, kernels::host::stores_for(output.bytes()));
  }
}

}  // namespace meshard
