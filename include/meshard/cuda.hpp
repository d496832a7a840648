#pragma once

// The bridge to your own CUDA code. It is the only header that needs CUDA's, so meshard.hpp leaves
// it out.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <string>
#include <type_traits>

#include "meshard/context.hpp"
#include "meshard/records.hpp"
#include "meshard/stream.hpp"
#include "meshard/view.hpp"

namespace meshard {

namespace detail {

template <class T>
using AsElement = std::conditional_t<
    std::is_same_v<const T, const __half>, Float16,
    std::conditional_t<std::is_same_v<const T, const __nv_bfloat16>, BFloat16, T>>;

}  // namespace detail

namespace cuda {

/// Your stream on the context's GPU, under a name for errors and logs. It stays yours: keep it
/// alive while meshard uses it. Destroying the Stream does not wait for its work.
/// Null is the legacy default stream. cudaStreamPerThread is refused.
[[nodiscard]] MESHARD_API Stream wrap(const Context& context, cudaStream_t stream,
                                      const std::string& name);

/// What to launch your own work on. Throws for a host stream.
[[nodiscard]] MESHARD_API cudaStream_t native(const Stream& stream);

/// A view of GPU memory. T is an Element, __half or __nv_bfloat16, and may be const.
template <class T>
[[nodiscard]] auto view(T* data, std::size_t count) noexcept {
  using Result = std::conditional_t<std::is_const_v<T>, ConstView, View>;
  return Result(data, count, kDTypeOf<detail::AsElement<T>>, Device::cuda);
}

/// Structs in GPU memory, for a call with counts. For any other call, take its `view()`.
template <Movable T>
[[nodiscard]] auto records(T* data, std::size_t count) noexcept {
  using Void = std::conditional_t<std::is_const_v<T>, const void, void>;
  using Held = detail::AsElement<T>;
  return BasicRecords<Void>(BasicView<Void>(data, count * detail::kElementsIn<Held>,
                                            detail::kMovedAs<Held>, Device::cuda),
                            detail::kElementsIn<Held>);
}

/// The pointer for a kernel. Throws unless the view holds T, on the GPU.
template <class T>
[[nodiscard]] const T* data(ConstView elements) {
  detail::check_elements(elements.dtype(), elements.device(), kDTypeOf<detail::AsElement<T>>,
                         Device::cuda);
  return static_cast<const T*>(elements.data());
}

template <class T>
[[nodiscard]] T* data(View elements) {
  return const_cast<T*>(data<T>(ConstView(elements)));
}

template <class T>
[[nodiscard]] T* data(const Buffer& buffer) {
  return data<T>(buffer.view());
}

}  // namespace cuda
}  // namespace meshard
