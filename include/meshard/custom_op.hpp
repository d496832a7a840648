#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "meshard/view.hpp"

namespace meshard {

namespace detail {
struct Access;
struct CustomOpState;
}  // namespace detail

/// The application's own reduction, for host memory. It must be associative, but need not commute:
/// the ranks' values are combined from left to right, in the group's order. Copies name the same
/// one, and a call keeps it for as long as it needs it.
///
/// The function must not communicate. In an enqueued call it may run on the progress thread. If it
/// throws, the group fails.
class MESHARD_API CustomOp {
 public:
  /// Sets each of `count` records of `right` to its combination with that of `left`. Both arrays
  /// are aligned to 64 bytes, or to the largest power of two that divides a record's size.
  using Function = std::function<void(const void* left, void* right, std::size_t count)>;

  CustomOp() = default;
  explicit operator bool() const noexcept { return state_ != nullptr; }

  /// A record is a whole number of the call's elements, and has at most 16 MiB.
  /// With a `dtype`, a call on any other is refused.
  CustomOp(Function function, std::size_t record_bytes, std::optional<DType> dtype = {});

  /// From a function of two T that returns a T.
  template <Movable T, class Combine>
  [[nodiscard]] static CustomOp of(Combine combine) {
    static_assert(alignof(T) <= 64);
    const auto dtype = Element<T> ? std::optional(detail::kMovedAs<T>) : std::nullopt;
    return {[combine](const void* left, void* right, std::size_t count) {
              const T* const lefts = static_cast<const T*>(left);
              T* const rights = static_cast<T*>(right);
              for (std::size_t index = 0; index < count; ++index) {
                rights[index] = combine(lefts[index], std::as_const(rights[index]));
              }
            },
            sizeof(T), dtype};
  }

 private:
  friend struct detail::Access;
  std::shared_ptr<const detail::CustomOpState> state_;
};

}  // namespace meshard
