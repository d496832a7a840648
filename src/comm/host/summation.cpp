#include "comm/host/summation.hpp"

#include <algorithm>
#include <array>

#include "core/arithmetic.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kTile = 1024;

}  // namespace

Summation::Summation(const Members& members) : members_(members) {
  if (members.nodes.size() == 1) return;
  partials_.resize(members.nodes.size() * kTile);
  terms_.reserve(members.size());
}

void Summation::run(const kernels::host::Reduction& reduction) {
  const std::size_t count = reduction.output.count();
  if (members_.nodes.size() == 1) {
    kernels::host::reduce(reduction);
    return;
  }
  for (std::size_t first = 0; first < count; first += kTile) {
    run_tile(reduction, first, std::min(kTile, count - first));
  }
}

void Summation::run_tile(const kernels::host::Reduction& reduction, std::size_t first,
                         std::size_t count) {
  const DType wide = accumulator_of(reduction.input_dtype, reduction.output.dtype());
  const auto partial = [&](std::size_t node) {
    return View(&partials_[node * kTile], count, wide);
  };
  const std::size_t nodes = members_.nodes.size();

  for (std::size_t node = 0; node < nodes; ++node) {
    terms_.clear();
    for (const int member : members_.nodes[node]) {
      terms_.push_back(static_cast<const std::byte*>(reduction.inputs[member]) +
                       (first * size_of(reduction.input_dtype)));
    }
    kernels::host::reduce(
        {.inputs = terms_, .input_dtype = reduction.input_dtype, .output = partial(node)});
  }
  for (std::size_t stride = 1; stride < nodes; stride *= 2) {
    for (std::size_t node = 0; node + stride < nodes; node += 2 * stride) {
      const std::array<const void*, 2> pair = {partial(node).data(), partial(node + stride).data()};
      kernels::host::reduce({.inputs = pair, .input_dtype = wide, .output = partial(node)});
    }
  }
  const std::array<const void*, 1> total = {partial(0).data()};
  kernels::host::reduce({.inputs = total,
                         .input_dtype = wide,
                         .output = reduction.output.slice(first, count),
                         .divisor = reduction.divisor,
                         .accumulate = reduction.accumulate});
}

}  // namespace meshard::detail
