#include "checkpoint/local_shard.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <optional>

#include "core/views.hpp"
#include "kernels/host/kernels.hpp"
#include "kernels/launch.hpp"
#include "layout/boxes.hpp"
#include "meshard/cast.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kStageBytes = std::size_t{4} << 20;

/// Stays in the cache between the check of its range and its cast.
constexpr std::size_t kCastBytes = std::size_t{512} << 10;

using Side = kernels::BoxTable::Packed;

/// Describes a copy between `count` of the shard's elements, from `first` on, and a dense array of
/// only those. `dense` says which side of the copy that array is.
kernels::BoxCopy stretch_of(const LocalShard& shard, std::size_t first, std::size_t count,
                            Side dense) {
  const std::vector flat = strides_of(shard.box.shape);
  const kernels::Placing packed = {-static_cast<std::int64_t>(first), flat};
  const kernels::Placing held = {0, shard.strides.empty() ? flat : shard.strides};
  kernels::BoxCopy copy = dense == Side::input
                              ? kernels::BoxCopy::of(shard.box.shape, packed, held)
                              : kernels::BoxCopy::of(shard.box.shape, held, packed);
  copy.begin = first;
  copy.count = count;
  return copy;
}

/// Writes in the order of the shard's memory. Where that is not the order of `values`, as in a
/// transposed tensor, scattered reads are several times quicker than scattered writes.
void scatter_on_host(ConstView values, const LocalShard& shard, std::int64_t first) {
  std::vector<std::size_t> order(shard.strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](std::size_t dim) { return shard.strides[dim]; });
  const auto ordered = [&](const std::vector<std::int64_t>& list) {
    std::vector<std::int64_t> result(list.size());
    for (std::size_t place = 0; place < list.size(); ++place) result[place] = list[order[place]];
    return result;
  };
  const std::vector packed = ordered(strides_of(shard.box.shape));
  const std::vector held = ordered(shard.strides);
  std::int64_t done = 0;
  for (const Box& box :
       boxes_of_range(shard.box.shape, {first, static_cast<std::int64_t>(values.count())})) {
    const std::int64_t start = std::inner_product(box.offset.begin(), box.offset.end(),
                                                  shard.strides.begin(), std::int64_t{0});
    kernels::host::copy_box(
        values, shard.memory,
        kernels::BoxCopy::of(ordered(box.shape), {done, packed}, {start, held}));
    done += element_count(box.shape);
  }
}

void copy_on_gpu(Environment& environment, ConstView input, View output,
                 const kernels::BoxCopy& copy) {
  DeviceStream& stream = environment.device(Device::cuda).caller_stream();
  const kernels::BoxTable table = {.entries = {{copy, copy.count}}};
  kernels::launcher_for(stream).copy_boxes(stream, input, output, table, 0);
  stream.synchronize();
}

/// The least magnitude that rounds to infinity in a dtype.
double overflow_limit(DType dtype) {
  if (dtype == DType::f16) return 0x1.FFEp15;
  if (dtype == DType::bf16) return 0x1.FFp127;
  return dtype == DType::f32 || dtype == DType::c64 ? 0x1.FFFFFFp127 : HUGE_VAL;
}

/// The first finite value that a cast to the dtype would make infinite.
std::optional<double> find_overflow(ConstView values, DType dtype) {
  const double limit = overflow_limit(dtype);
  if (overflow_limit(values.dtype()) <= limit) return std::nullopt;
  if (values.dtype() == DType::c128) values = {values.data(), 2 * values.count(), DType::f64};
  if (values.dtype() != DType::f64 && std::isless(kernels::host::largest_magnitude(values), limit))
    return std::nullopt;
  std::array<double, 1024> wide{};
  for (std::size_t done = 0; done < values.count(); done += wide.size()) {
    const ConstView part = clamp(values, done, wide.size());
    kernels::host::cast(part, {wide.data(), part.count()});
    for (const double value : std::span(wide).first(part.count())) {
      if (std::isfinite(value) && std::abs(value) >= limit) return value;
    }
  }
  return std::nullopt;
}

}  // namespace

void add_local_shards(const StateEntry& entry, std::size_t array, const Shape& shape,
                      const std::vector<std::int64_t>& corner, std::vector<LocalShard>& shards) {
  std::int64_t before = 0;
  for (const Box& box : entry.boxes) {
    LocalShard shard{
        array, box, {}, entry.strides.empty() ? strides_of(box.shape) : entry.strides, entry.name};
    std::int64_t start = std::exchange(before, before + element_count(box.shape));
    if (!corner.empty()) shard.box = intersection(box, {corner, shape});
    if (element_count(shard.box.shape) == 0) continue;
    for (std::size_t dim = 0; dim < corner.size(); ++dim) {
      start += (shard.box.offset[dim] - box.offset[dim]) * shard.strides[dim];
      shard.box.offset[dim] -= corner[dim];
    }
    shard.memory = entry.data.slice(start, reach_of(shard.box.shape, shard.strides));
    if (are_dense(shard.box.shape, shard.strides)) shard.strides = {};
    shards.push_back(std::move(shard));
  }
}

View Copier::stage(ConstView like) {
  if (!stage_) stage_ = environment_.device(Device::cuda).allocate(kStageBytes, DType::u8);
  return {stage_->view().data(), std::min(like.count(), elements_in(kStageBytes, like.dtype())),
          like.dtype(), Device::cuda};
}

// A GPU's values are cast on the host too, where the check of their range needs no second wait.
void Copier::read(const LocalShard& shard, std::int64_t first, View values) {
  const DType dtype = shard.memory.dtype();
  if (values.dtype() == dtype) {
    read_without_cast(shard, first, values);
    return;
  }
  const std::size_t bytes = shard.memory.device() == Device::host ? kCastBytes : kStageBytes;
  for (std::size_t done = 0; done < values.count();) {
    const View narrow = clamp(values, done, elements_in(bytes, dtype));
    const std::int64_t next = first + static_cast<std::int64_t>(done);
    View wide;
    if (shard.is_plain(dtype)) {
      wide = shard.memory.slice(next, narrow.count());
    } else {
      before_cast_.resize(std::max(before_cast_.size(), narrow.count() * size_of(dtype)));
      wide = {before_cast_.data(), narrow.count(), dtype};
      read_without_cast(shard, next, wide);
    }
    if (const std::optional value = find_overflow(wide, values.dtype())) {
      refuse(
          "\"{}\" has the value {}, which is too large for {}; narrow its section to a dtype of "
          "a wider range, or list the tensor in Narrowing::except",
          shard.name, *value, name_of(values.dtype()));
    }
    kernels::host::cast(wide, narrow);
    done += narrow.count();
  }
}

void Copier::read_without_cast(const LocalShard& shard, std::int64_t first, View values) {
  if (shard.strides.empty()) {
    meshard::cast(shard.memory.slice(first, values.count()), values);
  } else if (shard.memory.device() == Device::host) {
    kernels::host::copy_box(shard.memory, values,
                            stretch_of(shard, first, values.count(), Side::output));
  } else {
    for (std::size_t done = 0; done < values.count();) {
      const View dense = stage(clamp(values, done, values.count()));
      copy_on_gpu(environment_, shard.memory, dense,
                  stretch_of(shard, first + done, dense.count(), Side::output));
      meshard::cast(dense, values.slice(done, dense.count()));
      done += dense.count();
    }
  }
}

void Copier::zero(const StateEntry& entry) {
  std::vector<LocalShard> shards;
  add_local_shards(entry, 0, {}, {}, shards);
  const Bytes bytes(std::min(kStageBytes, entry.data.bytes()));
  const ConstView zeros(bytes.data(), elements_in(bytes.size(), entry.data.dtype()),
                        entry.data.dtype());
  for (const LocalShard& shard : shards) {
    const std::size_t count = element_count(shard.box.shape);
    for (std::size_t done = 0; done < count; done += zeros.count()) {
      write(shard, static_cast<std::int64_t>(done), clamp(zeros, 0, count - done));
    }
  }
}

void Copier::write(const LocalShard& shard, std::int64_t first, ConstView values) {
  if (const std::optional value = find_overflow(values, shard.memory.dtype())) {
    fail(ErrorCode::bad_file,
         "\"{}\" has the value {}, which is too large for {}; load it into a wider dtype",
         shard.name, *value, name_of(shard.memory.dtype()));
  }
  const bool on_host = shard.memory.device() == Device::host;
  if (shard.strides.empty() && (on_host || shard.memory.dtype() == values.dtype())) {
    meshard::cast(values, shard.memory.slice(first, values.count()));
  } else if (on_host) {
    scatter_on_host(values, shard, first);
  } else {
    for (std::size_t done = 0; done < values.count();) {
      const View dense = stage(clamp(values, done, values.count()));
      meshard::cast(values.slice(done, dense.count()), dense);
      copy_on_gpu(environment_, dense, shard.memory,
                  stretch_of(shard, first + done, dense.count(), Side::input));
      done += dense.count();
    }
  }
}

}  // namespace meshard::detail
