#pragma once

#include <memory>

#include "meshard/view.hpp"

namespace meshard {

namespace detail {
struct Access;
class Allocation;
}  // namespace detail

/// Memory that the other ranks on a node can read in place, which saves collectives a copy.
/// Made by Group::allocate, zeroed and page-aligned. Any slice of it has the same benefit.
///
/// Destroying a buffer is local, and returns it to a pool. Its memory ends with the context.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Buffer&&) noexcept = default;
  Buffer& operator=(Buffer&&) noexcept = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() = default;

  /// Empty for a default-made or moved-from buffer. Throws once the context has ended.
  [[nodiscard]] View view() const&;

  operator View() const& { return view(); }
  operator ConstView() const& { return view(); }

  template <Element T>
  [[nodiscard]] std::span<T> as() const& {
    return view().as<T>();
  }

  // A temporary's memory would be back in the pool before it is used.
  void view() && = delete;
  operator View() && = delete;
  operator ConstView() && = delete;
  template <Element T>
  void as() && = delete;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::Allocation> state_;
};

}  // namespace meshard
