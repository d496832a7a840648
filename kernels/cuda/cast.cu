#include "core/views.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/packs.cuh"
#include "kernels/with_type.hpp"

namespace meshard::kernels::cuda {
namespace {

template <class In, class Out>
struct CastRows {
  /// A pack is loaded in words of at least 4 bytes.
  static constexpr std::size_t kPacked = std::max(kPackWidth<Out>, 4 / sizeof(In));

  const In* input;
  Out* output;
  std::size_t count;
  Rows rows;

  __device__ void operator()(Thread thread) const {
    for (std::size_t row = thread.row; row < rows.count; row += thread.rows) {
      const In* from = input + (row * rows.input_pitch);
      Out* to = output + (row * rows.output_pitch);
      for_each_pack<kPacked>(thread, to, count, [&](auto width, std::size_t index) {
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
  launch(stream, "cast", grid_for_rows(rows.count, input.count(), CastRows<In, Out>::kPacked),
         CastRows<In, Out>{static_cast<const In*>(input.data()), static_cast<Out*>(output.data()),
                           input.count(), rows},
         {in_rows(reads(input), input.dtype(), rows.count, rows.input_pitch),
          in_rows(writes(output), output.dtype(), rows.count, rows.output_pitch)});
}

// The words are the kernel's argument, so the host need not keep them until the GPU runs it.
struct Upload {
  static constexpr std::size_t kMost = 1000;

  Pack<std::uint32_t, kMost> words;
  std::size_t count;
  std::uint32_t* output;

  __device__ void operator()(Thread thread) const {
    for (std::size_t index = thread.index; index < count; index += thread.count) {
      store(output + index, words.at[index]);
    }
  }
};

}  // namespace

void upload(cudaStream_t stream, ConstView from_host, View output) {
  const std::size_t words = output.bytes() / sizeof(std::uint32_t);
  for (std::size_t done = 0; done < words; done += Upload::kMost) {
    Upload body{{},
                std::min(Upload::kMost, words - done),
                static_cast<std::uint32_t*>(output.data()) + done};
    const View part(body.output, body.count);
    memcpy(&body.words, static_cast<const std::uint32_t*>(from_host.data()) + done, part.bytes());
    launch(stream, "upload", Grid{}, body, {writes(part)});
  }
}

void cast(cudaStream_t stream, ConstView input, View output, Rows rows) {
  if (input.count() == 0 || input.data() == output.data()) return;
  if (detail::has_halves(input.dtype())) {
    input = {input.data(), 2 * input.count(), detail::half_of(input.dtype()), input.device()};
    output = {output.data(), 2 * output.count(), detail::half_of(output.dtype()), output.device()};
    rows = {rows.count, 2 * rows.input_pitch, 2 * rows.output_pitch};
  }
  if (input.dtype() != output.dtype() &&
      (detail::is_float8(input.dtype()) || detail::is_float8(output.dtype()))) {
    with_any_float_type(input.dtype(), [&]<class In>(In) {
      with_any_float_type(output.dtype(), [&]<class Out>(Out) {
        if constexpr (!std::is_same_v<In, Out> && (Float8<In> || Float8<Out>))
          cast_as<In, Out>(stream, input, output, rows);
      });
    });
    return;
  }
  with_cast_types(input.dtype(), output.dtype(), [&]<class In, class Out>(In, Out) {
    cast_as<In, Out>(stream, input, output, rows);
  });
}

}  // namespace meshard::kernels::cuda
