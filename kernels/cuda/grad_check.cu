#include <cfloat>
#include <cmath>

#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/pieces.cuh"

namespace meshard::kernels::cuda {
namespace {

// The values are the kernel's argument, so the host need not keep them until the GPU runs it.
struct SetFlags {
  static constexpr std::size_t kMost = 8192;

  std::uint32_t bits[kMost / 32];  // NOLINT(modernize-avoid-c-arrays): std::array is host code.
  std::size_t count;
  std::int32_t* flags;

  __device__ void operator()(Thread thread) const {
    for (std::size_t index = thread.index; index < count; index += thread.count) {
      store(flags + index, static_cast<std::int32_t>((bits[index / 32] >> (index % 32)) & 1));
    }
  }
};

struct Inspected {
  Floats values;
  std::int32_t id;
  std::int32_t* is_used;
};

struct Inspect {
  Pieces<Inspected> pieces;
  std::int32_t* culprit;
  const double* norm;

  __device__ void operator()(Thread thread) const {
    if (norm != nullptr && load(norm) <= DBL_MAX) return;
    std::int32_t highest = 0;
    pieces.for_each(thread, [&](auto width, std::size_t index, const Inspected& piece) {
      const auto pack = piece.values.get(index, width);
      bool is_zero = true;
      for (const float element : pack.at) {
        if (!(fabsf(element) <= FLT_MAX)) highest = piece.id > highest ? piece.id : highest;
        is_zero = is_zero && element == 0;
      }
      // The load spares all but the first threads a write to one address.
      if (!is_zero && piece.is_used != nullptr && load(piece.is_used) == 0)
        raise_to(piece.is_used, 1);
    });
    if (highest != 0) raise_to(culprit, highest);
  }
};

struct CountSkip {
  const Culprits* culprits;
  SkipCount* count;

  __device__ void operator()(Thread thread) const {
    if (thread.index != 0 || !load(culprits).any()) return;
    store(count, SkipCount{load(count).steps + 1, load(culprits)});
  }
};

}  // namespace

void set_flags(cudaStream_t stream, const std::vector<bool>& values, View flags) {
  for (std::size_t first = 0; first < values.size(); first += SetFlags::kMost) {
    const View part = flags.slice(first, std::min(SetFlags::kMost, values.size() - first));
    SetFlags body{{}, part.count(), static_cast<std::int32_t*>(part.data())};
    for (std::size_t index = 0; index < part.count(); ++index) {
      if (values[first + index]) body.bits[index / 32] |= 1U << (index % 32);
    }
    launch(stream, "set_flags", grid_for(part.count(), 1), body, {writes(part)});
  }
}

void inspect(cudaStream_t stream, std::span<const InspectedGrad> grads, std::int32_t* culprit,
             const double* norm) {
  in_batches<Inspected>(
      grads,
      [](Batch<Inspected>& batch, const InspectedGrad& grad) {
        batch.add({Floats::of(grad.piece), grad.id, grad.is_used}, grad.piece.count());
        batch.touch(reads(grad.piece));
        batch.touch(writes(grad.is_used));
      },
      [&](Batch<Inspected>& batch) {
        batch.touch(writes(culprit));
        batch.touch(reads(norm));
        launch(stream, "inspect", batch.grid(), Inspect{batch.pieces, culprit, norm},
               batch.footprints());
      });
}

void count_skip(cudaStream_t stream, const Culprits* culprits, SkipCount* count) {
  launch(stream, "count_skip", Grid{}, CountSkip{culprits, count},
         {reads(culprits), writes(count)});
}

}  // namespace meshard::kernels::cuda
