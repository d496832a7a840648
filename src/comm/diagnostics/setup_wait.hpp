#pragma once

#include <mpi.h>

#include <exception>
#include <functional>
#include <string_view>

#include "comm/bootstrap/mpi_calls.hpp"
#include "comm/diagnostics/watchdog.hpp"
#include "device/host/engine.hpp"

namespace meshard::detail {

/// The waits of set-up among the ranks of a scope. They have a deadline, are recorded, and let all
/// streams advance.
class Waiter {
 public:
  /// One thing that the ranks meet for, as in "making a mesh". All of them take the same steps,
  /// but for those with a peer.
  class Step {
   public:
    Step(const Waiter& waiter, std::string_view what, int peer = kNobody);
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    ~Step();

    void wait(MPI_Request& request) const;
    void wait_until(const std::function<bool()>& done) const;

   private:
    const Waiter& waiter_;
    Record& record_;
    int exceptions_at_birth_ = std::uncaught_exceptions();
  };

  Waiter(Engine& engine, Watchdog& watchdog, Scope& scope, Seconds limit)
      : engine_(&engine), watchdog_(&watchdog), scope_(&scope), limit_(limit) {}

  [[nodiscard]] Scope& scope() const { return *scope_; }
  [[nodiscard]] Engine& engine() const { return *engine_; }
  [[nodiscard]] Watchdog& watchdog() const { return *watchdog_; }

  /// After a failure: it gives up sooner, and does not look for a cause.
  [[nodiscard]] Waiter impatient(Seconds limit) const;

  void wait(MPI_Request& request, std::string_view what) const { Step(*this, what).wait(request); }

 private:
  Engine* engine_;
  Watchdog* watchdog_;
  Scope* scope_;
  Seconds limit_;
  bool explains_ = true;
};

}  // namespace meshard::detail
