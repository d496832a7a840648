#include "capi/arguments.hpp"

#include "core/text.hpp"

namespace meshard::capi {

static_assert(MESHARD_F64 == 1 + static_cast<int>(DType::f64) &&
              MESHARD_BYTES == 1 + static_cast<int>(DType::bytes) &&
              MESHARD_CUDA == 1 + static_cast<int>(Device::cuda));

std::optional<DType> dtype_or_default(meshard_dtype dtype) {
  if (dtype == MESHARD_DTYPE_DEFAULT) return {};
  return dtype_of(dtype);
}

std::optional<Device> device_or_default(meshard_device device) {
  if (device == MESHARD_DEVICE_DEFAULT) return {};
  if (device != MESHARD_HOST && device != MESHARD_CUDA) {
    throw BadArgument(fmt::format("{} is no device: use MESHARD_HOST or MESHARD_CUDA", device));
  }
  return device_of(device);
}

meshard_view to_c(ConstView view) {
  return {const_cast<void*>(view.data()), view.count(), static_cast<int>(view.dtype()) + 1,
          static_cast<int>(view.device()) + 1};
}

meshard_box to_c(const Box& box) {
  meshard_box result{};
  result.ndim = box.shape.size();
  std::ranges::copy(box.offset, std::begin(result.offset));
  std::ranges::copy(box.shape, std::begin(result.shape));
  return result;
}

Shape shape_of(const std::int64_t* sizes, std::size_t ndim, std::string_view name) {
  if (ndim > MESHARD_MAX_DIMS) {
    throw BadArgument(fmt::format("`ndim` is {}, but a tensor has at most {} dimensions", ndim,
                                  MESHARD_MAX_DIMS));
  }
  const std::span list = list_of(sizes, ndim, name);
  return {list.begin(), list.end()};
}

AxisNames axes_of(const char* list) {
  AxisNames names;
  if (list == nullptr || *list == '\0') return names;
  for (const std::string_view name : detail::split(list, ',')) names.emplace_back(name);
  return names;
}

void check_stamp(std::size_t stamped, std::size_t known) {
  if (stamped < sizeof(std::size_t) || stamped > known || stamped % alignof(std::size_t) != 0) {
    throw BadArgument(
        fmt::format("the options are stamped with a size of {}, but in meshard {} they have {} "
                    "bytes; start from their _INIT, and run with a library that is no older than "
                    "the header",
                    stamped, meshard_version(), known));
  }
}

}  // namespace meshard::capi

meshard_view meshard_host_view(const void* data, size_t count, meshard_dtype dtype) {
  return {const_cast<void*>(data), count, dtype, MESHARD_HOST};
}

meshard_view meshard_cuda_view(const void* data, size_t count, meshard_dtype dtype) {
  return {const_cast<void*>(data), count, dtype, MESHARD_CUDA};
}

meshard_view meshard_no_view(void) { return meshard::capi::to_c(meshard::ConstView()); }

size_t meshard_dtype_size(meshard_dtype dtype) {
  const bool is_known = dtype >= MESHARD_F64 && dtype <= MESHARD_BYTES;
  return is_known ? size_of(meshard::capi::dtype_of(dtype)) : 0;
}
