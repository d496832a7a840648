#include "core/views.hpp"

#include <cstdint>

#include "core/fail.hpp"

namespace meshard::detail {

void refuse_elements(DType held, Device place, DType asked) {
  if (held != asked) {
    refuse("a view of {} elements was read as {}; use cast to convert", name_of(held),
           name_of(asked));
  }
  if (place == Device::host) refuse("a view of host memory was taken for GPU memory");
  refuse("a view of GPU memory was read on the host; copy it with cast, or use cuda::data");
}

void refuse_slice(std::size_t held, std::size_t offset, std::size_t count) {
  refuse("a slice of {} elements from {} passes the end of a view of {}", count, offset, held);
}

void check_dtype(DType dtype) {
  if (!is_known(dtype)) refuse("the dtype is unknown");
}

void check_tensor_dtype(DType dtype, std::string_view role) {
  check_dtype(dtype);
  if (dtype <= DType::f8_e5m2) return;
  refuse(
      "{} has the dtype {}, which is only for a group's calls; for a struct, use an array of its "
      "numbers with one more dimension",
      role, name_of(dtype));
}

void check_unusual_view(ConstView view, std::string_view role) {
  if (!is_known(view.dtype())) refuse("the {} has an unknown dtype", role);
  if (view.count() > kMaxCount) {
    refuse("the {} claims {} elements, more than any memory holds; was its count negative?", role,
           view.count());
  }
  if (view.data() == nullptr && view.count() > 0) {
    refuse("the {} claims {} elements at a null pointer", role, view.count());
  }
  if (view.device() > Device::cuda) refuse("the {} has an unknown device", role);
  const std::size_t alignment =
      size_of(has_halves(view.dtype()) ? half_of(view.dtype()) : view.dtype());
  if (view.device() == Device::cuda &&
      reinterpret_cast<std::uintptr_t>(view.data()) % alignment != 0) {
    refuse("the {} is misaligned: on a GPU, {} needs an address that is a multiple of {}", role,
           name_of(view.dtype()), alignment);
  }
}

void refuse_cast(DType from, DType to) {
  refuse(
      "{} cannot be cast to {}: only floats convert, and complex numbers, and 8-bit floats only in "
      "cast itself; give both the same dtype",
      name_of(from), name_of(to));
}

}  // namespace meshard::detail
