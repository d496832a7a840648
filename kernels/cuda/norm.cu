#include <cfloat>
#include <cmath>

#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/segments.cuh"
#include "kernels/with_type.hpp"

namespace meshard::kernels::cuda {
namespace {

template <class T>
struct SquaresOfBlocks {
  const T* values;
  std::size_t count;
  Segments segments;
  double* partials;

  __device__ void operator()(Thread thread) const {
    double sum = 0;
    segments.for_each(thread, values, count, [&](auto width, std::size_t index, const Segment&) {
      const auto pack = load_pack(values + index, width);
      for (const T element : pack.at) sum += widen<double>(element) * widen<double>(element);
    });
    store_block_sum(partials + thread.block, sum);
  }
};

// A second launch, where atomic additions would make the order a matter of timing.
struct SumOfPartials {
  const double* partials;
  std::size_t count;
  double* total;

  __device__ void operator()(Thread thread) const {
    double sum = 0;
    for (std::size_t index = thread.index; index < count; index += thread.count) {
      sum += load(partials + index);
    }
    store_block_sum(total, sum);
  }
};

struct Clip {
  float* values;
  std::size_t count;
  Segments segments;
  const double* squared_norm;
  double max_norm;

  __device__ void operator()(Thread thread) const {
    const double norm = sqrt(load(squared_norm));
    const double factor = max_norm / (norm + 1e-6);
    if (!(norm <= DBL_MAX && factor < 1)) return;
    segments.for_each(thread, values, count, [&](auto width, std::size_t index, const Segment&) {
      auto pack = load_pack(values + index, width);
      for (float& value : pack.at) value *= static_cast<float>(factor);
      store_pack(values + index, pack);
    });
  }
};

}  // namespace

void sum_squares(cudaStream_t stream, ConstView values, ConstView segments, View workspace) {
  const Grid grid =
      grid_for(values.count(), kVectorBytes / size_of(values.dtype()), kSquaresWorkspace - 1);
  const View partials = workspace.slice(1, grid.blocks);
  auto* const total = static_cast<double*>(workspace.data());
  with_float_type(values.dtype(), [&]<class T>(T) {
    launch(stream, "sum_squares", grid,
           SquaresOfBlocks<T>{static_cast<const T*>(values.data()), values.count(),
                              Segments(segments), total + 1},
           {reads(values), reads(segments), writes(partials)});
  });
  launch(stream, "sum_partials", Grid{}, SumOfPartials{total + 1, partials.count(), total},
         {reads(partials), writes(workspace.slice(0, 1))});
}

void clip(cudaStream_t stream, View values, ConstView segments, ConstView squared_norm,
          double max_norm) {
  launch(stream, "clip", grid_for(values.count(), kPackWidth<float>),
         Clip{static_cast<float*>(values.data()), values.count(), Segments(segments),
              static_cast<const double*>(squared_norm.data()), max_norm},
         {writes(values), reads(segments), reads(squared_norm)});
}

}  // namespace meshard::kernels::cuda
