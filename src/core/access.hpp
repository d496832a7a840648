#pragma once

#include <utility>

#include "core/fail.hpp"

namespace meshard::detail {

/// The library's way into the public handles, which hide their state from users.
struct Access {
  template <class Handle>
  static const auto& pointer(const Handle& handle) {
    return handle.state_;
  }

  template <class Handle>
  static auto& state(Handle& handle) {
    if (!handle.state_) {
      fail(ErrorCode::misuse, "an empty handle was used: it was default-made or moved from");
    }
    return *handle.state_;
  }

  template <class Handle, class Pointer>
  static Handle make(Pointer&& state) {
    Handle handle;
    handle.state_ = std::forward<Pointer>(state);
    return handle;
  }
};

}  // namespace meshard::detail
