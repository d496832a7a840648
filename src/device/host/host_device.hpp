#pragma once

#include <memory>

#include "device/device.hpp"
#include "device/host/host_stream.hpp"

namespace meshard::detail {

class HostDevice final : public Device {
 public:
  std::shared_ptr<Allocation> allocate(std::size_t count, DType dtype) override;
  std::shared_ptr<DeviceStream> make_stream(const std::string& name) override;
  std::shared_ptr<DeviceEvent> make_event() override;
  DeviceStream& caller_stream() override { return caller_; }

  Engine& engine() { return *engine_; }

 private:
  std::shared_ptr<Engine> engine_ = std::make_shared<Engine>();
  HostStream caller_{engine_, "caller", HostStream::Kind::caller};
};

}  // namespace meshard::detail
