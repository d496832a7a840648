#pragma once

#include <array>
#include <span>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/packs.cuh"

// One launch for many arrays of any 16 or 32-bit float. Their list is the kernel's argument, so it
// can change from step to step without a copy to the GPU.

namespace meshard::kernels::cuda {

inline constexpr std::size_t kPieceWidth = kPackWidth<float>;

/// An array that is read and written as f32.
struct Floats {
  static Floats of(View view) { return {view.data(), view.dtype()}; }

  template <std::size_t kWidth>
  [[nodiscard]] __device__ Pack<float, kWidth> get(std::size_t index, Width<kWidth> width) const {
    if (dtype == DType::f32) return load_pack(static_cast<float*>(data) + index, width);
    if (dtype == DType::f16)
      return as<float>(load_pack(static_cast<Float16*>(data) + index, width));
    return as<float>(load_pack(static_cast<BFloat16*>(data) + index, width));
  }

  template <std::size_t kWidth>
  __device__ void put(std::size_t index, const Pack<float, kWidth>& pack) const {
    if (dtype == DType::f32) {
      store_pack(static_cast<float*>(data) + index, pack);
    } else if (dtype == DType::f16) {
      store_pack(static_cast<Float16*>(data) + index, as<Float16>(pack));
    } else {
      store_pack(static_cast<BFloat16*>(data) + index, as<BFloat16>(pack));
    }
  }

  template <class Out, class In, std::size_t kWidth>
  __device__ static Pack<Out, kWidth> as(const Pack<In, kWidth>& pack) {
    Pack<Out, kWidth> result;
    for (std::size_t lane = 0; lane < kWidth; ++lane) result.at[lane] = convert<Out>(pack.at[lane]);
    return result;
  }

  void* data;
  DType dtype;
};

/// As many pieces as one launch takes. The grid walks over their packs as over one array's.
template <class Piece>
struct Pieces {
  struct Entry {
    Piece piece;
    std::size_t count;
    std::size_t first_pack;
  };

  static constexpr std::size_t kMost = 4000 / sizeof(Entry);

  /// Calls body(Width, index, piece).
  template <class Body>
  __device__ void for_each(Thread thread, Body body) const {
    unsigned low = 0;
    for (std::size_t pack = thread.index; pack < packs; pack += thread.count) {
      for (unsigned high = size; high - low > 1;) {
        const unsigned middle = (low + high) / 2;
        (entries[middle].first_pack <= pack ? low : high) = middle;
      }
      const Entry& entry = entries[low];
      const std::size_t index = (pack - entry.first_pack) * kPieceWidth;
      if (index + kPieceWidth <= entry.count) {
        body(Width<kPieceWidth>{}, index, entry.piece);
        continue;
      }
      for (std::size_t single = index; single < entry.count; ++single) {
        body(Width<1>{}, single, entry.piece);
      }
    }
  }

  Entry entries[kMost];  // NOLINT(modernize-avoid-c-arrays): std::array's members are host code.
  unsigned size;
  std::size_t packs;
};

/// The pieces of the next launch, and the memory that it touches.
template <class Piece>
class Batch {
 public:
  void add(const Piece& piece, std::size_t count) {
    pieces.entries[pieces.size++] = {piece, count, pieces.packs};
    pieces.packs += detail::ceil_div(count, kPieceWidth);
  }
  void touch(Footprint footprint) { footprints_[touched_++] = footprint; }

  [[nodiscard]] Grid grid(unsigned most = kMostBlocks) const {
    return grid_for(pieces.packs, 1, most);
  }
  [[nodiscard]] Footprints footprints() const { return std::span(footprints_).first(touched_); }

  Pieces<Piece> pieces{};

 private:
  std::array<Footprint, 6 * Pieces<Piece>::kMost> footprints_{};
  std::size_t touched_ = 0;
};

/// Calls list(batch, job) for each job, and run(batch) for each batch that they fill.
template <class Piece, class Job, class List, class Run>
void in_batches(std::span<const Job> jobs, const List& list, const Run& run) {
  for (std::size_t first = 0; first < jobs.size(); first += Pieces<Piece>::kMost) {
    Batch<Piece> batch;
    for (const Job& job :
         jobs.subspan(first, std::min(Pieces<Piece>::kMost, jobs.size() - first))) {
      list(batch, job);
    }
    run(batch);
  }
}

}  // namespace meshard::kernels::cuda
