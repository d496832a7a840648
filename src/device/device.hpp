#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <utility>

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
};

class DeviceEvent {
 public:
  DeviceEvent() = default;
  DeviceEvent(const DeviceEvent&) = delete;
  DeviceEvent& operator=(const DeviceEvent&) = delete;
  virtual ~DeviceEvent() = default;

  [[nodiscard]] virtual bool reached() = 0;
  virtual void synchronize() = 0;
};

class DeviceStream {
 public:
  explicit DeviceStream(std::string name) : name_(std::move(name)) {}
  DeviceStream(const DeviceStream&) = delete;
  DeviceStream& operator=(const DeviceStream&) = delete;
  virtual ~DeviceStream() = default;

  [[nodiscard]] const std::string& name() const { return name_; }

  virtual void record(DeviceEvent& event) = 0;
  virtual void wait(DeviceEvent& event) = 0;
  virtual void synchronize() = 0;

  /// Makes room for this much pending work, so that enqueuing it allocates nothing.
  virtual void reserve(std::size_t operations) = 0;

  /// Drops pending work without communicating. If there was any, the stream has failed.
  virtual void abandon() noexcept = 0;

 private:
  std::string name_;
};

class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  /// Zeroed, page-aligned, and seen by this rank alone.
  virtual std::shared_ptr<Allocation> allocate(std::size_t count, DType dtype) = 0;

  virtual std::shared_ptr<DeviceStream> make_stream(const std::string& name) = 0;
  virtual std::shared_ptr<DeviceEvent> make_event() = 0;

  /// Where the application computes, and where calls without a stream run.
  virtual DeviceStream& caller_stream() = 0;
};

}  // namespace meshard::detail
