#pragma once

#include <memory>

#include "meshard/view.hpp"

namespace meshard {

namespace detail {
struct Access;
class Allocation;
}  // namespace detail

/// Zeroed memory from Group::allocate or Context::allocate, page-aligned on the host.
///
/// Destroying a buffer is local and never waits. Host memory returns to the system, apart from a
/// small cache. GPU or pinned memory is freed by the next allocation, and a symmetric buffer by the
/// next on the same ranks, once they have all dropped it. All memory ends with the context.
class MESHARD_API Buffer {
 public:
  Buffer() = default;
  Buffer(Buffer&&) noexcept = default;
  Buffer& operator=(Buffer&&) noexcept = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() = default;

  explicit operator bool() const noexcept { return state_ != nullptr; }

  /// Empty for a default-made or moved-from buffer. Throws once the context has ended.
  [[nodiscard]] View view() const&;

  operator View() const& { return view(); }
  operator ConstView() const& { return view(); }

  template <Movable T>
  [[nodiscard]] std::span<T> as() const& {
    return view().as<T>();
  }

  // A temporary's memory would be back in the pool before it is used.
  void view() const&& = delete;
  operator View() const&& = delete;
  operator ConstView() const&& = delete;
  template <Movable T>
  void as() const&& = delete;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::Allocation> state_;
};

}  // namespace meshard
