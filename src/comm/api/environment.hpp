#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>

#include "comm/api/setup_lock.hpp"
#include "comm/descriptors/topology.hpp"
#include "core/log.hpp"
#include "core/trace.hpp"
#include "device/device.hpp"
#include "meshard/context_options.hpp"
#include "meshard/request.hpp"

namespace meshard::detail {

/// What tensors, checkpoints and FSDP may use of their context, besides a Communicator. All of it
/// is local to this rank, and any thread may use it. Handles keep the object alive after the
/// context has ended; `check_running` then throws.
class Environment {
 public:
  Environment() = default;
  Environment(const Environment&) = delete;
  Environment& operator=(const Environment&) = delete;
  virtual ~Environment() = default;

  [[nodiscard]] virtual const ContextOptions& settings() const = 0;
  [[nodiscard]] virtual const Topology& topology() const = 0;
  [[nodiscard]] virtual const Log& log() const = 0;
  virtual Trace& trace() = 0;

  /// Throws if the context has no such device.
  virtual AnyDevice& device(Device kind) = 0;
  AnyDevice& device() { return device(settings().device); }
  AnyDevice& host() { return device(Device::host); }
  [[nodiscard]] bool has_gpu() const { return settings().device == Device::cuda; }

  /// Waits until all GPU calls have finished and match the other ranks' calls, or have failed.
  virtual void drain_gpu() = 0;

  /// Refuses a view that does not lie where it says, or lies on a device that the context lacks.
  virtual void check_place(ConstView view, std::string_view role) = 0;

  /// Throws once the context has ended.
  virtual void check_running() const = 0;

  [[nodiscard]] virtual SetupLock lock_setup() = 0;

  /// Call this before throwing to an application that may have enqueued work. See Engine::park.
  virtual void park_progress_thread() = 0;

  /// Starts a non-blocking call: `enqueue` puts its work on the stream that it is given. That work
  /// starts after the work that is now on `after`, which may be null.
  virtual Request start_request(Device kind, DeviceStream* after,
                                const std::function<void(DeviceStream&)>& enqueue) = 0;

  /// Wraps an object whose destructor waits for its pending work, such as a model. That wait could
  /// hang if an exception destroys the last handle, or if a group has failed. In those cases the
  /// object is not destroyed but retired: the context keeps it until `release_retired` or until the
  /// context ends. `owner` must keep this environment alive.
  template <class Owner>
  std::shared_ptr<Owner> handle_that_retires(std::shared_ptr<Owner> owner) {
    return {owner.get(), [this, owner](Owner* /*same*/) mutable {
              retire_unless_safe(owner);
              owner.reset();
            }};
  }
  /// Destroys the retired objects, unless their waits could still hang.
  virtual void release_retired() = 0;

 private:
  virtual void retire_unless_safe(std::shared_ptr<void> owner) = 0;
};

}  // namespace meshard::detail
