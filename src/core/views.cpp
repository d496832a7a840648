#include "core/views.hpp"

#include <cstdint>

#include "core/arithmetic.hpp"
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

bool overlap(ConstView first, ConstView second) {
  const auto first_begin = reinterpret_cast<std::uintptr_t>(first.data());
  const auto second_begin = reinterpret_cast<std::uintptr_t>(second.data());
  return first.count() > 0 && second.count() > 0 && first_begin < second_begin + second.bytes() &&
         second_begin < first_begin + first.bytes();
}

bool identical(ConstView first, ConstView second) {
  return first.data() == second.data() && first.count() == second.count() &&
         first.dtype() == second.dtype();
}

void check_view(ConstView view, std::string_view role) {
  if (view.dtype() > DType::u64) refuse("the {} has an unknown dtype", role);
  if (view.count() > kMaxCount) {
    refuse("the {} claims {} elements, more than any memory holds; was its count negative?", role,
           view.count());
  }
  if (view.data() == nullptr && view.count() > 0) {
    refuse("the {} claims {} elements at a null pointer", role, view.count());
  }
  if (view.device() > Device::cuda) refuse("the {} has an unknown device", role);
  if (view.device() == Device::cuda &&
      reinterpret_cast<std::uintptr_t>(view.data()) % size_of(view.dtype()) != 0) {
    refuse("the {} is misaligned: on a GPU, {} needs an address that is a multiple of {}", role,
           name_of(view.dtype()), size_of(view.dtype()));
  }
}

void check_castable(DType from, DType to) {
  if (from != to && !(is_float(from) && is_float(to))) {
    refuse("{} cannot be cast to {}: only float dtypes convert, so give both the same dtype",
           name_of(from), name_of(to));
  }
}

}  // namespace meshard::detail
