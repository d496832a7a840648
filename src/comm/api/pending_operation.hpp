#pragma once

namespace meshard::detail {

/// Work that a higher layer leaves running on a group, such as a background save. The context's end
/// finishes it, so that its errors are not lost. One thread at a time may use it.
class PendingOperation {
 public:
  PendingOperation() = default;
  PendingOperation(const PendingOperation&) = delete;
  PendingOperation& operator=(const PendingOperation&) = delete;
  virtual ~PendingOperation() = default;

  /// Collective. Throws on all members if the work has failed.
  virtual void finish() = 0;

  /// Finishes as much as it can without communicating, within the timeout.
  virtual void finish_alone() noexcept = 0;
};

}  // namespace meshard::detail
