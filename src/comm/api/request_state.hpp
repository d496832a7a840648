#pragma once

#include <functional>
#include <memory>

#include "comm/api/rank_state.hpp"

namespace meshard::detail {

/// The state behind a Request handle. Any thread may use it. On the host, each request's call has a
/// stream to itself, so that it waits for no other request. On a GPU, GpuRequests runs the call.
class RequestState {
 public:
  /// See Environment::start_request.
  RequestState(std::shared_ptr<RankState> rank, Device kind, DeviceStream* after,
               const std::function<void(DeviceStream&)>& enqueue);
  RequestState(const RequestState&) = delete;
  RequestState& operator=(const RequestState&) = delete;
  ~RequestState();

  bool test();
  void wait();
  std::shared_ptr<DeviceEvent> event();
  void then(Request::Callback callback);
  void keep(std::shared_ptr<const void> owner);
  void detach();
  void cancel(bool is_unwinding) noexcept;

 private:
  class Completion;
  class CompletionTask;

  /// Completes the request if `is_done` returns true or throws. Returns whether the request is
  /// complete, and throws if it has failed.
  template <class IsDone>
  bool complete_if(const IsDone& is_done);
  void launch_if_held();
  void add_completion_task();
  void cancel_on_gpu(const Error& cause, bool is_unwinding) noexcept;

  std::shared_ptr<RankState> rank_;
  std::shared_ptr<HostStream> host_stream_;  ///< Null on a GPU.
  std::shared_ptr<GpuWork> gpu_work_;        ///< Null on the host.
  std::shared_ptr<DeviceEvent> done_;
  std::shared_ptr<Completion> completion_;
  std::atomic<bool> has_completion_task_ = false;
  std::atomic<bool> is_detached_ = false;
  int exceptions_at_birth_ = std::uncaught_exceptions();
};

/// Whether this thread is running a request's callback. It may then be the progress thread, or be
/// in the middle of another call, so it cannot end the context.
bool is_in_request_callback();

}  // namespace meshard::detail
