#pragma once

#include <cuda_runtime_api.h>

#include <span>
#include <vector>

#include "kernels/box_copy.hpp"
#include "kernels/grad_check.hpp"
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

/// As the host's copy_box, for each piece of a round.
void copy_boxes(cudaStream_t stream, ConstView input, View output, const BoxTable& table,
                std::size_t round);

void fill_random(cudaStream_t stream, View output, const BoxCopy& box, const RandomFill& fill);

/// Terms of the output's count, which lie a pitch of elements apart.
struct Reduction {
  ConstView first;
  int terms = 1;
  std::size_t pitch = 0;
  View output;
  double divisor = 1;
  bool accumulate = false;
  /// One term may lie elsewhere, which spares a rank the copy of its own. It may be the output.
  int elsewhere = -1;
  const void* other_place = nullptr;
  Op op = Op::sum;
};

/// As the host's reduce. A single term may be the output.
void reduce(cudaStream_t stream, Reduction reduction);

/// The same in a binary tree, adjacent pairs first. The terms are in the dtype that the reduction
/// adds in, none lies elsewhere, and they are overwritten.
void reduce_as_tree(cudaStream_t stream, Reduction reduction);

// As the Launcher's. Squares are summed in f64, in an order that depends only on the counts.
void measure(cudaStream_t stream, std::span<const View> pieces, Norm kind, View workspace);
void clip(cudaStream_t stream, std::span<const View> pieces, ConstView measured, Norm kind,
          double max_norm);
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

/// From the first of `rows` rows to the end of the last.
inline ConstView spanning(ConstView first, std::size_t rows, std::size_t pitch) {
  return {first.data(), ((rows - 1) * pitch) + first.count(), first.dtype(), first.device()};
}

}  // namespace meshard::kernels::cuda
