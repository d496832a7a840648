#include "core/views.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/packs.cuh"
#include "kernels/with_type.hpp"

namespace meshard::kernels::cuda {
namespace {

// A grid has no more rows.
constexpr std::size_t kMostRows = 65535;

template <class In, class Out>
struct CastRows {
  const In* input;
  Out* output;
  std::size_t count;
  Rows rows;

  __device__ void operator()(Thread thread) const {
    for (std::size_t row = thread.row; row < rows.count; row += kMostRows) {
      const In* from = input + (row * rows.input_pitch);
      Out* to = output + (row * rows.output_pitch);
      for_each_pack(thread, narrower_of(from, to), count, [&](auto width, std::size_t index) {
        constexpr std::size_t kWidth = decltype(width)::value;
        const Pack<In, kWidth> values = load_pack(from + index, width);
        Pack<Out, kWidth> results;
        for (std::size_t lane = 0; lane < kWidth; ++lane) {
          results.at[lane] = convert<Out>(values.at[lane]);
        }
        store_pack(to + index, results);
      });
    }
  }
};

template <class In, class Out>
void cast_as(cudaStream_t stream, ConstView input, View output, Rows rows) {
  Grid grid = grid_for(input.count(), kPackWidth<In, Out>);
  grid.rows = static_cast<unsigned>(std::min(rows.count, kMostRows));
  launch(stream, "cast", grid,
         CastRows<In, Out>{static_cast<const In*>(input.data()), static_cast<Out*>(output.data()),
                           input.count(), rows},
         {reads(spanning(input, rows.count, rows.input_pitch)),
          writes(spanning(output, rows.count, rows.output_pitch))});
}

}  // namespace

void cast(cudaStream_t stream, ConstView input, View output, Rows rows) {
  if (input.count() == 0 || input.data() == output.data()) return;
  if (is_complex(input.dtype())) {
    input = detail::as_real(input);
    output = detail::as_real(output);
    rows = {rows.count, 2 * rows.input_pitch, 2 * rows.output_pitch};
  }
  with_cast_types(input.dtype(), output.dtype(), [&]<class In, class Out>(In, Out) {
    cast_as<In, Out>(stream, input, output, rows);
  });
}

}  // namespace meshard::kernels::cuda
