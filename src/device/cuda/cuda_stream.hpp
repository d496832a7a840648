#pragma once

#include <exception>
#include <memory>
#include <string>

#include "device/cuda/cuda_device.hpp"

namespace meshard::detail {

class CudaEvent final : public DeviceEvent, public std::enable_shared_from_this<CudaEvent> {
 public:
  explicit CudaEvent(std::shared_ptr<CudaDevice> owner) : owner_(std::move(owner)) {}

  [[nodiscard]] Device device() const override { return Device::cuda; }
  [[nodiscard]] bool query() override;
  [[nodiscard]] bool reached() override;
  void synchronize() override;
  void throw_deferred_error() override { owner_->deferred_checks().run(recorded_); }

 private:
  friend class CudaGraph;
  friend class CudaStream;

  void refuse_if_captured() const;

  std::shared_ptr<CudaDevice> owner_;
  std::shared_ptr<Marker> own_ = std::make_shared<Marker>();
  std::shared_ptr<const Marker> latest_ = own_;  ///< Or the end of a graph that records the event.
  AwaitedWork recorded_;
};

/// A stream that someone else has made.
class CudaStream : public DeviceStream {
 public:
  CudaStream(CudaDevice& owner, const std::string& name, cudaStream_t native);

  /// The caller has checked the stream's device.
  static CudaStream& of(DeviceStream& stream) { return static_cast<CudaStream&>(stream); }

  [[nodiscard]] CudaDevice& owner() const { return owner_; }
  [[nodiscard]] cudaStream_t native() const { return native_; }
  /// Whether its work goes into a graph, or would spoil the capture of one.
  [[nodiscard]] bool is_captured() const;

  [[nodiscard]] Device device() const override { return Device::cuda; }
  void record(DeviceEvent& event) override;
  void wait(DeviceEvent& event) override;
  void synchronize() override;
  void add_deferred_check(const std::shared_ptr<DeferredCheck>& check) override {
    owner_.deferred_checks().add(native_, check);
  }
  void throw_deferred_error() override { owner_.deferred_checks().run({native_, Clock::now()}); }
  [[nodiscard]] Capture* capture(std::string_view call) const override;
  void refuse_capture(std::string_view call) const override;
  void reserve(std::size_t /*operations*/) override {}
  void cancel(const Error& cause) noexcept override;
  void abandon() noexcept override;

 private:
  [[nodiscard]] CudaEvent& own_event(DeviceEvent& event) const;

  CudaDevice& owner_;
  cudaStream_t native_;
  std::string label_;
};

class OwnedCudaStream final : public CudaStream {
 public:
  OwnedCudaStream(std::shared_ptr<CudaDevice> owner, const std::string& name, Priority priority);
  OwnedCudaStream(const OwnedCudaStream&) = delete;
  OwnedCudaStream& operator=(const OwnedCudaStream&) = delete;
  ~OwnedCudaStream() override;

 private:
  std::shared_ptr<CudaDevice> kept_owner_;
  int exceptions_at_birth_ = std::uncaught_exceptions();
};

}  // namespace meshard::detail
