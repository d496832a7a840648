#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "core/deadline.hpp"
#include "device/capture.hpp"
#include "meshard/error.hpp"
#include "meshard/stream.hpp"
#include "meshard/view.hpp"

// The seam between the layers above and a kind of processor. The scheduler sees only this.

namespace meshard::detail {

/// Memory that lives as long as this object.
class Allocation {
 public:
  Allocation() = default;
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  virtual ~Allocation() = default;

  [[nodiscard]] virtual View view() const = 0;

  /// Whether a group's ranks on this node all have this same memory.
  [[nodiscard]] virtual bool is_node_copy() const { return false; }
};

/// Work on a GPU's stream that may turn out to be an error after the call that enqueued it has
/// returned. The application gets that error from its next wait for the work.
class DeferredCheck {
 public:
  DeferredCheck() = default;
  DeferredCheck(const DeferredCheck&) = delete;
  DeferredCheck& operator=(const DeferredCheck&) = delete;
  virtual ~DeferredCheck() = default;

  /// Waits for the work that was enqueued up to that time. Throws each of its errors once.
  virtual void check(Clock::time_point until) = 0;

  /// Whether all work is done and has no error left to throw. It does not wait.
  [[nodiscard]] virtual bool is_settled() = 0;
};

class DeviceEvent {
 public:
  DeviceEvent() = default;
  DeviceEvent(const DeviceEvent&) = delete;
  DeviceEvent& operator=(const DeviceEvent&) = delete;
  virtual ~DeviceEvent() = default;

  [[nodiscard]] virtual Device device() const = 0;

  /// Whether the work is done. Only `reached` also advances other work, so a task must use `query`.
  [[nodiscard]] virtual bool query() = 0;
  [[nodiscard]] virtual bool reached() = 0;
  virtual void synchronize() = 0;

  /// After a wait of the application's: runs the DeferredChecks of the work before the event.
  virtual void throw_deferred_error() {}
};

class DeviceStream {
 public:
  explicit DeviceStream(std::string name) : name_(std::move(name)) {}
  DeviceStream(const DeviceStream&) = delete;
  DeviceStream& operator=(const DeviceStream&) = delete;
  virtual ~DeviceStream() = default;

  [[nodiscard]] const std::string& name() const { return name_; }

  [[nodiscard]] virtual Device device() const = 0;

  virtual void record(DeviceEvent& event) = 0;
  virtual void wait(DeviceEvent& event) = 0;
  virtual void synchronize() = 0;

  /// On a GPU, the device keeps the check for as long as it has an owner or an error.
  virtual void add_deferred_check(const std::shared_ptr<DeferredCheck>& /*check*/) {}

  /// After a wait of the application's: runs the DeferredChecks of this stream.
  virtual void throw_deferred_error() {}

  /// The graph that takes the work which `call` enqueues now, or null. Throws if meshard would not
  /// know of that graph's launches, or if this thread is capturing another stream.
  [[nodiscard]] virtual Capture* capture(std::string_view /*call*/) const { return nullptr; }

  /// For a call that cannot be part of any graph.
  virtual void refuse_capture(std::string_view call) const = 0;

  /// Makes room for this much pending work, so that enqueuing it allocates nothing.
  virtual void reserve(std::size_t operations) = 0;

  /// Drops pending work without communicating. If there was any, the stream has failed with
  /// `cause`.
  virtual void cancel(const Error& cause) noexcept = 0;

  /// Cancels for a destructor during unwinding. A GPU first gets a moment to finish the work.
  virtual void abandon() noexcept = 0;

 private:
  std::string name_;
};

void check_stream_name(const std::string& name);

class AnyDevice {
 public:
  AnyDevice() = default;
  AnyDevice(const AnyDevice&) = delete;
  AnyDevice& operator=(const AnyDevice&) = delete;
  virtual ~AnyDevice() = default;

  /// Zeroed, and seen by this rank alone. It may be destroyed while GPU work on it is pending.
  virtual std::shared_ptr<Allocation> allocate(std::size_t count, DType dtype) = 0;

  /// The same for host memory that this device copies to and from without blocking.
  virtual std::shared_ptr<Allocation> allocate_pinned(std::size_t count, DType dtype) = 0;

  virtual std::shared_ptr<DeviceStream> make_stream(const std::string& name, Priority priority) = 0;
  virtual std::shared_ptr<DeviceEvent> make_event() = 0;

  /// Where the application computes by default, and where calls without a stream run.
  virtual DeviceStream& caller_stream() = 0;

  /// Whether this thread is inside Context::capture. `refuse_capture` throws if it is.
  [[nodiscard]] virtual bool is_capturing() const { return false; }
  virtual void refuse_capture(std::string_view /*call*/) const {}

  /// Runs the DeferredChecks of all streams.
  virtual void throw_deferred_error() {}

  [[nodiscard]] virtual bool owns(const DeviceStream& stream) const = 0;

  /// Refuses a view that does not lie where it says, as far as this device can tell.
  virtual void check_place(ConstView view, std::string_view role) const = 0;
};

/// The GPU that holds this memory, for calls that have no context. Throws if no context has it.
std::shared_ptr<AnyDevice> gpu_of(ConstView view, std::string_view role);

}  // namespace meshard::detail
