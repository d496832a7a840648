#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "comm/transports/nccl/api.hpp"

namespace meshard::detail {

/// Runs those calls of blocking communicators that may wait for other ranks, one at a time. The
/// caller meanwhile keeps its deadline, and advances MPI.
class HelperThread {
 public:
  explicit HelperThread(int gpu);
  HelperThread(const HelperThread&) = delete;
  HelperThread& operator=(const HelperThread&) = delete;

  /// Does not wait for a call that is still running.
  ~HelperThread();

  /// The last call must have returned.
  void start(std::function<ncclResult_t()> call);

  /// Nothing while the call is running.
  [[nodiscard]] std::optional<ncclResult_t> result() const;

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
  std::thread thread_;
};

}  // namespace meshard::detail
