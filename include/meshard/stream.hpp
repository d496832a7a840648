#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "meshard/device.hpp"

namespace meshard {

namespace detail {
struct Access;
class DeviceEvent;
class DeviceStream;
}  // namespace detail

enum class Priority : std::uint8_t { normal, high };

struct StreamOptions {
  /// A hint for a GPU, whose next free processors go to the streams of higher priority.
  Priority priority = Priority::normal;
  std::optional<Device> device{};  ///< By default the context's.
};

struct EventOptions {
  std::optional<Device> device{};  ///< By default the context's.
};

/// A point in a stream's work. Made by Context::make_event; copies name the same event.
/// It serves the streams of one device. An event that was never recorded counts as reached.
class MESHARD_API Event {
 public:
  Event() = default;
  explicit operator bool() const noexcept { return state_ != nullptr; }

  /// Whether the work before the latest record is done. Does not block. Throws if it failed.
  [[nodiscard]] bool reached() const;

  /// Blocks until that work is done. Throws if it failed.
  void synchronize() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::DeviceEvent> state_;
};

/// A queue of work that runs in order, while the caller goes on. Made by Context::make_stream;
/// copies name the same stream. A default-made Stream names none: a call given it blocks.
///
/// The buffers of enqueued work must stay alive and untouched until the stream has passed it.
/// So that an exception of yours cannot free them first, declare them before the stream.
/// If work fails, the rest is dropped and every later use of the stream throws that error.
/// Destroying the last copy waits for the work, or drops it if an exception is unwinding.
///
/// A GPU's streams are non-blocking: they are not ordered against CUDA's default stream.
/// Dropping their work fails the context, so an exception first gives it a second to finish.
class MESHARD_API Stream {
 public:
  Stream() = default;
  explicit operator bool() const noexcept { return state_ != nullptr; }

  /// The name that errors and logs use.
  [[nodiscard]] const std::string& name() const;

  [[nodiscard]] Device device() const;

  /// Sets `event` to the end of the work enqueued so far.
  void record(const Event& event) const;

  /// Holds later work back until the event's present record is reached. Does not block.
  void wait(const Event& event) const;

  /// Blocks until all work enqueued so far is done.
  void synchronize() const;

  /// Drops the pending work without waiting for other ranks, so that its buffers can be freed. If
  /// there is any, the stream and the groups of that work fail with `cancelled`. On a GPU, only
  /// communication can be dropped, and that fails the whole context.
  void cancel() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::DeviceStream> state_;
};

/// For a call that reduces nothing.
struct CallOptions {
  Stream stream{};  ///< With a stream the call is enqueued; without, it is done on return.
};

}  // namespace meshard
