// Filling a tensor from a function, or with random numbers.

#include <cmath>
#include <cstring>

#include "kernels/host/kernels.hpp"
#include "kernels/launch.hpp"
#include "layout/boxes.hpp"
#include "tensor/tensor_state.hpp"

namespace meshard {

using detail::Access;
using detail::TensorState;

namespace {

/// The rank's part as the output, and a dense array of its shape as the input.
kernels::BoxTable table_of(const TensorState& tensor, std::size_t step) {
  const std::vector dense = detail::strides_of(tensor.box.shape);
  const auto all =
      kernels::BoxCopy::of(tensor.box.shape, {0, dense}, tensor.placing_of(tensor.box));
  return {.entries = {{all, step}}, .packed = kernels::BoxTable::Packed::input};
}

/// Calls write(stream) where the rank has values to write, and waits for it.
template <class Write>
void write_part(const TensorState& tensor, const Write& write) {
  const View memory = tensor.view();
  if (tensor.count == 0) return;
  detail::DeviceStream& stream = tensor.runtime().device(memory.device()).caller_stream();
  stream.refuse_capture("filling a tensor");
  if (tensor.distribution.takes_values(tensor.rank())) {
    write(stream);
  } else {
    kernels::launcher_for(stream).copy_boxes(stream, {}, memory, table_of(tensor, tensor.count), 0);
  }
  stream.synchronize();
}

bool is_wide_integer(DType dtype) { return dtype == DType::i64 || dtype == DType::u64; }

bool can_fill(DType given, DType dtype) {
  if (is_wide_integer(given)) return dtype < DType::f8_e4m3;
  return detail::castable(given, dtype) || (is_float(given) && is_complex(dtype));
}

void narrow_integers(ConstView given, View output) {
  const std::size_t size = size_of(output.dtype());
  for (std::size_t index = 0; index < given.count(); ++index) {
    std::uint64_t value = static_cast<const std::uint64_t*>(given.data())[index];
    if (output.dtype() == DType::boolean) value = value != 0 ? 1 : 0;
    std::memcpy(output.slice(index, 1).data(), &value, size);
  }
}

void convert_values(ConstView given, View output) {
  if (detail::castable(given.dtype(), output.dtype())) {
    kernels::host::cast(given, output);
    return;
  }
  if (!is_float(output.dtype()) && !is_complex(output.dtype())) {
    narrow_integers(given, output);
    return;
  }
  std::vector<double> reals(given.count());
  const auto widen = [](auto integer) { return static_cast<double>(integer); };
  if (given.dtype() == DType::i64)
    std::ranges::transform(given.as<std::int64_t>(), reals.begin(), widen);
  if (given.dtype() == DType::u64)
    std::ranges::transform(given.as<std::uint64_t>(), reals.begin(), widen);
  if (is_float(given.dtype())) kernels::host::cast(given, reals);
  if (is_complex(output.dtype())) {
    std::vector<double> pairs(2 * reals.size());
    for (std::size_t index = 0; index < reals.size(); ++index) pairs[2 * index] = reals[index];
    reals = std::move(pairs);
  }
  kernels::host::cast(reals, detail::as_real(output));
}

/// The nearest value of a float dtype that is `bound` or more, or else the nearest below `bound`.
double nearest_beside(double bound, DType dtype, bool below) {
  std::uint64_t bits = 0;
  double value = 0;
  const View held(&bits, 1, dtype);
  kernels::host::cast({&bound, 1}, held);
  kernels::host::cast(held, {&value, 1});
  if ((value < bound) == below) return value;
  // Floats of one sign are in the order of their bits.
  const std::uint64_t sign = std::uint64_t{1} << ((8 * size_of(dtype)) - 1);
  if (value == 0) bits = below ? sign : 0;
  bits = ((bits & sign) != 0) == below ? bits + 1 : bits - 1;
  kernels::host::cast(held, {&value, 1});
  return value;
}

DType real_dtype_for_random(const TensorState& tensor) {
  const DType dtype = detail::as_real(tensor.memory).dtype();
  if (!is_float(dtype)) {
    detail::refuse("random numbers need a float or complex dtype, but the tensor is {}",
                   name_of(dtype));
  }
  return dtype;
}

void fill_random(const TensorState& tensor, const kernels::RandomFill& fill) {
  write_part(tensor, [&](detail::DeviceStream& stream) {
    const std::vector strides = detail::strides_of(tensor.distribution.shape());
    kernels::Placing in_whole{.strides = strides};
    for (std::size_t dim = 0; dim < strides.size(); ++dim) {
      in_whole.start += tensor.box.offset[dim] * strides[dim];
    }
    const auto box =
        kernels::BoxCopy::of(tensor.box.shape, in_whole, tensor.placing_of(tensor.box));
    kernels::launcher_for(stream).fill_random(
        stream, detail::as_real(tensor.memory),
        is_complex(tensor.memory.dtype()) ? box.in_halves() : box, fill);
  });
}

/// Has the filler write the box's elements from `begin` on, a row at a time.
template <class Filler>
void ask_for_values(const Box& box, std::size_t begin, View values, const Filler& filler) {
  std::vector<std::int64_t> index(box.shape.size());
  const std::size_t row_length = box.shape.empty() ? 1 : box.shape.back();
  for (std::size_t done = 0; done < values.count();) {
    auto rest = static_cast<std::int64_t>(begin + done);
    for (std::size_t dim = index.size(); dim-- > 0; rest /= box.shape[dim]) {
      index[dim] = box.offset[dim] + rest % box.shape[dim];
    }
    const View row = detail::clamp(values, done, row_length - ((begin + done) % row_length));
    filler(index, row);
    done += row.count();
  }
}

}  // namespace

void DistTensor::fill_rows(DType given, const RowFiller& filler) const {
  const TensorState& tensor = Access::state(*this);
  if (!can_fill(given, dtype())) {
    detail::refuse("the function gives {}, which cannot fill a tensor of {}",
                   is_wide_integer(given) ? "integers" : name_of(given), name_of(dtype()));
  }
  write_part(tensor, [&](detail::DeviceStream& stream) {
    const std::size_t step =
        std::min<std::size_t>(tensor.count, device() == Device::host ? 4096 : 1 << 20);
    std::vector<std::byte> asked(step * size_of(given));
    std::vector<std::byte> converted(step * size_of(dtype()));
    const std::shared_ptr on_gpu = device() == Device::host
                                       ? nullptr
                                       : tensor.runtime().device(device()).allocate(step, dtype());
    const kernels::BoxTable table = table_of(tensor, step);
    const kernels::Launcher& launcher = kernels::launcher_for(stream);
    for (std::size_t round = 0; round * step < tensor.count; ++round) {
      const std::size_t count = table.entries[0].count_in(round);
      const View values(asked.data(), count, given);
      ask_for_values(tensor.box, round * step, values, filler);
      const View piece(converted.data(), count, dtype());
      convert_values(values, piece);
      if (on_gpu) launcher.cast(stream, piece, on_gpu->view().slice(0, count));
      launcher.copy_boxes(stream, on_gpu ? on_gpu->view() : piece, tensor.memory, table, round);
      stream.synchronize();
    }
  });
}

void DistTensor::fill_uniform(std::uint64_t seed, double low, double high) const {
  const TensorState& tensor = Access::state(*this);
  const DType real = real_dtype_for_random(tensor);
  if (!(low < high) || !std::isfinite(high - low)) {
    detail::refuse("a uniform fill needs a finite range with low < high, not {} to {}", low, high);
  }
  const double least = nearest_beside(low, real, /*below=*/false);
  const double most = nearest_beside(high, real, /*below=*/true);
  if (least > most) detail::refuse("{} has no value from {} up to {}", name_of(real), low, high);
  fill_random(tensor,
              {.seed = seed, .shift = low, .scale = high - low, .least = least, .most = most});
}

void DistTensor::fill_normal(std::uint64_t seed, double mean, double deviation) const {
  const TensorState& tensor = Access::state(*this);
  real_dtype_for_random(tensor);
  if (!std::isfinite(mean) || !std::isfinite(deviation) || deviation < 0) {
    detail::refuse("a normal fill needs a finite mean and a deviation of 0 or more, not {} and {}",
                   mean, deviation);
  }
  fill_random(tensor, {.normal = true, .seed = seed, .shift = mean, .scale = deviation});
}

}  // namespace meshard
