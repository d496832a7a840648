#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "core/deadline.hpp"
#include "device/cuda/cuda_memory.hpp"
#include "device/cuda/deferred_checks.hpp"
#include "device/cuda/graph_handles.hpp"
#include "device/cuda/marker.hpp"
#include "device/device.hpp"
#include "device/host/engine.hpp"

namespace meshard::detail {

class CudaGraph;
class CudaStream;

/// The work on a GPU that waits for other ranks. Any thread that may call MPI may call these.
class RemoteWork {
 public:
  struct Status {
    bool is_pending = false;
    /// Whether the awaited work may follow a call that the GPU has finished, but that the other
    /// ranks are not yet known to agree on.
    bool has_unverified_results = false;
  };

  /// Looks for errors, disagreements and missed deadlines, which fail the device.
  virtual Status poll(const AwaitedWork& awaited) noexcept = 0;

  /// Fails the device, and makes the GPU let go of the work.
  virtual void cancel(const Error& cause) noexcept = 0;

  /// Adds to the device's error where the other ranks are.
  virtual Error explain(const Error& cause) noexcept = 0;

 protected:
  ~RemoteWork() = default;
};

/// Shared by all contexts of a process on one GPU.
struct LaunchOrder {
  /// Held while a collective is enqueued, and while the GPU is synchronised.
  std::mutex mutex;
  /// The end of the last collective.
  std::shared_ptr<const Marker> last = std::make_shared<Marker>();
};

/// A context's GPU. It fails as a whole: once a collective is given up, what follows it on any
/// stream has read garbage. Streams and events keep it alive.
class CudaDevice final : public AnyDevice, public std::enable_shared_from_this<CudaDevice> {
 public:
  /// Waits advance the engine's streams, and MPI.
  static std::shared_ptr<CudaDevice> open(int gpu, std::shared_ptr<Engine> engine, Seconds timeout);

  CudaDevice(int gpu, std::shared_ptr<Engine> engine, Seconds timeout);
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;
  ~CudaDevice() override;

  /// Frees the memory and refuses all further work. Local.
  void close() noexcept;

  [[nodiscard]] int gpu() const { return gpu_; }
  [[nodiscard]] Engine& engine() const { return *engine_; }
  [[nodiscard]] Seconds timeout() const { return timeout_; }
  [[nodiscard]] LaunchOrder& launch_order() const { return *order_; }

  [[nodiscard]] DeferredChecks& deferred_checks() { return deferred_checks_; }
  void throw_deferred_error() override { deferred_checks_.run_all(); }

  /// A context captures one graph at a time.
  void begin_capture(CudaGraph& graph);
  void end_capture() { capturing_thread_ = std::thread::id(); }
  /// The graph that this thread is capturing, or null.
  [[nodiscard]] CudaGraph* capture() const {
    return capturing_thread_.load() == std::this_thread::get_id() ? capture_ : nullptr;
  }
  [[nodiscard]] bool is_capturing() const override { return capture() != nullptr; }
  void refuse_capture(std::string_view call) const override;
  [[nodiscard]] const std::shared_ptr<GraphHandles>& graphs() const { return graphs_; }

  /// The buffer of this context in which the view lies, or null. It needs the launch lock.
  [[nodiscard]] std::shared_ptr<Allocation> buffer_of(ConstView view) const {
    return memory_.allocation_at(view.data());
  }

  /// `remote` must live until close.
  void watch(RemoteWork& remote) { remote_ = &remote; }

  std::shared_ptr<Allocation> allocate(const MemorySource& source, std::size_t count, DType dtype);
  std::shared_ptr<Allocation> allocate(std::size_t count, DType dtype) override;
  std::shared_ptr<Allocation> allocate_pinned(std::size_t count, DType dtype) override;
  /// For an object whose destructor needs an idle GPU. Like a buffer, it is destroyed by the first
  /// allocation after the result has been dropped.
  std::shared_ptr<void> keep_until_idle(std::shared_ptr<void> object);
  /// Waits for the GPU, and frees what has been dropped.
  void free_unused();
  std::shared_ptr<DeviceStream> make_stream(const std::string& name, Priority priority) override;
  std::shared_ptr<DeviceStream> wrap(cudaStream_t stream, const std::string& name);
  std::shared_ptr<DeviceEvent> make_event() override;
  DeviceStream& caller_stream() override;
  [[nodiscard]] bool owns(const DeviceStream& stream) const override;
  void check_place(ConstView view, std::string_view role) const override;

  /// Both throw if the device has failed or is closed. `use` makes the GPU current for a scope.
  void check_usable() const;
  [[nodiscard]] OnGpu use() const;

  /// Acquire pairs with the release in set_failure, and shows the cause.
  [[nodiscard]] bool has_failed() const { return failed_.load(std::memory_order_acquire); }
  /// The first call asks the other ranks where they are, if this thread may call MPI.
  [[nodiscard]] const Error* failure(bool may_call_mpi = true) const;
  /// Whether `failure` has given the cause to anyone.
  [[nodiscard]] bool failure_was_read() const { return failure_was_read_; }
  /// Keeps the first cause.
  void set_failure(const Error& cause) noexcept;

  /// Gives up all collectives, if any is pending.
  void abandon(const Error& cause) noexcept;

  /// Polls for a state of the GPU's work. Collectives that were aborted, or on which the ranks
  /// disagree, can look finished. So the answer is yes only once both are ruled out.
  template <class Done>
  bool poll(const AwaitedWork& awaited, const Done& done, bool* remote_pending = nullptr) {
    const OnGpu current = use();
    const bool result = done();
    const RemoteWork::Status remote =
        remote_ != nullptr ? remote_->poll(awaited) : RemoteWork::Status{};
    if (remote_pending != nullptr) *remote_pending = remote.is_pending;
    check_usable();
    return result && !remote.has_unverified_results;
  }

  /// Polls until `done`. Collectives have deadlines of their own, and this has one for the rest.
  template <class Done>
  void wait(std::string_view what, const AwaitedWork& awaited, const Done& done) {
    Deadline deadline(timeout_);
    spin([&] {
      bool remote_pending = false;
      if (poll(awaited, done, &remote_pending)) return true;
      if (remote_pending) deadline.restart();
      if (deadline.expired()) report_timeout(what);
      return false;
    });
  }

  /// Calls `done` until it says so, and lets the host's work advance.
  template <class Done>
  void spin(const Done& done) {
    with_engine(
        [&] { engine_->wait([&] { return done() ? Progress::done : Progress::blocked; }); });
  }

  /// Lets the host's work advance once.
  void advance_once() {
    with_engine([&] { engine_->advance_once(); });
  }

  /// Waits for all collectives of this context.
  void drain();

  /// The same for those of all contexts on this GPU.
  void await_collectives();

 private:
  /// An error fails the device, since the caller will then assume that no work is pending.
  template <class Action>
  void with_engine(const Action& action) {
    check_usable();
    try {
      action();
    } catch (...) {
      engine_->park();
      give_up(current_error());
      throw;
    }
  }

  void wait_for_last_launch();
  void wait_until_idle();
  void give_up(const Error& cause) noexcept;
  [[noreturn]] void report_timeout(std::string_view what) const;

  int gpu_;
  std::shared_ptr<Engine> engine_;
  Seconds timeout_;
  std::shared_ptr<LaunchOrder> order_;
  std::unique_ptr<CudaStream> caller_;
  CudaMemory memory_;  ///< Guarded by the launch order's mutex.
  DeferredChecks deferred_checks_;
  std::atomic<std::thread::id> capturing_thread_;
  CudaGraph* capture_ = nullptr;  ///< Only that thread uses it.
  std::shared_ptr<GraphHandles> graphs_ = std::make_shared<GraphHandles>();
  RemoteWork* remote_ = nullptr;
  std::once_flag failing_;
  std::optional<Error> failure_;
  mutable std::once_flag explaining_;
  mutable std::optional<Error> explained_failure_;
  mutable std::atomic<bool> failure_was_read_ = false;
  std::atomic<bool> failed_ = false;
  /// Read by other contexts' threads. It publishes nothing, but is too rare to weaken its ordering.
  std::atomic<bool> closed_ = false;

  friend std::shared_ptr<AnyDevice> gpu_of(ConstView view, std::string_view role);
};

}  // namespace meshard::detail
