#include "kernels/box_copy.hpp"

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

}  // namespace meshard::kernels
