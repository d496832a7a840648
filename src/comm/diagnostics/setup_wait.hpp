#pragma once

#include <mpi.h>

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "comm/bootstrap/wait_policy.hpp"
#include "comm/diagnostics/watchdog.hpp"
#include "device/host/engine.hpp"

namespace meshard::detail {

/// The WaitPolicy for set-up among the ranks of a scope. Each wait has the scope's timeout, appears
/// in the flight record, and lets all host streams advance. Only threads that may call MPI may
/// wait, and `shorten` must not be called during a wait.
class SetupWaits final : public WaitPolicy {
 public:
  /// One entry of the flight record, which can span several waits.
  class Step {
   public:
    Step(const SetupWaits& waits, std::string_view what, int peer = kNobody);
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    ~Step();

    void wait_until(const std::function<bool()>& done) const;

   private:
    const SetupWaits& waits_;
    Record& record_;
    int exceptions_at_birth_ = std::uncaught_exceptions();
  };

  SetupWaits(Engine& engine, Watchdog& watchdog, std::shared_ptr<Scope> scope)
      : engine_(engine), watchdog_(watchdog), scope_(std::move(scope)) {}

  [[nodiscard]] Scope& scope() const { return *scope_; }

  /// For use after a failure: later waits time out within `limit`, and run no hang probe to find
  /// the missing rank. An empty limit restores the normal waits.
  void shorten(std::optional<Seconds> limit) { short_limit_ = limit; }

  void wait_until(std::string_view what, const std::function<bool()>& done,
                  int peer) const override {
    Step(*this, what, peer).wait_until(done);
  }
  [[nodiscard]] Error report(const Error& error) const override;
  [[nodiscard]] const std::string& label() const override { return scope_->label; }

 private:
  Engine& engine_;
  Watchdog& watchdog_;
  std::shared_ptr<Scope> scope_;
  std::optional<Seconds> short_limit_;
};

}  // namespace meshard::detail
