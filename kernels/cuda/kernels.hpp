#pragma once

#include <cuda_runtime_api.h>

#include <span>
#include <vector>

#include "kernels/box_copy.hpp"
#include "kernels/exact_terms.hpp"
#include "kernels/float8.hpp"
#include "kernels/grad_check.hpp"
#include "kernels/identity.hpp"
#include "kernels/random.hpp"
#include "kernels/update.hpp"
#include "meshard/reduction.hpp"
#include "meshard/view.hpp"

// The GPU's kernels, on a stream of the current GPU. They give the bits of the host's, apart from
// NaN payloads and the sum of squares. Pointers need the alignment of their dtype.

namespace meshard::kernels::cuda {

/// Rows of one length, which lie a pitch of elements apart.
struct Rows {
  std::size_t count = 1;
  std::size_t input_pitch = 0;
  std::size_t output_pitch = 0;
};

/// The views are the first rows. They are identical or apart.
void cast(cudaStream_t stream, ConstView input, View output, Rows rows = {});

/// Rows of `length` elements. The first starts at `from` in the input, and at `to` in the output.
struct RowCopy {
  std::size_t from = 0;
  std::size_t to = 0;
  std::size_t length = 0;
  Rows rows;
};

inline constexpr std::size_t kBoxesAtOnce = 10;

/// One launch for up to kBoxesAtOnce copies, none of which is empty.
void copy_rows(cudaStream_t stream, ConstView input, View output, std::span<const RowCopy> copies);

/// As the host's copy_box, for each piece of a round.
void copy_boxes(cudaStream_t stream, ConstView input, View output, const BoxTable& table,
                std::size_t round);

/// Copies the host's bytes, which may change as soon as the call returns. Both hold whole words of
/// 4 bytes.
void upload(cudaStream_t stream, ConstView from_host, View output);

void fill_random(cudaStream_t stream, View output, const BoxCopy& box, const RandomFill& fill);

/// Terms of the output's count, which lie a pitch of elements apart.
struct Reduction {
  ConstView first;
  int terms = 1;
  std::size_t pitch = 0;
  View output;
  double divisor = 1;
  double factor = 1;
  bool accumulate = false;
  /// One term may lie elsewhere, which spares a rank the copy of its own. It may be the output.
  int elsewhere = -1;
  const void* other_place = nullptr;
  Op op = Op::sum;
  /// Each term and the output may be several rows. The views are then the first rows.
  Rows rows{};
  /// Whether the terms lie on other GPUs. The link then sets the pace, so the kernel leaves most of
  /// this GPU to other work.
  bool reads_peers = false;
};

/// As the host's reduce. A single term may be the output.
void reduce(cudaStream_t stream, Reduction reduction);

/// The same in a binary tree, adjacent pairs first. The terms are in the dtype that the reduction
/// adds in, are single rows, of which none lies elsewhere, and are overwritten.
void reduce_as_tree(cudaStream_t stream, Reduction reduction);

// As the host's.
void add_box(cudaStream_t stream, ConstView input, View output, const BoxCopy& copy);
void scan_rows(cudaStream_t stream, View all, std::size_t rows, Op op);
void fill(cudaStream_t stream, View output, const Pattern& pattern);
void quantize(cudaStream_t stream, ConstView values, const Quantized& output);
void dequantize(cudaStream_t stream, const Quantized& input, View values);

// As the Launcher's. Squares are summed in f64, in an order that depends only on the counts.
void measure(cudaStream_t stream, std::span<const View> pieces, Norm kind, View workspace);
void add_products(cudaStream_t stream, const Products& terms, View words);
void find_extreme(cudaStream_t stream, ConstView values, const BoxCopy& box, Extreme extreme,
                  View found);
void clip(cudaStream_t stream, std::span<const View> pieces, ConstView measured, Norm kind,
          double max_norm);
void normalize(cudaStream_t stream, View values, ConstView squares, double least_norm);
void add_distinct(cudaStream_t stream, ConstView sums, std::size_t width, View total);
void set_flags(cudaStream_t stream, const std::vector<bool>& values, View flags);
void inspect(cudaStream_t stream, std::span<const InspectedGrad> grads, std::int32_t* culprit,
             const double* norm);
void count_skip(cudaStream_t stream, const Culprits* culprits, SkipCount* count);
void plan(cudaStream_t stream, std::span<const PlanRequest<AdamWRule>> requests,
          const Culprits* culprits);
void plan(cudaStream_t stream, std::span<const PlanRequest<SgdRule>> requests,
          const Culprits* culprits);
void update(cudaStream_t stream, std::span<const Update<AdamWStep>> updates);
void update(cudaStream_t stream, std::span<const Update<SgdStep>> updates);

/// What a context's barriers share with the host. It lies in pinned memory.
struct BarrierStatus {
  /// The host sets it to 1. Barriers then end at once.
  std::uint64_t is_aborted = 0;
  /// A barrier that passes its deadline stores its `call`, and then 1 + the rank of the first GPU
  /// that it lacks. Later barriers then end at once.
  std::uint64_t call = 0;
  std::uint64_t missing = 0;
};

/// A barrier among GPUs that have mapped each other's flags.
struct Barrier {
  /// This GPU's flags. Flag i counts the barriers that GPU i has entered, and flag `gpus + i` holds
  /// the rank of that GPU.
  std::uint64_t* own = nullptr;
  /// Those of GPU i start at `mapped + i * pitch`.
  std::uint64_t* mapped = nullptr;
  std::size_t pitch = 0;
  int gpus = 1;
  int self = 0;
  BarrierStatus* status = nullptr;
  std::int64_t most_nanoseconds = 0;
  std::uint64_t call = 0;
};

/// Ends when all GPUs have entered it, and their earlier writes are visible; or else as
/// BarrierStatus says. A GPU whose barrier has failed counts as absent from that barrier on.
void barrier(cudaStream_t stream, const Barrier& barrier);

/// From the first of `rows` rows to the end of the last.
inline ConstView spanning(ConstView first, std::size_t rows, std::size_t pitch) {
  return {first.data(), ((rows - 1) * pitch) + first.count(), first.dtype(), first.device()};
}

}  // namespace meshard::kernels::cuda
