#include <array>

#include "core/views.hpp"
#include "kernels/combine.hpp"
#include "kernels/cuda/box.cuh"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/packs.cuh"
#include "kernels/with_type.hpp"

namespace meshard::kernels::cuda {
namespace {

constexpr std::size_t kElementsInFlight = 4;

// The boxes travel in the kernel's arguments, so a plan needs no table on the GPU.
template <class In, class Out>
struct CopyBoxes {
  static constexpr std::size_t kWidth = kPackWidth<Out>;

  const In* input;  // Null for zeros.
  Out* output;
  Pack<Box, kBoxesAtOnce> boxes;

  template <std::size_t kLanes>
  __device__ void copy(BoxCopy::Offsets place) const {
    Pack<Out, kLanes> results{};
    if (input != nullptr) {
      const Pack<In, kLanes> values = load_pack(input + place.input, Width<kLanes>{});
      for (std::size_t lane = 0; lane < kLanes; ++lane) {
        results.at[lane] = convert<Out>(values.at[lane]);
      }
    }
    store_pack(output + place.output, results);
  }

  // Packs are counted from the box's first element, so only those at the stretch's ends are short.
  __device__ void copy_packs(Thread thread, const Box& box) const {
    for (std::uint64_t first = ((box.begin / kWidth) + thread.index) * kWidth; first < box.end;
         first += thread.count * kWidth) {
      const BoxCopy::Offsets place = box.locate<1>({{first}}).at[0];
      if (first >= box.begin && first + kWidth <= box.end) {
        copy<kWidth>(place);
        continue;
      }
      for (std::uint64_t lane = first < box.begin ? box.begin - first : 0;
           lane < kWidth && first + lane < box.end; ++lane) {
        copy<1>({place.input + lane, place.output + lane});
      }
    }
  }

  // Adjacent threads take adjacent elements, so a warp's accesses still share their sectors. A
  // thread loads several elements before it stores any.
  __device__ void copy_elements(Thread thread, const Box& box) const {
    const std::size_t in_block = thread.index % kBlockThreads;
    for (std::uint64_t first =
             box.begin + ((thread.index - in_block) * kElementsInFlight) + in_block;
         first < box.end; first += thread.count * kElementsInFlight) {
      const auto index = [&](std::size_t each) { return first + (each * kBlockThreads); };
      Pack<std::uint64_t, kElementsInFlight> indices;
      for (std::size_t each = 0; each < kElementsInFlight; ++each) indices.at[each] = index(each);
      const auto places = box.locate(indices);
      Pack<In, kElementsInFlight> values{};
      for (std::size_t each = 0; each < kElementsInFlight; ++each) {
        if (input != nullptr && index(each) < box.end)
          values.at[each] = load(input + places.at[each].input);
      }
      for (std::size_t each = 0; each < kElementsInFlight; ++each) {
        if (index(each) < box.end)
          store(output + places.at[each].output, convert<Out>(values.at[each]));
      }
    }
  }

  __device__ void operator()(Thread thread) const {
    const Box& box = boxes.at[thread.row];
    box.has_aligned_packs ? copy_packs(thread, box) : copy_elements(thread, box);
  }

  [[nodiscard]] bool has_aligned_packs(const BoxCopy& box) const {
    const auto index_of = []<class T>(const T* first) {
      return reinterpret_cast<std::uintptr_t>(first) / sizeof(T);
    };
    std::uint64_t offsets = index_of(output) + box.start.output;
    if (input != nullptr) offsets |= index_of(input) + box.start.input;
    for (const BoxCopy::Dimension& dim : std::span(box.outer, box.dims)) {
      offsets |= box.row_length | dim.input_stride | dim.output_stride;
    }
    return offsets % kWidth == 0;
  }
};

template <class T>
struct AddBox {
  using Lane = std::conditional_t<std::is_integral_v<T>, T, LaneFor<T, T>>;

  const T* input;
  T* output;
  Box box;

  __device__ void operator()(Thread thread) const {
    for (std::uint64_t index = box.begin + thread.index; index < box.end; index += thread.count) {
      const BoxCopy::Offsets place = box.locate<1>({{index}}).at[0];
      const Lane sum = combine(Op::sum, widen<Lane>(load(output + place.output)),
                               widen<Lane>(load(input + place.input)));
      store(output + place.output, narrow<T>(sum));
    }
  }
};

/// `for_each_box` calls its argument with each BoxCopy.
template <class In, class Out, class ForEachBox>
void copy_boxes_as(cudaStream_t stream, ConstView input, View output, Footprints footprints,
                   const ForEachBox& for_each_box) {
  using Body = CopyBoxes<In, Out>;
  Body body{input.count() > 0 ? static_cast<const In*>(input.data()) : nullptr,
            static_cast<Out*>(output.data()),
            {}};
  Grid grid{.blocks = 1, .rows = 0};
  const auto flush = [&] {
    if (grid.rows > 0) launch(stream, "copy_boxes", grid, body, footprints);
    grid = {.blocks = 1, .rows = 0};
  };
  for_each_box([&](const BoxCopy& whole) {
    const BoxCopy box = detail::has_halves(output.dtype()) ? whole.in_halves() : whole;
    const bool in_packs = body.has_aligned_packs(box);
    body.boxes.at[grid.rows] = Box::of(box, in_packs);
    grid.blocks = std::max(grid.blocks,
                           grid_for(box.count, in_packs ? Body::kWidth : kElementsInFlight).blocks);
    if (++grid.rows == kBoxesAtOnce) flush();
  });
  flush();
}

template <class ForEachBox>
void copy_each(cudaStream_t stream, ConstView input, View output, Footprints footprints,
               const ForEachBox& for_each_box) {
  const DType from = input.count() > 0 ? input.dtype() : output.dtype();
  with_cast_types(from, output.dtype(), [&]<class In, class Out>(In, Out) {
    copy_boxes_as<In, Out>(stream, input, output, footprints, for_each_box);
  });
}

}  // namespace

void copy_rows(cudaStream_t stream, ConstView input, View output, std::span<const RowCopy> copies) {
  std::array<Footprint, 2 * kBoxesAtOnce> footprints{};
  std::size_t listed = 0;
  for (const auto& [from, to, length, rows] : copies) {
    footprints.at(listed++) =
        in_rows(reads(input.slice(from, length)), input.dtype(), rows.count, rows.input_pitch);
    footprints.at(listed++) =
        in_rows(writes(output.slice(to, length)), output.dtype(), rows.count, rows.output_pitch);
  }
  copy_each(stream, input, output, std::span(footprints).first(listed), [&](const auto& copy) {
    for (const auto& [from, to, length, rows] : copies) {
      copy({.start = {from, to},
            .row_length = length,
            .dims = rows.count > 1 ? 1U : 0U,
            .outer = {{rows.count, rows.input_pitch, rows.output_pitch}},
            .count = rows.count * length});
    }
  });
}

void add_box(cudaStream_t stream, ConstView input, View output, const BoxCopy& copy) {
  const BoxCopy box = is_complex(output.dtype()) ? copy.in_halves() : copy;
  const auto add_as = [&]<class T>(T) {
    launch(stream, "add_box", grid_for(box.count, 1),
           AddBox<T>{static_cast<const T*>(input.data()), static_cast<T*>(output.data()),
                     Box::of(box, false)},
           {reads(input), writes(output)});
  };
  const DType dtype = detail::as_real(output).dtype();
  is_castable_float(dtype) ? with_float_type(dtype, add_as) : with_integer_type(dtype, add_as);
}

void copy_boxes(cudaStream_t stream, ConstView input, View output, const BoxTable& table,
                std::size_t round) {
  copy_each(stream, input, output, std::array{reads(input), writes(output)},
            [&](const auto& copy) { table.for_each_piece(round, copy); });
}

}  // namespace meshard::kernels::cuda
