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
// Below this, the set-up of a cast or of stores past the cache costs more than a row does.
constexpr std::size_t kLongRow = 512;

/// Rows of one length in two arrays. Pitches are in bytes.
struct Band {
  const std::byte* from;
  std::size_t from_pitch;
  std::byte* to;
  std::size_t to_pitch;
  std::size_t rows;
  std::size_t bytes;
};

HWY_INLINE void fetch_at(const std::byte* start, std::size_t offset) {
  fetch(reinterpret_cast<std::uintptr_t>(start) + offset);
}

HWY_INLINE void fetch_to_write(const std::byte* start, std::size_t offset) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(start) + offset;
#if HWY_ARCH_X86
  // The compiler would fetch it for reading, unless the whole target had this instruction.
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(reinterpret_cast<const void*>(address), 1);
#endif
}

// The CPU's own prefetching cannot know where the next row is.
HWY_INLINE void copy_long_rows(Band band, Stores stores) {
  constexpr std::size_t kAhead = 4096;
  const std::size_t bytes = band.bytes;
  const std::size_t fetched = kAhead % bytes;
  const std::size_t rows_ahead = kAhead / bytes;
  const bool is_streaming = stores == Stores::streaming;
  for (std::size_t row = 0; row < band.rows;
       ++row, band.from += band.from_pitch, band.to += band.to_pitch) {
    const std::size_t head = (64 - (reinterpret_cast<std::uintptr_t>(band.to) % 64)) % 64;
    const std::size_t end = bytes - ((bytes - head) % 64);
    // Whole lines that overlap the others are quicker than two calls, but must not meet a line that
    // is streamed.
    is_streaming ? std::memcpy(band.to, band.from, head) : std::memcpy(band.to, band.from, 64);
    for (std::size_t line = head; line < end; line += 64) {
      const bool wraps = fetched + line >= bytes;
      const std::size_t ahead = fetched + line - (wraps ? bytes : 0);
      fetch_at(band.from, ((rows_ahead + (wraps ? 1 : 0)) * band.from_pitch) + ahead);
      if (!is_streaming)
        fetch_to_write(band.to, ((rows_ahead + (wraps ? 1 : 0)) * band.to_pitch) + ahead);
      copy_line(band.from + line, band.to + line, is_streaming);
    }
    is_streaming ? std::memcpy(band.to + end, band.from + end, bytes - end)
                 : std::memcpy(band.to + bytes - 64, band.from + bytes - 64, 64);
  }
}

/// Copies each row as two pieces of kBytes, which may overlap. With kIsExact it is one piece.
///
/// Where one side is dense, it is often a message that another core reads or has written. Its lines
/// are then asked for far ahead, so that they travel while the scattered side is worked on.
template <std::size_t kBytes, bool kIsExact>
HWY_INLINE void copy_short_rows(Band band) {
  constexpr std::size_t kRowsAhead = 24;
  constexpr std::size_t kRowsAtOnce = std::max<std::size_t>(64 / kBytes / (kIsExact ? 1 : 2), 1);
  const std::size_t second = band.bytes - kBytes;
  const bool reads_dense = band.from_pitch == band.bytes;
  const bool writes_dense = band.to_pitch == band.bytes;
  const auto copy_row = [&]() HWY_ATTR {
    std::memcpy(band.to, band.from, kBytes);
    if constexpr (!kIsExact) std::memcpy(band.to + second, band.from + second, kBytes);
    band.from += band.from_pitch;
    band.to += band.to_pitch;
  };
  for (; band.rows >= kRowsAtOnce; band.rows -= kRowsAtOnce) {
    if (writes_dense) fetch_to_write(band.to, 4096);
    if (reads_dense) {
      fetch_at(band.from, 2048);
#pragma GCC unroll 8
      for (std::size_t row = 0; row < kRowsAtOnce; ++row) copy_row();
      continue;
    }
#pragma GCC unroll 8
    for (std::size_t row = 0; row < kRowsAtOnce; ++row) {
      fetch_at(band.from, kRowsAhead * band.from_pitch);
      copy_row();
    }
  }
  for (; band.rows > 0; --band.rows) copy_row();
}

HWY_INLINE void copy_band(const Band& band, Stores stores) {
  if (band.bytes == 8) {
    copy_short_rows<8, true>(band);
  } else if (band.bytes >= 64) {
    copy_long_rows(band, band.bytes >= kLongRow ? stores : Stores::cached);
  } else if (band.bytes >= 32) {
    copy_short_rows<32, false>(band);
  } else if (band.bytes >= 16) {
    copy_short_rows<16, false>(band);
  } else if (band.bytes > 8) {
    copy_short_rows<8, false>(band);
  } else if (band.bytes == 4) {
    copy_short_rows<4, true>(band);
  } else if (band.bytes > 4) {
    copy_short_rows<4, false>(band);
  } else if (band.bytes >= 2) {
    copy_short_rows<2, false>(band);
  } else {
    copy_short_rows<1, true>(band);
  }
}

void copy_bits(const std::byte* input, std::byte* output, const BoxCopy& copy, std::size_t element,
               Stores stores) {
  const std::size_t from_pitch = copy.outer[0].input_stride * element;
  const std::size_t to_pitch = copy.outer[0].output_stride * element;
  for_each_band(copy, [&](BoxCopy::Offsets place, std::size_t rows, std::size_t length) HWY_ATTR {
    // A single row is fetched ahead as if the next one followed it.
    const std::size_t bytes = length * element;
    copy_band({input + (place.input * element), rows > 1 ? from_pitch : bytes,
               output + (place.output * element), to_pitch, rows, bytes},
              stores);
  });
  if (stores == Stores::streaming) hwy::FlushStream();
}

}  // namespace
}  // namespace meshard::kernels::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshard::kernels::host {

HWY_EXPORT(copy_bits);

namespace {

constexpr std::size_t kTileBytes = 4096;

/// Rows that are short go through two tiles, so that one cast serves many.
void convert_box(ConstView input, View output, const BoxCopy& copy, Stores stores) {
  const std::size_t input_size = size_of(input.dtype());
  const std::size_t output_size = size_of(output.dtype());
  const std::size_t longest = kTileBytes / std::max(input_size, output_size);
  if (copy.row_length >= longest / 8) {
    for_each_band(copy, [&](BoxCopy::Offsets place, std::size_t rows, std::size_t length) {
      for (std::size_t row = 0; row < rows; ++row) {
        const std::size_t from = place.input + (row * copy.outer[0].input_stride);
        const std::size_t to = place.output + (row * copy.outer[0].output_stride);
        cast({static_cast<const std::byte*>(input.data()) + (from * input_size), length,
              input.dtype()},
             {static_cast<std::byte*>(output.data()) + (to * output_size), length, output.dtype()},
             stores);
      }
    });
    return;
  }
  std::array<std::array<std::byte, kTileBytes>, 2> tiles;  // NOLINT(*-member-init)
  const BoxCopy back = copy.reversed();
  for (std::uint64_t first = copy.begin; first < copy.begin + copy.count; first += longest) {
    const std::size_t count = std::min<std::uint64_t>(longest, copy.begin + copy.count - first);
    HWY_DYNAMIC_DISPATCH(copy_bits)(static_cast<const std::byte*>(input.data()), tiles[0].data(),
                                    copy.packing(first, count), input_size, Stores::cached);
    cast({tiles[0].data(), count, input.dtype()}, {tiles[1].data(), count, output.dtype()});
    HWY_DYNAMIC_DISPATCH(copy_bits)(tiles[1].data(), static_cast<std::byte*>(output.data()),
                                    back.packing(first, count).reversed(), output_size,
                                    Stores::cached);
  }
}

}  // namespace

void copy_box(ConstView input, View output, const BoxCopy& copy, Stores stores) {
  const std::size_t element = size_of(output.dtype());
  auto* const target = static_cast<std::byte*>(output.data());
  if (input.count() == 0) {
    for_each_band(copy, [&](BoxCopy::Offsets place, std::size_t rows, std::size_t length) {
      for (std::size_t row = 0; row < rows; ++row)
        std::memset(target + ((place.output + (row * copy.outer[0].output_stride)) * element), 0,
                    length * element);
    });
  } else if (input.dtype() == output.dtype()) {
    HWY_DYNAMIC_DISPATCH(copy_bits)(static_cast<const std::byte*>(input.data()), target, copy,
                                    element, stores);
  } else {
    convert_box(input, output, copy, stores);
  }
}

// Through two tiles, so that rows of any length and dtype get the one kernel that adds.
void add_box(ConstView input, View output, const BoxCopy& copy) {
  std::array<std::array<std::byte, kTileBytes>, 2> tiles;  // NOLINT(*-member-init)
  const DType dtype = output.dtype();
  const std::size_t longest = detail::elements_in(tiles[0].size(), dtype);
  const BoxCopy back = copy.reversed();
  for (std::uint64_t first = copy.begin; first < copy.begin + copy.count; first += longest) {
    const std::size_t count = std::min<std::uint64_t>(longest, copy.begin + copy.count - first);
    const View sums(tiles[0].data(), count, dtype);
    const BoxCopy from_output = back.packing(first, count);
    copy_box(output, sums, from_output);
    copy_box(input, {tiles[1].data(), count, dtype}, copy.packing(first, count));
    const std::array<const void*, 2> terms = {tiles[0].data(), tiles[1].data()};
    reduce({.inputs = terms, .input_dtype = dtype, .output = sums});
    copy_box(sums, output, from_output.reversed());
  }
}

}  // namespace meshard::kernels::host
#endif
