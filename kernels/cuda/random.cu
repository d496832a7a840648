#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/numbers.cuh"
#include "kernels/with_type.hpp"

namespace meshard::kernels::cuda {
namespace {

// An element costs far more to make than to store, so it needs no packs.
template <class T>
struct FillRandom {
  T* output;
  BoxCopy box;
  RandomFill fill;

  __device__ void operator()(Thread thread) const {
    for (std::uint64_t index = box.begin + thread.index; index < box.begin + box.count;
         index += thread.count) {
      const BoxCopy::Offsets place = box.row_at(index / box.row_length);
      const std::uint64_t column = index % box.row_length;
      store(output + place.output + column,
            narrow<T>(fill.normal ? fill.at<true>(place.input + column)
                                  : fill.at<false>(place.input + column)));
    }
  }
};

}  // namespace

void fill_random(cudaStream_t stream, View output, const BoxCopy& box, const RandomFill& fill) {
  with_float_type(output.dtype(), [&]<class T>(T) {
    launch(stream, "fill_random", grid_for(box.count, 1),
           FillRandom<T>{static_cast<T*>(output.data()), box, fill}, {writes(output)});
  });
}

}  // namespace meshard::kernels::cuda
