#include <array>
#include <bit>

#include "core/views.hpp"
#include "kernels/combine.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/packs.cuh"
#include "kernels/with_type.hpp"

namespace meshard::kernels::cuda {
namespace {

constexpr int kTermsInFlight = 8;

// With eight terms, these blocks have 2 MiB of loads in flight. That covers NVLink's 450 GB/s for
// more than 4 microseconds, which is about twice its latency.
constexpr unsigned kBlocksForPeers = 64;

template <class Lane, std::size_t kWidth, class T>
__device__ void combine_pack(Op op, Pack<Lane, kWidth>& results, const T* first) {
  const Pack<T, kWidth> values = load_pack(first, Width<kWidth>{});
  for (std::size_t lane = 0; lane < kWidth; ++lane) {
    results.at[lane] = combine(op, results.at[lane], widen<Lane>(values.at[lane]));
  }
}

/// Sums have a kernel of their own, which does not look at the op.
template <class In, class Out, bool kAdds>
struct Sum {
  using Lane = std::conditional_t<std::is_integral_v<In>, In, LaneFor<In, Out>>;
  using Divisor = std::conditional_t<std::is_integral_v<In>, int, Lane>;

  /// From the input, since most of the bytes are the terms'.
  static constexpr std::size_t kWidth = kPackWidth<In>;

  const In* first;
  const In* other_place;
  Out* output;
  std::size_t pitch;
  std::size_t count;
  Rows rows;
  int terms;
  int elsewhere;
  Divisor divisor;
  Divisor factor;
  bool accumulate;
  bool are_aligned_alike;  ///< The terms.
  Op op;

  [[nodiscard]] __device__ const In* term(int number) const {
    return number == elsewhere ? other_place : first + (number * pitch);
  }

  // Not from zero, which would lose the sign of a sum of negative zeros.
  template <std::size_t kLanes>
  __device__ void add_term(int number, Pack<Lane, kLanes>& sums,
                           const Pack<In, kLanes>& values) const {
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      const Lane value = widen<Lane>(values.at[lane]);
      sums.at[lane] = number == 0 ? value : combine(kAdds ? Op::sum : op, sums.at[lane], value);
    }
  }

  /// For aligned packs. A read from another GPU takes microseconds, so the loads come first.
  __device__ void add_in_batches(Pack<Lane, kWidth>& sums, std::size_t offset) const {
    for (int done = 0; done < terms; done += kTermsInFlight) {
      Pack<LoadedPack<In, kWidth>, kTermsInFlight> loaded{};
      MESHARD_UNROLL
      for (int next = 0; next < kTermsInFlight; ++next) {
        if (done + next < terms) loaded.at[next].load_from(term(done + next) + offset);
      }
      MESHARD_UNROLL
      for (int next = 0; next < kTermsInFlight; ++next) {
        if (done + next < terms) add_term(done + next, sums, loaded.at[next].unpack());
      }
    }
  }

  template <std::size_t kLanes>
  [[nodiscard]] __device__ Pack<Lane, kLanes> add_terms(std::size_t offset) const {
    Pack<Lane, kLanes> sums{};
    if constexpr (kLanes > 1 && kAdds && !std::is_integral_v<In>) {
      if (are_aligned_alike) {
        add_in_batches(sums, offset);
        return sums;
      }
    }
    for (int number = 0; number < terms; ++number) {
      add_term(number, sums, load_pack(term(number) + offset, Width<kLanes>{}));
    }
    return sums;
  }

  template <std::size_t kLanes>
  __device__ void finish(Pack<Lane, kLanes> sums, Out* place) const {
    if (kAdds && divisor != 1) {
      for (Lane& sum : sums.at) sum = static_cast<Lane>(sum / divisor);
    }
    if (kAdds && factor != 1) {
      for (Lane& sum : sums.at) sum = static_cast<Lane>(sum * factor);
    }
    if (!kAdds && op >= Op::logical_and && op <= Op::logical_xor) {
      for (Lane& sum : sums.at) sum = sum != 0 ? 1 : 0;
    }
    if (kAdds && accumulate) combine_pack(Op::sum, sums, place);
    Pack<Out, kLanes> results;
    for (std::size_t lane = 0; lane < kLanes; ++lane) results.at[lane] = narrow<Out>(sums.at[lane]);
    store_pack(place, results);
  }

  __device__ void operator()(Thread thread) const {
    for (std::size_t row = thread.row; row < rows.count; row += thread.rows) {
      const std::size_t start = row * rows.input_pitch;
      Out* to = output + (row * rows.output_pitch);
      for_each_pack<kWidth>(thread, term(0) + start, count, [&](auto width, std::size_t index) {
        finish(add_terms<decltype(width)::value>(start + index), to + index);
      });
    }
  }
};

template <class T>
struct ChooseLocated {
  const T* first;
  const T* other_place;
  T* output;
  std::size_t pitch;
  std::size_t count;
  Rows rows;
  int terms;
  int elsewhere;
  Op op;

  __device__ void operator()(Thread thread) const {
    for (std::size_t row = thread.row; row < rows.count; row += thread.rows) {
      for (std::size_t index = thread.index; index < count; index += thread.count) {
        T result{};
        for (int number = 0; number < terms; ++number) {
          const T* const term = number == elsewhere ? other_place : first + (number * pitch);
          const T value = load(term + (row * rows.input_pitch) + index);
          result = number == 0 ? value : combine(op, result, value);
        }
        store(output + (row * rows.output_pitch) + index, result);
      }
    }
  }
};

/// Of `terms` terms, of which the first starts at `start`.
template <class In>
Footprint reads_terms(const Reduction& reduction, const In* start, int terms) {
  return {start,
          reduction.output.count() * sizeof(In),
          /*writes=*/false,
          {reduction.rows.count, reduction.rows.input_pitch * sizeof(In)},
          {static_cast<std::size_t>(terms), reduction.pitch * sizeof(In)}};
}

template <class In>
std::array<Footprint, 4> footprints_of(const Reduction& reduction) {
  const auto* first = static_cast<const In*>(reduction.first.data());
  const bool has_other = reduction.elsewhere >= 0;
  const auto* other = has_other ? static_cast<const In*>(reduction.other_place) : first;
  const int after = reduction.elsewhere + 1;
  return {reads_terms(reduction, first, std::max(reduction.elsewhere, 0)),
          reads_terms(reduction, other, has_other ? 1 : 0),
          reads_terms(reduction, first + (after * reduction.pitch), reduction.terms - after),
          in_rows(writes(reduction.output), reduction.output.dtype(), reduction.rows.count,
                  reduction.rows.output_pitch)};
}

template <class T>
void choose_located(cudaStream_t stream, const Reduction& reduction) {
  const std::size_t count = reduction.output.count();
  launch(stream, "choose_located", grid_for_rows(reduction.rows.count, count, 1),
         ChooseLocated<T>{static_cast<const T*>(reduction.first.data()),
                          static_cast<const T*>(reduction.other_place),
                          static_cast<T*>(reduction.output.data()), reduction.pitch, count,
                          reduction.rows, reduction.terms, reduction.elsewhere, reduction.op},
         footprints_of<T>(reduction));
}

template <class In, class Out, bool kAdds>
void launch_sum(cudaStream_t stream, const Reduction& reduction) {
  using Body = Sum<In, Out, kAdds>;
  const View output = reduction.output;
  const Rows rows = reduction.rows;
  const auto* first = static_cast<const In*>(reduction.first.data());
  const bool has_other = reduction.elsewhere >= 0;
  const auto* other = has_other ? static_cast<const In*>(reduction.other_place) : first;
  const std::uintptr_t distance =
      reinterpret_cast<std::uintptr_t>(other) - reinterpret_cast<std::uintptr_t>(first);
  const unsigned most_blocks = reduction.reads_peers ? kBlocksForPeers * kTermsInFlight /
                                                           std::min(reduction.terms, kTermsInFlight)
                                                     : kMostBlocks;
  const Body body{
      .first = first,
      .other_place = other,
      .output = static_cast<Out*>(output.data()),
      .pitch = reduction.pitch,
      .count = output.count(),
      .rows = rows,
      .terms = reduction.terms,
      .elsewhere = reduction.elsewhere,
      .divisor = static_cast<typename Body::Divisor>(reduction.divisor),
      .factor = static_cast<typename Body::Divisor>(reduction.factor),
      .accumulate = reduction.accumulate,
      .are_aligned_alike = (distance | (reduction.pitch * sizeof(In))) % kVectorBytes == 0,
      .op = reduction.op};
  launch(stream, reduction.reads_peers ? "reduce_from_peers" : "reduce",
         grid_for_rows(rows.count, output.count(), Body::kWidth, most_blocks), body,
         footprints_of<In>(reduction));
}

template <class In, class Out>
void sum_as(cudaStream_t stream, const Reduction& reduction) {
  if (detail::adds(reduction.op)) {
    launch_sum<In, Out, true>(stream, reduction);
  } else {
    launch_sum<In, Out, false>(stream, reduction);
  }
}

/// The tree's levels below `top`, each sum in the place of its left term. A thread keeps to its own
/// elements in all terms, so the levels need no barrier.
template <class T>
struct Fold {
  T* first;
  std::size_t pitch;
  std::size_t count;
  int terms;
  int top;
  Op op;

  __device__ void operator()(Thread thread) const {
    for_each_pack<kPackWidth<T>>(thread, first, count, [&](auto width, std::size_t index) {
      for (int stride = 1; stride < top; stride *= 2) {
        for (int left = 0; left + stride < terms; left += 2 * stride) {
          T* place = first + (left * pitch) + index;
          auto sums = load_pack(place, width);
          combine_pack(op, sums, place + (stride * pitch));
          store_pack(place, sums);
        }
      }
    });
  }
};

template <class T>
void fold_as(cudaStream_t stream, const Reduction& reduction, int top) {
  const ConstView first = reduction.first;
  launch(stream, "fold", grid_for(first.count(), kPackWidth<T>),
         Fold<T>{static_cast<T*>(const_cast<void*>(first.data())), reduction.pitch, first.count(),
                 reduction.terms, top, detail::adds(reduction.op) ? Op::sum : reduction.op},
         {writes(spanning(first, reduction.terms, reduction.pitch))});
}

Reduction of_reals(Reduction reduction) {
  if (is_complex(reduction.first.dtype())) {
    reduction.pitch *= 2;
    reduction.rows.input_pitch *= 2;
    reduction.rows.output_pitch *= 2;
  }
  reduction.first = detail::as_real(reduction.first);
  reduction.output = detail::as_real(reduction.output);
  return reduction;
}

}  // namespace

void reduce(cudaStream_t stream, Reduction reduction) {
  reduction = of_reals(reduction);
  if (reduction.output.count() == 0) return;
  const DType input = reduction.first.dtype();
  if (reduction.terms == 1 && reduction.elsewhere < 0 && reduction.divisor == 1 &&
      reduction.factor == 1 && !reduction.accumulate && !detail::is_logical(reduction.op)) {
    cast(stream, reduction.first, reduction.output, reduction.rows);
  } else if (is_castable_float(input)) {
    with_float_type(input, [&]<class In>(In) {
      with_float_type(reduction.output.dtype(),
                      [&]<class Out>(Out) { sum_as<In, Out>(stream, reduction); });
    });
  } else if (detail::is_located(input)) {
    with_located_type(input, [&]<class T>(T) { choose_located<T>(stream, reduction); });
  } else {
    with_integer_type(input, [&]<class T>(T) { sum_as<T, T>(stream, reduction); });
  }
}

void reduce_as_tree(cudaStream_t stream, Reduction reduction) {
  reduction = of_reals(reduction);
  // Up to three terms, and for integers, the tree gives what adding in a row does.
  if (reduction.terms > 3 && is_castable_float(reduction.first.dtype()) &&
      reduction.output.count() > 0) {
    const auto top = static_cast<int>(std::bit_floor(static_cast<unsigned>(reduction.terms - 1)));
    if (reduction.first.dtype() == DType::f64) {
      fold_as<double>(stream, reduction, top);
    } else {
      fold_as<float>(stream, reduction, top);
    }
    reduction.terms = 2;
    reduction.pitch *= top;
  }
  reduce(stream, reduction);
}

}  // namespace meshard::kernels::cuda
