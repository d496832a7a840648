#include "device/cuda/cuda_stream.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/launch.hpp"

namespace meshard::kernels {
namespace {

/// A stream with its GPU current.
struct InUse {
  explicit InUse(detail::DeviceStream& stream)
      : device(detail::CudaStream::of(stream).owner()),
        current(device.use()),
        native(detail::CudaStream::of(stream).native()) {}

  detail::CudaDevice& device;
  detail::OnGpu current;
  cudaStream_t native;
};

class CudaLauncher final : public Launcher {
 public:
  void cast(Stream& stream, ConstView input, View output) const override {
    const InUse use(stream);
    use.device.check_place(input, "input of a cast");
    use.device.check_place(output, "output of a cast");
    if (input.device() == output.device()) {
      cuda::cast(use.native, input, output);
    } else if (input.count() > 0) {
      detail::check_cuda(cudaMemcpyAsync(output.data(), input.data(), input.bytes(),
                                         cudaMemcpyDefault, use.native),
                         "cudaMemcpyAsync");
    }
  }

  void zero(Stream& stream, View output) const override {
    if (output.count() == 0) return;
    detail::check_cuda(cudaMemsetAsync(output.data(), 0, output.bytes(), InUse(stream).native),
                       "cudaMemsetAsync");
  }

  void copy_boxes(Stream& stream, ConstView input, View output, const BoxTable& table,
                  std::size_t round) const override {
    cuda::copy_boxes(InUse(stream).native, input, output, table, round);
  }

  void fill_random(Stream& stream, View output, const BoxCopy& box,
                   const RandomFill& fill) const override {
    cuda::fill_random(InUse(stream).native, output, box, fill);
  }

  void sum_squares(Stream& stream, ConstView values, ConstView segments,
                   View workspace) const override {
    cuda::sum_squares(InUse(stream).native, values, segments, workspace);
  }

  void clip(Stream& stream, View values, ConstView segments, ConstView squared_norm,
            double max_norm) const override {
    cuda::clip(InUse(stream).native, values, segments, squared_norm, max_norm);
  }

  void adamw(Stream& stream, const AdamWTensors& tensors, ConstView segments,
             const AdamWStep& step) const override {
    cuda::adamw(InUse(stream).native, tensors, segments, step);
  }
};

}  // namespace

const Launcher& cuda_launcher() {
  static constexpr CudaLauncher kLauncher;
  return kLauncher;
}

}  // namespace meshard::kernels
