#pragma once

#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

#include "meshard/error.hpp"
#include "meshard/stream.hpp"

namespace meshard {

namespace detail {
struct Access;
class RequestState;
}  // namespace detail

/// A non-blocking call that is under way, as from Group::iall_reduce. Copies name the same request,
/// and any thread may use it. A default-made Request names none, and counts as complete.
///
/// The call's buffers must stay alive and untouched until it is complete. So destroying the last
/// copy waits for the call, or cancels it if an exception is unwinding. Declare the buffers first.
///
/// Requests do not wait for each other, but a group's collectives still run in their order of
/// issue.
///
/// A GPU runs its calls one after another. So that a receive does not block a later send, GPU sends
/// and receives are collected, and then start and complete together. They start at the first
/// `test`, `wait` or `event` of one of them, with a blocking or enqueued GPU message, and before a
/// call that allocates, saves or makes a group. They also start before a GPU collective, unless all
/// are receives from ranks outside its group.
class MESHARD_API Request {
 public:
  /// Gets null, or the error with which the call has failed.
  using Callback = std::function<void(const Error* error)>;

  Request() = default;
  explicit operator bool() const noexcept { return state_ != nullptr; }

  /// Whether the call is complete, and its callbacks have run. Does not block. Throws if it failed.
  [[nodiscard]] bool test() const;

  /// Blocks until that is so. Throws if the call failed.
  void wait() const;

  /// The end of the call, for `Stream::wait`. Do not record it.
  [[nodiscard]] Event event() const;

  /// Runs the callback once, when the call is complete or has failed: on the progress thread,
  /// inside another meshard call, or at once if it is complete already. It must not block,
  /// communicate or end the context. If it throws, that is logged, and `test` and `wait` throw the
  /// error.
  void then(Callback callback) const;

  /// Keeps `owner` until the call is complete and its callbacks have run. Move in what owns the
  /// call's memory, such as a Buffer or a std::vector, or pass a std::shared_ptr to it.
  template <class Owner>
    requires std::is_rvalue_reference_v<Owner&&>
  void keep(Owner&& owner) const {  // NOLINT(cppcoreguidelines-missing-std-forward)
    keep_owner(
        std::make_shared<Owner>(std::move(owner)));  // NOLINT(bugprone-move-forwarding-reference)
  }
  template <class Owner>
  void keep(const std::shared_ptr<Owner>& owner) const {
    keep_owner(owner);
  }

  /// Lets the call go on after the last copy is destroyed. The context's end waits for it.
  void detach() const;

  /// Drops the call without waiting for other ranks, unless it is complete. Its group then fails
  /// with `cancelled`, and on a GPU the whole context does.
  void cancel() const;

 private:
  friend struct detail::Access;
  void keep_owner(std::shared_ptr<const void> owner) const;

  std::shared_ptr<detail::RequestState> state_;
};

}  // namespace meshard
