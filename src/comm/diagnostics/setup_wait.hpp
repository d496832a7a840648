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

/// The waits of set-up among the ranks of a scope. Each has the scope's deadline, appears in the
/// flight record, and lets all streams advance.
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

  /// After a failure: waits end within this limit, and do not look for the missing rank.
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
