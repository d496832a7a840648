#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "meshard/error.hpp"
#include "meshard/peer.hpp"

namespace meshard::detail {

/// How set-up waits for other ranks. The diagnostics layer implements it, with deadlines and
/// reports.
class WaitPolicy {
 public:
  /// Polls `done` until it returns true, or throws. `what` names the step, as in "making a mesh".
  /// `peer` is kNobody for a step that all ranks take. Otherwise it is the one context rank that
  /// this step waits for.
  virtual void wait_until(std::string_view what, const std::function<bool()>& done,
                          int peer) const = 0;

  /// Adds diagnostics to an error that leaves the ranks out of step, just before it is thrown.
  [[nodiscard]] virtual Error report(const Error& error) const = 0;

  /// The ranks that wait together, as errors name them: `group "dp" (3 ranks)`.
  [[nodiscard]] virtual const std::string& label() const = 0;

 protected:
  WaitPolicy() = default;
  WaitPolicy(const WaitPolicy&) = default;
  WaitPolicy& operator=(const WaitPolicy&) = default;
  ~WaitPolicy() = default;
};

}  // namespace meshard::detail
