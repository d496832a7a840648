#include "core/views.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/packs.cuh"
#include "kernels/with_type.hpp"

namespace meshard::kernels::cuda {
namespace {

// The boxes travel in the kernel's arguments, so a plan needs no table on the GPU.
constexpr unsigned kBoxesAtOnce = 16;

template <class In, class Out>
struct CopyBoxes {
  const In* input;  // Null for zeros.
  Out* output;
  BoxCopy boxes[kBoxesAtOnce];  // NOLINT(*-c-arrays): std::array is host code.

  template <std::size_t kWidth>
  __device__ void copy(const BoxCopy& box, std::uint64_t row, std::uint64_t column) const {
    const BoxCopy::Offsets place = box.row_at(row);
    Pack<Out, kWidth> results{};
    if (input != nullptr) {
      const Pack<In, kWidth> values = load_pack(input + (place.input + column), Width<kWidth>{});
      for (std::size_t lane = 0; lane < kWidth; ++lane) {
        results.at[lane] = convert<Out>(values.at[lane]);
      }
    }
    store_pack(output + (place.output + column), results);
  }

  // Packs are counted from the box's first element, so in aligned rows they are aligned too.
  __device__ void operator()(Thread thread) const {
    constexpr std::size_t kWidth = kPackWidth<In, Out>;
    const BoxCopy& box = boxes[thread.row];
    const std::uint64_t end = box.begin + box.count;
    for (std::uint64_t first = ((box.begin / kWidth) + thread.index) * kWidth; first < end;
         first += thread.count * kWidth) {
      const std::uint64_t column = first % box.row_length;
      if (first >= box.begin && first + kWidth <= end && column + kWidth <= box.row_length) {
        copy<kWidth>(box, first / box.row_length, column);
        continue;
      }
      for (std::uint64_t index = first < box.begin ? box.begin : first;
           index < first + kWidth && index < end; ++index) {
        copy<1>(box, index / box.row_length, index % box.row_length);
      }
    }
  }
};

template <class In, class Out>
void copy_boxes_as(cudaStream_t stream, ConstView input, View output, const BoxTable& table,
                   std::size_t round) {
  CopyBoxes<In, Out> body{input.count() > 0 ? static_cast<const In*>(input.data()) : nullptr,
                          static_cast<Out*>(output.data()),
                          {}};
  unsigned listed = 0;
  std::size_t longest = 0;
  const auto flush = [&] {
    Grid grid = grid_for(longest, kPackWidth<In, Out>);
    grid.rows = listed;
    if (listed > 0) launch(stream, "copy_boxes", grid, body, {reads(input), writes(output)});
    longest = listed = 0;
  };
  table.for_each_piece(round, [&](const BoxCopy& piece) {
    body.boxes[listed] = is_complex(output.dtype()) ? piece.in_halves() : piece;
    longest = std::max<std::size_t>(longest, body.boxes[listed].count);
    if (++listed == kBoxesAtOnce) flush();
  });
  flush();
}

}  // namespace

void copy_boxes(cudaStream_t stream, ConstView input, View output, const BoxTable& table,
                std::size_t round) {
  const DType from = input.count() > 0 ? input.dtype() : output.dtype();
  with_cast_types(from, output.dtype(), [&]<class In, class Out>(In, Out) {
    copy_boxes_as<In, Out>(stream, input, output, table, round);
  });
}

}  // namespace meshard::kernels::cuda
