#pragma once

#include <memory>

#include "device/device.hpp"
#include "device/host/host_stream.hpp"

namespace meshard::detail {

/// The CPU as a device: private memory, and streams that the progress engine advances. Any thread
/// may use it.
class HostDevice final : public AnyDevice {
 public:
  std::shared_ptr<Allocation> allocate(std::size_t count, DType dtype) override;
  std::shared_ptr<Allocation> allocate_pinned(std::size_t count, DType dtype) override {
    return allocate(count, dtype);
  }
  std::shared_ptr<DeviceStream> make_stream(const std::string& name, Priority priority) override;
  std::shared_ptr<DeviceEvent> make_event() override;
  DeviceStream& caller_stream() override { return caller_; }
  [[nodiscard]] bool owns(const DeviceStream& stream) const override;
  void check_place(ConstView /*view*/, std::string_view /*role*/) const override {}

  /// Like `allocate`, but only the pages of the first `used` elements take memory before they are
  /// written.
  static std::shared_ptr<Allocation> allocate_padded(std::size_t count, DType dtype,
                                                     std::size_t used);

  Engine& engine() { return *engine_; }
  [[nodiscard]] const std::shared_ptr<Engine>& shared_engine() const { return engine_; }

 private:
  std::shared_ptr<Engine> engine_ = std::make_shared<Engine>();
  HostStream caller_{engine_, "caller", HostStream::Kind::caller};
};

}  // namespace meshard::detail
