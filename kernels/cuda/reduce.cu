#include <bit>
#include <cmath>

#include "core/views.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/packs.cuh"
#include "kernels/integers.hpp"
#include "kernels/with_type.hpp"

namespace meshard::kernels::cuda {
namespace {

template <class Lane>
__device__ Lane combine(Op op, Lane left, Lane right) {
  if constexpr (std::is_integral_v<Lane>) {
    return combine_integers(op, left, right);
  } else {
    if (op == Op::sum) return left + right;
    if (op == Op::prod) return left * right;
    const bool left_is_less = left == right ? std::signbit(left) : left < right;
    return std::isnan(left) || (!std::isnan(right) && left_is_less == (op == Op::min)) ? left
                                                                                       : right;
  }
}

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

  const In* first;
  const In* other_place;
  Out* output;
  std::size_t pitch;
  std::size_t count;
  int terms;
  int elsewhere;
  Divisor divisor;
  bool accumulate;
  Op op;

  [[nodiscard]] __device__ const In* term(int number) const {
    return number == elsewhere ? other_place : first + (number * pitch);
  }

  __device__ void operator()(Thread thread) const {
    for_each_pack(thread, narrower_of(first, output), count, [&](auto width, std::size_t index) {
      constexpr std::size_t kWidth = decltype(width)::value;
      // Not from zero, which would lose the sign of a sum of negative zeros.
      const Pack<In, kWidth> values = load_pack(term(0) + index, width);
      Pack<Lane, kWidth> sums;
      for (std::size_t lane = 0; lane < kWidth; ++lane)
        sums.at[lane] = widen<Lane>(values.at[lane]);
      for (int number = 1; number < terms; ++number) {
        combine_pack(kAdds ? Op::sum : op, sums, term(number) + index);
      }
      if (kAdds && divisor != 1) {
        for (Lane& sum : sums.at) sum = static_cast<Lane>(sum / divisor);
      }
      if (kAdds && accumulate) combine_pack(Op::sum, sums, output + index);
      Pack<Out, kWidth> results;
      for (std::size_t lane = 0; lane < kWidth; ++lane)
        results.at[lane] = narrow<Out>(sums.at[lane]);
      store_pack(output + index, results);
    });
  }
};

template <class In, class Out, bool kAdds>
void launch_sum(cudaStream_t stream, const Reduction& reduction) {
  const View output = reduction.output;
  const ConstView other(reduction.other_place, reduction.elsewhere < 0 ? 0 : output.count(),
                        reduction.first.dtype());
  launch(stream, "reduce", grid_for(output.count(), kPackWidth<In, Out>),
         Sum<In, Out, kAdds>{static_cast<const In*>(reduction.first.data()),
                             static_cast<const In*>(other.data()), static_cast<Out*>(output.data()),
                             reduction.pitch, output.count(), reduction.terms, reduction.elsewhere,
                             static_cast<typename Sum<In, Out, kAdds>::Divisor>(reduction.divisor),
                             reduction.accumulate, reduction.op},
         {reads(spanning(reduction.first, reduction.terms, reduction.pitch)), reads(other),
          writes(output)});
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
    for_each_pack(thread, first, count, [&](auto width, std::size_t index) {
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
  if (is_complex(reduction.first.dtype())) reduction.pitch *= 2;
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
      !reduction.accumulate) {
    cast(stream, reduction.first, reduction.output);
  } else if (is_castable_float(input)) {
    with_float_type(input, [&]<class In>(In) {
      with_float_type(reduction.output.dtype(),
                      [&]<class Out>(Out) { sum_as<In, Out>(stream, reduction); });
    });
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
