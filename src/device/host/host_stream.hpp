#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <string>

#include "core/fail.hpp"
#include "device/device.hpp"
#include "device/host/engine.hpp"

namespace meshard::detail {

/// A position in a stream's work. A mark without a queue counts as reached.
struct StreamMark {
  std::shared_ptr<TaskQueue> queue;
  std::uint64_t position = 0;

  [[nodiscard]] Progress poll() const {
    return !queue || queue->reached(position) ? Progress::done : Progress::blocked;
  }
};

/// An event of host streams: it stores the mark at which it was last recorded. Any thread may use
/// it.
class HostEvent final : public DeviceEvent {
 public:
  explicit HostEvent(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}

  [[nodiscard]] Device device() const override { return Device::host; }
  [[nodiscard]] bool query() override { return mark().poll() == Progress::done; }
  [[nodiscard]] bool reached() override;
  void synchronize() override;

 private:
  friend class HostStream;

  [[nodiscard]] StreamMark mark();
  void set_mark(StreamMark mark);

  std::shared_ptr<Engine> engine_;
  SpinLock lock_;
  StreamMark mark_;
};

/// A stream on the CPU: a TaskQueue that the engine advances, or the calling thread itself. Any
/// thread may submit to it, or wait for it.
class HostStream final : public DeviceStream {
 public:
  enum class Kind {
    queued,
    /// Has no queue: `submit` runs the task to its end on the calling thread.
    caller,
  };

  HostStream(std::shared_ptr<Engine> engine, std::string name, Kind kind);
  HostStream(const HostStream&) = delete;
  HostStream& operator=(const HostStream&) = delete;
  ~HostStream() override;

  /// The caller has checked the stream's device.
  static HostStream& of(DeviceStream& stream) { return static_cast<HostStream&>(stream); }

  [[nodiscard]] const Engine& engine() const { return *engine_; }
  [[nodiscard]] bool is_caller() const { return !queue_; }

  /// Enqueues the task, or runs it now on the caller's stream. If the queue has failed or the task
  /// throws, Task::cancel is called.
  template <class T>
  void submit(T task) {
    if (!queue_) {
      run(task);
      return;
    }
    engine_->check_running();
    try {
      engine_->submit(queue_, task);
    } catch (...) {
      engine_->mark_failure_thrown();
      engine_->park();
      task.cancel(current_error());
      throw;
    }
  }

  /// Runs the task to its end on the calling thread, whatever the kind of this stream.
  template <class T>
  void run(T&& task) {
    engine_->check_running();
    try {
      engine_->wait([&] { return task.poll(Poller::caller); });
    } catch (...) {
      task.cancel(current_error());
      throw;
    }
  }

  [[nodiscard]] Device device() const override { return Device::host; }
  void refuse_capture(std::string_view /*call*/) const override {}
  void record(DeviceEvent& event) override;
  void wait(DeviceEvent& event) override;
  void synchronize() override;
  void reserve(std::size_t operations) override;
  void cancel(const Error& cause) noexcept override;
  void abandon() noexcept override;

  /// Records the event, even on a stream that has failed, and then polls the first task once.
  void record_and_start(DeviceEvent& event);

  /// After this, the destructor neither waits for the pending work nor drops it.
  void detach() { is_detached_ = true; }

 private:
  [[nodiscard]] HostEvent& own(DeviceEvent& event) const;
  [[nodiscard]] StreamMark end() const;

  std::shared_ptr<Engine> engine_;
  std::shared_ptr<TaskQueue> queue_;
  bool is_detached_ = false;
  int exceptions_at_birth_ = std::uncaught_exceptions();
};

}  // namespace meshard::detail
