#include "kernels/box_copy.hpp"

#include <utility>

namespace meshard::kernels {

BoxCopy BoxCopy::of(std::span<const std::int64_t> shape, Placing input, Placing output) {
  BoxCopy copy;
  copy.start = {static_cast<std::uint64_t>(input.start), static_cast<std::uint64_t>(output.start)};
  copy.count = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    const Dimension next = {static_cast<std::uint64_t>(shape[dim]),
                            static_cast<std::uint64_t>(input.strides[dim]),
                            static_cast<std::uint64_t>(output.strides[dim])};
    copy.count *= next.extent;
    if (next.extent == 1) continue;
    const Dimension last =
        copy.dims > 0 ? copy.outer[copy.dims - 1] : Dimension{copy.row_length, 1, 1};
    if (next.input_stride == last.extent * last.input_stride &&
        next.output_stride == last.extent * last.output_stride) {
      (copy.dims > 0 ? copy.outer[copy.dims - 1].extent : copy.row_length) *= next.extent;
    } else {
      copy.outer[copy.dims++] = next;
    }
  }
  return copy;
}

BoxCopy BoxCopy::in_halves() const {
  BoxCopy halves = *this;
  for (std::uint64_t* length : {&halves.start.input, &halves.start.output, &halves.row_length,
                                &halves.begin, &halves.count}) {
    *length *= 2;
  }
  for (Dimension& dimension : halves.outer) {
    dimension.input_stride *= 2;
    dimension.output_stride *= 2;
  }
  return halves;
}

BoxCopy BoxCopy::of_halves(std::uint64_t in_input, std::uint64_t in_output) const {
  BoxCopy halves = in_halves();
  halves.start = {halves.start.input + in_input, halves.start.output + in_output};
  halves.begin = begin;
  halves.count = count;
  halves.row_length = 1;
  if (row_length == 1) return halves;
  // A box with rows has used one of its dimensions for them, so there is room.
  std::shift_right(std::begin(halves.outer), std::end(halves.outer), 1);
  halves.outer[0] = {row_length, 2, 2};
  ++halves.dims;
  return halves;
}

BoxCopy BoxCopy::reversed() const {
  BoxCopy back = *this;
  std::swap(back.start.input, back.start.output);
  for (Dimension& dimension : back.outer)
    std::swap(dimension.input_stride, dimension.output_stride);
  return back;
}

BoxCopy BoxCopy::packing(std::uint64_t first, std::uint64_t length) const {
  BoxCopy dense = *this;
  dense.start.output = 0 - first;
  dense.begin = first;
  dense.count = length;
  std::uint64_t stride = row_length;
  for (Dimension& dimension : std::span(dense.outer, dims))
    dimension.output_stride = std::exchange(stride, stride * dimension.extent);
  return dense;
}

}  // namespace meshard::kernels
