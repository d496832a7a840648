// Sums and extremes of distributed tensors. Each rank computes its share exactly, on its tensors'
// device, and one all_reduce on the host merges all shares.

#include "meshard/statistics.hpp"

#include <bit>
#include <limits>
#include <numeric>

#include "core/text.hpp"
#include "kernels/exact_sum.hpp"
#include "kernels/launch.hpp"
#include "layout/boxes.hpp"
#include "tensor/tensor_state.hpp"

namespace meshard {
namespace detail {
namespace {

using Kind = Statistic::Kind;
using kernels::ExactSum;
using Lane = ExactSum::Lane;

// A GPU's threads spread their atomic additions over so many copies of a sum. With 2^31 additions
// to each, that is enough for kMostOnAGpu elements.
constexpr std::size_t kCopiesOnAGpu = 64;
constexpr std::size_t kMostOnAGpu = std::size_t{1} << 35;

// The lane of an extreme: its mark, whether it holds anything, the key, and the complement of the
// element's row-major index.
constexpr int kIndexBits = 56;
constexpr std::uint64_t kIndexMask = (std::uint64_t{1} << kIndexBits) - 1;
constexpr std::uint64_t kMark = std::uint64_t{1} << 63;
constexpr std::uint64_t kIsPresent = std::uint64_t{1} << kIndexBits;

bool is_extreme(Kind kind) { return kind >= Kind::max_norm; }

kernels::Extreme extreme_of(Kind kind) {
  if (kind == Kind::max_norm) return kernels::Extreme::magnitude;
  return kind == Kind::min ? kernels::Extreme::min : kernels::Extreme::max;
}

/// The exact sums of a statistic: one for each part of a complex result.
std::size_t sums_of(const Statistic& statistic) {
  if (is_extreme(statistic.kind)) return 0;
  return is_complex(statistic.tensor.dtype()) && statistic.kind != Kind::norm ? 2 : 1;
}

std::size_t lanes_of(const Statistic& statistic) {
  return std::max<std::size_t>(sums_of(statistic) * ExactSum::kLanes, 1);
}

bool have_same_ranks(const Mesh& first, const Mesh& second) {
  return first.ranks() == second.ranks() ||
         std::ranges::is_permutation(first.ranks(), second.ranks());
}

void check_second_factor(const TensorState& x, const TensorState& y) {
  if (&x.environment() != &y.environment() || !x.distribution.cuts_like(y.distribution) ||
      x.memory.device() != y.memory.device()) {
    refuse(
        "a dot product needs two tensors that lie alike, but one is {}, and the other {}; "
        "redistribute one first",
        x.describe_form(), y.describe_form());
  }
  if (!castable(x.memory.dtype(), y.memory.dtype())) {
    refuse(
        "a dot product needs two real floats, two complex dtypes or one dtype, but has {} and {}",
        name_of(x.memory.dtype()), name_of(y.memory.dtype()));
  }
}

void check(const Statistic& statistic, const TensorState& first) {
  const TensorState& tensor = Access::state(statistic.tensor);
  const DType dtype = tensor.memory.dtype();
  if (statistic.kind > Kind::max) refuse("the kind of statistic is unknown");
  if (&tensor.environment() != &first.environment() || !have_same_ranks(tensor.mesh, first.mesh))
    refuse("statistics that share a collective need tensors on the same ranks");
  if (statistic.kind == Kind::dot) check_second_factor(tensor, Access::state(statistic.other));
  if (!statistic.tensor.layout().partial().empty() ||
      (statistic.kind == Kind::dot && !statistic.other.layout().partial().empty()))
    refuse("the tensor has partial axes, so its ranks hold only terms; redistribute it first");
  if (dtype > DType::boolean) refuse("{} has no arithmetic", name_of(dtype));
  if (is_extreme(statistic.kind) && is_complex(dtype))
    refuse("complex numbers have no min, max or max norm");
  if (statistic.kind >= Kind::min && element_count(tensor.distribution.shape()) == 0)
    refuse("the shape [{}] has no elements, and so no min or max",
           join(tensor.distribution.shape()));
  if (tensor.memory.device() == Device::host) return;
  tensor.environment().device(Device::cuda).refuse_capture("a statistic of a tensor");
  if (tensor.count > kMostOnAGpu)
    refuse("a GPU can add up {} elements, but holds {}", kMostOnAGpu, tensor.count);
}

/// The part's elements in both tensors. A sum may take them in any order, so it follows the memory.
kernels::BoxCopy box_of(const TensorState& x, const TensorState& y, bool in_any_order) {
  const std::size_t dims = x.strides.size();
  std::array<std::size_t, kMostDimensions> order{};
  std::iota(order.begin(), order.end(), 0);
  // A heap sort, because GCC 12 warns that std::sort might index past so short an array.
  if (const std::span used = std::span(order).first(dims); in_any_order) {
    std::ranges::partial_sort(used, used.end(), std::greater(),
                              [&](std::size_t dim) { return x.strides[dim]; });
  }
  std::array<std::array<std::int64_t, kMostDimensions>, 3> lists{};
  for (std::size_t dim = 0; dim < dims; ++dim) {
    lists[0][dim] = x.box.shape[order[dim]];
    lists[1][dim] = x.strides[order[dim]];
    lists[2][dim] = y.strides[order[dim]];
  }
  return kernels::BoxCopy::of(std::span(lists[0]).first(dims), {0, lists[1]}, {0, lists[2]});
}

/// One rank's share of one statistic.
class Share {
 public:
  explicit Share(const Statistic& statistic)
      : kind_(statistic.kind),
        sums_(sums_of(statistic)),
        x_(Access::state(statistic.tensor)),
        y_(kind_ == Kind::dot ? Access::state(statistic.other) : x_),
        copies_(x_.memory.device() == Device::host ? 1 : kCopiesOnAGpu) {}

  void compute(std::span<Lane> lanes) const {
    if (is_extreme(kind_)) lanes[0].index = static_cast<std::int64_t>(kMark);
    if (x_.count == 0 || !x_.distribution.is_in_first_replica(x_.rank())) return;
    const std::size_t count =
        is_extreme(kind_) ? kernels::kExtremeWords : sums_ * copies_ * kernels::kSumWords;
    std::array<std::int64_t, std::size_t{2} * kernels::kSumWords> on_stack{};
    const std::span words = copies_ == 1 ? std::span(on_stack).first(count) : run_on_gpu(count);
    if (copies_ == 1) launch(x_.environment().host().caller_stream(), words);
    if (is_extreme(kind_)) {
      const auto key = static_cast<std::uint64_t>(words[0]);
      const std::uint64_t index = flat_index_of(x_.distribution.shape(), x_.box, ~words[1]);
      lanes[0] = {static_cast<std::int64_t>((key << kIndexBits) | (kIndexMask - index)),
                  static_cast<std::int64_t>(kMark | kIsPresent | (key >> (64 - kIndexBits)))};
    }
    for (std::size_t part = 0; part < sums_; ++part) {
      ExactSum sum;
      for (std::size_t copy = 0; copy < copies_; ++copy)
        sum.add(words.subspan(((part * copies_) + copy) * kernels::kSumWords)
                    .first<kernels::kSumWords>());
      sum.to_lanes(lanes.subspan(part * ExactSum::kLanes).first<ExactSum::kLanes>());
    }
  }

 private:
  [[nodiscard]] std::span<std::int64_t> run_on_gpu(std::size_t count) const {
    AnyDevice& gpu = x_.environment().device(Device::cuda);
    // The tensor keeps them, because allocating waits for all work on the GPU.
    auto& [on_gpu, on_host] = x_.sum_workspace;
    if (!on_host || on_host->view().count() < count) {
      on_gpu = gpu.allocate(count, DType::i64);
      on_host = gpu.allocate_pinned(count, DType::i64);
    }
    DeviceStream& stream = gpu.caller_stream();
    const View words = on_gpu->view().slice(0, count);
    const View result = on_host->view().slice(0, count);
    kernels::launcher_for(stream).zero(stream, words);
    launch(stream, words);
    kernels::launcher_for(stream).cast(stream, words, result);
    stream.synchronize();
    return result.as<std::int64_t>();
  }

  void launch(DeviceStream& stream, View words) const {
    const kernels::Launcher& launcher = kernels::launcher_for(stream);
    const kernels::BoxCopy box = box_of(x_, y_, !is_extreme(kind_));
    if (is_extreme(kind_)) {
      launcher.find_extreme(stream, x_.view(), box, extreme_of(kind_), words);
      return;
    }
    const bool multiplies = kind_ == Kind::dot || kind_ == Kind::norm;
    const auto add = [&](std::size_t part, const kernels::BoxCopy& terms, bool is_negated = false) {
      const std::size_t length = words.count() / sums_;
      launcher.add_products(
          stream, {as_real(x_.view()), multiplies ? as_real(y_.view()) : View(), terms, is_negated},
          words.slice(part * length, length));
    };
    if (!is_complex(x_.memory.dtype())) {
      add(0, box);
      return;
    }
    // The real part of conj(x) * y is the sum of the products of like halves.
    add(0, multiplies ? box.in_halves() : box.of_halves(0, 0));
    if (sums_ == 1) return;
    add(1, multiplies ? box.of_halves(0, 1) : box.of_halves(1, 1));
    if (multiplies) add(1, box.of_halves(1, 0), /*is_negated=*/true);
  }

  Kind kind_;
  std::size_t sums_;
  const TensorState& x_;
  const TensorState& y_;
  std::size_t copies_;
};

/// The reverse of kernels::key_of. An integer is rounded as a sum is.
double value_of_key(std::uint64_t key, Kind kind, DType dtype) {
  if (is_castable_float(dtype) && key == UINT64_MAX)
    return std::numeric_limits<double>::quiet_NaN();
  if (kind == Kind::min) key = ~key;
  if (is_castable_float(dtype))
    return std::bit_cast<double>((key & kMark) != 0 ? key ^ kMark : ~key);
  const bool is_signed =
      dtype == DType::i8 || dtype == DType::i16 || dtype == DType::i32 || dtype == DType::i64;
  // A cast would round in the direction that the application has set.
  const ExactSum sum =
      ExactSum::of(is_signed && kind != Kind::max_norm
                       ? kernels::ExactNumber::of(static_cast<std::int64_t>(key ^ kMark))
                       : kernels::ExactNumber::of(key));
  return sum.divided_by(1);
}

StatisticValue result_of(const Statistic& statistic, std::span<const Lane> lanes) {
  const Shape& shape = statistic.tensor.shape();
  if (!is_extreme(statistic.kind)) {
    const auto part = [&](std::size_t index) {
      const ExactSum sum =
          ExactSum::from_lanes(lanes.subspan(index * ExactSum::kLanes).first<ExactSum::kLanes>());
      if (statistic.kind == Kind::norm) return sum.square_root();
      return sum.divided_by(statistic.kind == Kind::mean ? element_count(shape) : 1);
    };
    return {.value = part(0), .imaginary = sums_of(statistic) == 2 ? part(1) : 0};
  }
  const auto low = static_cast<std::uint64_t>(lanes[0].value);
  const auto high = static_cast<std::uint64_t>(lanes[0].index);
  if ((high & kIsPresent) == 0) return {};
  StatisticValue result{.value = value_of_key((high << (64 - kIndexBits)) | (low >> kIndexBits),
                                              statistic.kind, statistic.tensor.dtype()),
                        .place = Shape(shape.size())};
  auto index = static_cast<std::int64_t>(~low & kIndexMask);
  for (std::size_t dim = shape.size(); dim-- > 0; index /= shape[dim])
    result.place[dim] = index % shape[dim];
  return result;
}

double real_value(const Statistic& statistic, Caller caller) {
  if (sums_of(statistic) == 2)
    refuse("the tensor is complex, and so is the result; get it from meshard::evaluate");
  return evaluate({statistic}, caller)[0].value;
}

}  // namespace
}  // namespace detail

std::vector<StatisticValue> evaluate(const std::vector<Statistic>& statistics, Caller caller) {
  if (statistics.empty()) return {};
  const detail::TensorState& first = detail::Access::state(statistics[0].tensor);
  if (!first.participants) {
    const detail::SetupLock setting_up = first.environment().lock_setup();
    first.participants = detail::union_group(first.mesh, first.mesh);
  }
  detail::Communicator* const group = first.participants.get();
  std::vector<detail::Lane> lanes;
  std::uint64_t print = 0;
  try {
    for (const Statistic& each : statistics) detail::check(each, first);
    for (const Statistic& each : statistics) {
      lanes.resize(lanes.size() + detail::lanes_of(each));
      detail::Share(each).compute(std::span(lanes).last(detail::lanes_of(each)));
      print = detail::mix(detail::mix(print, static_cast<std::uint64_t>(each.kind)),
                          detail::Access::state(each.tensor).print);
    }
  } catch (const Error& error) {
    first.environment().park_progress_thread();
    if (group != nullptr) group->announce_refusal(error);
    throw;
  }
  if (group == nullptr)
    return std::vector<StatisticValue>(statistics.size(),
                                       {.value = std::numeric_limits<double>::quiet_NaN()});

  // Only an average divides, but the ranks compare the divisor.
  group->submit({.collective = detail::Collective::all_reduce,
                 .input = lanes,
                 .output = lanes,
                 .op = detail::kMergeStatistics,
                 .divisor = static_cast<double>((print >> 12) + 1)},
                {.caller = caller}, nullptr);
  std::vector<StatisticValue> values;
  values.reserve(statistics.size());
  std::span<const detail::Lane> rest = lanes;
  for (const Statistic& each : statistics) {
    values.push_back(detail::result_of(each, rest));
    rest = rest.subspan(detail::lanes_of(each));
  }
  return values;
}

double DistTensor::sum(Caller caller) const {
  return detail::real_value(Statistic::sum(*this), caller);
}
double DistTensor::mean(Caller caller) const {
  return detail::real_value(Statistic::mean(*this), caller);
}
double DistTensor::dot(const DistTensor& other, Caller caller) const {
  return detail::real_value(Statistic::dot(*this, other), caller);
}
double DistTensor::norm(Norm kind, Caller caller) const {
  return detail::real_value(Statistic::norm(*this, kind), caller);
}
StatisticValue DistTensor::min(Caller caller) const {
  return evaluate({Statistic::min(*this)}, caller)[0];
}
StatisticValue DistTensor::max(Caller caller) const {
  return evaluate({Statistic::max(*this)}, caller)[0];
}

}  // namespace meshard
