#include <cfloat>
#include <cmath>

#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/pieces.cuh"

namespace meshard::kernels::cuda {
namespace {

struct Squares {
  __device__ static double of(double value) { return value * value; }
  __device__ static double combine(double left, double right) { return left + right; }
};

struct Magnitudes {
  __device__ static double of(double value) { return fabs(value); }
  /// Passes NaN on, which fmax does not.
  __device__ static double combine(double left, double right) {
    return left > right || !(left >= 0) ? left : right;
  }
};

template <class Measure>
struct MeasureBlocks {
  Pieces<Floats> pieces;
  double* partials;

  __device__ void operator()(Thread thread) const {
    double result = 0;
    pieces.for_each(thread, [&](auto width, std::size_t index, const Floats& piece) {
      const auto pack = piece.get(index, width);
      for (const float element : pack.at) result = Measure::combine(result, Measure::of(element));
    });
    store_block_result<Measure>(partials + thread.block, result);
  }
};

// A second launch, where atomic additions would make the order a matter of timing.
template <class Measure>
struct CombinePartials {
  double* workspace;  ///< The result so far, and then the partials.
  std::size_t count;

  __device__ void operator()(Thread thread) const {
    double result = 0;
    for (std::size_t index = thread.index; index < count; index += thread.count) {
      result = Measure::combine(result, load(workspace + index));
    }
    store_block_result<Measure>(workspace, result);
  }
};

struct AddDistinct {
  const double* sums;
  std::size_t count;
  std::size_t width;
  double* total;

  __device__ void operator()(Thread thread) const {
    double result = thread.index == 0 ? load(total) : 0;
    for (std::size_t index = thread.index; index < count; index += thread.count) {
      const double sum = load(sums + index);
      std::size_t earlier = index - (index % width);
      while (earlier < index && !is_same_sum(load(sums + earlier), sum)) ++earlier;
      if (earlier == index) result += sum;
    }
    store_block_result<Squares>(total, result);
  }
};

struct Clip {
  Pieces<Floats> pieces;
  const double* measure;
  Norm kind;
  double max_norm;

  __device__ void operator()(Thread thread) const {
    const double norm = kind == Norm::two ? sqrt(load(measure)) : load(measure);
    const double factor = max_norm / (norm + 1e-6);
    if (!(norm <= DBL_MAX && factor < 1)) return;
    pieces.for_each(thread, [&](auto width, std::size_t index, const Floats& piece) {
      auto pack = piece.get(index, width);
      for (float& value : pack.at) value *= static_cast<float>(factor);
      piece.put(index, pack);
    });
  }
};

struct Normalize {
  Floats values;
  std::size_t count;
  const double* squares;
  double least_norm;

  __device__ void operator()(Thread thread) const {
    const double norm = sqrt(load(squares));
    const auto factor = static_cast<float>(1 / (norm < least_norm ? least_norm : norm));
    // Without an anchor, packs start at the first element.
    for_each_pack<kPieceWidth>(thread, static_cast<const float*>(nullptr), count,
                               [&](auto width, std::size_t index) {
                                 auto pack = values.get(index, width);
                                 for (float& value : pack.at) value *= factor;
                                 values.put(index, pack);
                               });
  }
};

template <class Measure>
void measure_by(cudaStream_t stream, std::span<const View> pieces, View workspace) {
  auto* const result = static_cast<double*>(workspace.data());
  in_batches<Floats>(
      pieces,
      [](Batch<Floats>& batch, View piece) {
        batch.add(Floats::of(piece), piece.count());
        batch.touch(reads(piece));
      },
      [&](Batch<Floats>& batch) {
        const Grid grid = batch.grid(kNormWorkspace - 1);
        batch.touch(writes(workspace.slice(1, grid.blocks)));
        launch(stream, "measure", grid, MeasureBlocks<Measure>{batch.pieces, result + 1},
               batch.footprints());
        launch(stream, "combine_partials", Grid{},
               CombinePartials<Measure>{result, 1 + grid.blocks},
               {writes(workspace.slice(0, 1 + grid.blocks))});
      });
}

}  // namespace

void measure(cudaStream_t stream, std::span<const View> pieces, Norm kind, View workspace) {
  kind == Norm::two ? measure_by<Squares>(stream, pieces, workspace)
                    : measure_by<Magnitudes>(stream, pieces, workspace);
}

void normalize(cudaStream_t stream, View values, ConstView squares, double least_norm) {
  launch(stream, "normalize", grid_for(values.count(), kPieceWidth),
         Normalize{Floats::of(values), values.count(), static_cast<const double*>(squares.data()),
                   least_norm},
         {reads(squares), writes(values)});
}

void add_distinct(cudaStream_t stream, ConstView sums, std::size_t width, View total) {
  launch(stream, "add_distinct", Grid{},
         AddDistinct{static_cast<const double*>(sums.data()), sums.count(), width,
                     static_cast<double*>(total.data())},
         {reads(sums), writes(total)});
}

void clip(cudaStream_t stream, std::span<const View> pieces, ConstView measured, Norm kind,
          double max_norm) {
  in_batches<Floats>(
      pieces,
      [](Batch<Floats>& batch, View piece) {
        batch.add(Floats::of(piece), piece.count());
        batch.touch(writes(piece));
      },
      [&](Batch<Floats>& batch) {
        batch.touch(reads(measured));
        launch(stream, "clip", batch.grid(),
               Clip{batch.pieces, static_cast<const double*>(measured.data()), kind, max_norm},
               batch.footprints());
      });
}

}  // namespace meshard::kernels::cuda
