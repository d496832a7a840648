// Kernels in which a thread takes one element through all rows.

#include "kernels/combine.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/packs.cuh"
#include "kernels/with_type.hpp"

namespace meshard::kernels::cuda {
namespace {

template <class T>
struct ScanRows {
  T* first;
  std::size_t length;
  std::size_t rows;
  Op op;

  __device__ void operator()(Thread thread) const {
    for (std::size_t index = thread.index; index < length; index += thread.count) {
      T result = load(first + index);
      if constexpr (std::is_integral_v<T>) {
        if (op >= Op::logical_and && op <= Op::logical_xor) result = result != 0 ? 1 : 0;
      }
      for (std::size_t row = 0; row < rows; ++row) {
        T* const place = first + (row * length) + index;
        if (row > 0) result = combine(op, result, load(place));
        store(place, result);
      }
    }
  }
};

struct FillBytes {
  Pack<unsigned char, sizeof(Pattern)> pattern;
  unsigned char* output;
  std::size_t count;

  __device__ void operator()(Thread thread) const {
    for (std::size_t index = thread.index; index < count; index += thread.count) {
      store(output + index, pattern.at[index % sizeof(pattern)]);
    }
  }
};

}  // namespace

void scan_rows(cudaStream_t stream, View all, std::size_t rows, Op op) {
  all = detail::as_real(all);
  if (all.count() == 0) return;
  const auto scan_as = [&]<class T>(T) {
    const std::size_t length = all.count() / rows;
    launch(stream, "scan_rows", grid_for(length, 1),
           ScanRows<T>{static_cast<T*>(all.data()), length, rows, op}, {writes(all)});
  };
  if (is_castable_float(all.dtype())) {
    all.dtype() == DType::f64 ? scan_as(double{}) : scan_as(float{});
  } else if (detail::is_located(all.dtype())) {
    with_located_type(all.dtype(), scan_as);
  } else {
    with_integer_type(all.dtype(), scan_as);
  }
}

void fill(cudaStream_t stream, View output, const Pattern& pattern) {
  if (output.count() == 0) return;
  FillBytes body{{}, static_cast<unsigned char*>(output.data()), output.bytes()};
  memcpy(&body.pattern, pattern.data(), pattern.size());
  launch(stream, "fill", grid_for(output.bytes(), kVectorBytes), body, {writes(output)});
}

}  // namespace meshard::kernels::cuda
