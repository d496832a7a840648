#include "device/cuda/cuda_graph.hpp"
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

  /// A graph that is being captured keeps the application's buffers.
  void keep_for_graph(ConstView input, ConstView output) const {
    detail::CudaGraph* const graph = device.capture();
    if (graph == nullptr) return;
    const std::lock_guard lock(device.launch_order().mutex);
    for (const ConstView view : {input, output}) graph->keep(device.buffer_of(view));
  }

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
    use.keep_for_graph(input, output);
    if (input.device() == output.device()) {
      cuda::cast(use.native, input, output);
    } else if (input.count() > 0) {
      detail::check_cuda(cudaMemcpyAsync(output.data(), input.data(), input.bytes(),
                                         cudaMemcpyDefault, use.native),
                         "cudaMemcpyAsync");
    }
  }

  void add(Stream& stream, ConstView input, View output) const override {
    cuda::reduce(InUse(stream).native, {.first = input, .output = output, .accumulate = true});
  }

  void zero(Stream& stream, View output) const override {
    if (output.count() == 0) return;
    detail::check_cuda(cudaMemsetAsync(output.data(), 0, output.bytes(), InUse(stream).native),
                       "cudaMemsetAsync");
  }

  void quantize(Stream& stream, ConstView values, const Quantized& output) const override {
    cuda::quantize(InUse(stream).native, values, output);
  }

  void dequantize(Stream& stream, const Quantized& input, View values) const override {
    cuda::dequantize(InUse(stream).native, input, values);
  }

  void copy_boxes(Stream& stream, ConstView input, View output, const BoxTable& table,
                  std::size_t round) const override {
    const InUse use(stream);
    use.keep_for_graph(input, output);
    cuda::copy_boxes(use.native, input, output, table, round);
  }

  void add_boxes(Stream& stream, ConstView input, View output,
                 const BoxTable& table) const override {
    const InUse use(stream);
    use.keep_for_graph(input, output);
    for (const BoxTable::Entry& entry : table.entries)
      cuda::add_box(use.native, input, output, entry.all);
  }

  void add_products(Stream& stream, const Products& terms, View words) const override {
    cuda::add_products(InUse(stream).native, terms, words);
  }

  void find_extreme(Stream& stream, ConstView values, const BoxCopy& box, Extreme extreme,
                    View found) const override {
    cuda::find_extreme(InUse(stream).native, values, box, extreme, found);
  }

  void fill_random(Stream& stream, View output, const BoxCopy& box,
                   const RandomFill& fill) const override {
    cuda::fill_random(InUse(stream).native, output, box, fill);
  }

  void measure(Stream& stream, std::span<const View> pieces, Norm kind,
               View workspace) const override {
    cuda::measure(InUse(stream).native, pieces, kind, workspace);
  }

  void clip(Stream& stream, std::span<const View> pieces, ConstView measured, Norm kind,
            double max_norm) const override {
    cuda::clip(InUse(stream).native, pieces, measured, kind, max_norm);
  }

  void normalize(Stream& stream, View values, ConstView squares, double least_norm) const override {
    cuda::normalize(InUse(stream).native, values, squares, least_norm);
  }

  void add_distinct(Stream& stream, ConstView sums, std::size_t width, View total) const override {
    cuda::add_distinct(InUse(stream).native, sums, width, total);
  }

  void upload(Stream& stream, ConstView from_host, View output) const override {
    cuda::upload(InUse(stream).native, from_host, output);
  }

  void set_flags(Stream& stream, const std::vector<bool>& values, View flags) const override {
    cuda::set_flags(InUse(stream).native, values, flags);
  }

  void inspect(Stream& stream, std::span<const InspectedGrad> grads, std::int32_t* culprit,
               const double* norm) const override {
    cuda::inspect(InUse(stream).native, grads, culprit, norm);
  }

  void count_skip(Stream& stream, const Culprits* culprits, SkipCount* count) const override {
    cuda::count_skip(InUse(stream).native, culprits, count);
  }

  void plan(Stream& stream, std::span<const PlanRequest<AdamWRule>> requests,
            const Culprits* culprits) const override {
    cuda::plan(InUse(stream).native, requests, culprits);
  }

  void plan(Stream& stream, std::span<const PlanRequest<SgdRule>> requests,
            const Culprits* culprits) const override {
    cuda::plan(InUse(stream).native, requests, culprits);
  }

  void update(Stream& stream, std::span<const Update<AdamWStep>> updates) const override {
    cuda::update(InUse(stream).native, updates);
  }

  void update(Stream& stream, std::span<const Update<SgdStep>> updates) const override {
    cuda::update(InUse(stream).native, updates);
  }
};

}  // namespace

const Launcher& cuda_launcher() {
  static constexpr CudaLauncher kLauncher;
  return kLauncher;
}

}  // namespace meshard::kernels
