#include <array>
#include <cstring>

#include "kernels/host/kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/host/box_copy.cpp"
#include <hwy/foreach_target.h>

#include "kernels/host/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace meshard::kernels::host::HWY_NAMESPACE {
namespace {

// The CPU's own prefetching cannot know where the next row is.
void copy_long_rows(const std::byte* from, std::size_t from_pitch, std::byte* to,
                    std::size_t to_pitch, std::size_t rows, std::size_t bytes, Stores stores) {
  constexpr std::size_t kAhead = 4096;
  const std::size_t fetched = kAhead % bytes;
  std::uintptr_t fetched_row =
      reinterpret_cast<std::uintptr_t>(from) + (kAhead / bytes * from_pitch);
  for (std::size_t row = 0; row < rows; ++row, from += from_pitch, to += to_pitch) {
    const std::size_t head = (64 - (reinterpret_cast<std::uintptr_t>(to) % 64)) % 64;
    const std::size_t end = bytes - ((bytes - head) % 64);
    std::memcpy(to, from, head);
    for (std::size_t line = head; line < end; line += 64) {
      const std::size_t ahead = fetched + line;
      fetch(fetched_row + (ahead < bytes ? ahead : from_pitch + ahead - bytes));
      copy_line(from + line, to + line, stores == Stores::streaming);
    }
    std::memcpy(to + end, from + end, bytes - end);
    fetched_row += from_pitch;
  }
  hwy::FlushStream();
}

}  // namespace
}  // namespace meshard::kernels::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshard::kernels::host {

HWY_EXPORT(copy_long_rows);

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
  if (input == output && input_bytes >= kLongRow) {
    HWY_DYNAMIC_DISPATCH(copy_long_rows)(from.first, from.pitch, to.first, to.pitch, rows,
                                         input_bytes, stores);
  } else if (std::max(input_bytes, output_bytes) >= kLongRow) {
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
#endif
