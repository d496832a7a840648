#include <array>
#include <cstring>

#include "kernels/host/kernels.hpp"

namespace meshard::kernels::host {
namespace {

// Below this, the set-up of a cast or of stores past the cache costs more than a row does.
constexpr std::size_t kLongRow = 512;

/// Pitches are in bytes.
template <class Byte>
struct Rows {
  Byte* first;
  std::size_t pitch;

  [[nodiscard]] Byte* at(std::size_t row) const { return first + (row * pitch); }
};

using RowsIn = Rows<const std::byte>;
using RowsOut = Rows<std::byte>;

template <class Bytes>
void copy_each(RowsIn from, RowsOut to, std::size_t rows, Bytes bytes) {
  for (std::size_t row = 0; row < rows; ++row) std::memcpy(to.at(row), from.at(row), bytes);
}

// A row of one element, as in a transposed array, is worth a loop without a call.
void copy_rows(RowsIn from, RowsOut to, std::size_t rows, std::size_t bytes) {
  switch (bytes) {
    case 1: copy_each(from, to, rows, std::integral_constant<std::size_t, 1>()); break;
    case 2: copy_each(from, to, rows, std::integral_constant<std::size_t, 2>()); break;
    case 4: copy_each(from, to, rows, std::integral_constant<std::size_t, 4>()); break;
    case 8: copy_each(from, to, rows, std::integral_constant<std::size_t, 8>()); break;
    case 16: copy_each(from, to, rows, std::integral_constant<std::size_t, 16>()); break;
    default: copy_each(from, to, rows, bytes);
  }
}

void convert_rows(RowsIn from, DType input, RowsOut to, DType output, std::size_t rows,
                  std::size_t length, Stores stores) {
  const std::size_t input_bytes = length * size_of(input);
  const std::size_t output_bytes = length * size_of(output);
  if (std::max(input_bytes, output_bytes) >= kLongRow) {
    for (std::size_t row = 0; row < rows; ++row) {
      cast({from.at(row), length, input}, {to.at(row), length, output}, stores);
    }
  } else if (input == output) {
    copy_rows(from, to, rows, input_bytes);
  } else {
    std::array<std::array<std::byte, 8 * kLongRow>, 2> tiles;  // NOLINT(*-member-init)
    const std::size_t at_once = tiles[0].size() / std::max(input_bytes, output_bytes);
    for (std::size_t row = 0; row < rows; row += at_once) {
      const std::size_t taken = std::min(at_once, rows - row);
      copy_rows({from.at(row), from.pitch}, {tiles[0].data(), input_bytes}, taken, input_bytes);
      cast({tiles[0].data(), taken * length, input}, {tiles[1].data(), taken * length, output});
      copy_rows({tiles[1].data(), output_bytes}, {to.at(row), to.pitch}, taken, output_bytes);
    }
  }
}

}  // namespace

void copy_box(ConstView input, View output, const BoxCopy& copy, Stores stores) {
  const std::size_t input_size = size_of(input.dtype());
  const std::size_t output_size = size_of(output.dtype());
  for_each_band(copy, [&](BoxCopy::Offsets place, std::size_t rows, std::size_t length) {
    const RowsOut to = {static_cast<std::byte*>(output.data()) + (place.output * output_size),
                        copy.outer[0].output_stride * output_size};
    if (input.count() == 0) {
      for (std::size_t row = 0; row < rows; ++row) std::memset(to.at(row), 0, length * output_size);
      return;
    }
    const RowsIn from = {static_cast<const std::byte*>(input.data()) + (place.input * input_size),
                         copy.outer[0].input_stride * input_size};
    convert_rows(from, input.dtype(), to, output.dtype(), rows, length, stores);
  });
}

}  // namespace meshard::kernels::host
