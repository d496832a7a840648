#include "comm/diagnostics/hang_monitor.hpp"

#include <utility>

#include "core/quiet_thread.hpp"

namespace meshard::detail {
namespace {

constexpr std::chrono::milliseconds kMonitorInterval{250};

}  // namespace

HangMonitor::HangMonitor(std::vector<Rule> rules, std::function<void(const std::string&)> on_hang)
    : rules_(std::move(rules)),
      deadlines_(rules_.size(), Deadline(Seconds())),
      on_hang_(std::move(on_hang)) {
  std::promise<void> end;
  ended_ = end.get_future();
  // Detached, because nothing could join it in a process that exits with its context alive.
  start_quiet_thread("meshard-monitor", [this, end = std::move(end)]() mutable {
    run();
    end.set_value();
  }).detach();
}

HangMonitor::~HangMonitor() {
  make_request(Request::stop);
  ended_.wait();
}

void HangMonitor::stop_when_idle() { make_request(Request::stop_when_idle); }

void HangMonitor::make_request(Request request) {
  const std::lock_guard lock(mutex_);
  request_ = request;
  requested_.notify_one();
}

void HangMonitor::run() {
  std::unique_lock lock(mutex_);
  while (request_ != Request::stop) {
    bool any_holds = false;
    for (std::size_t index = 0; index < rules_.size(); ++index) {
      const Rule& rule = rules_[index];
      Deadline& deadline = deadlines_[index];
      if (!rule.holds()) {
        deadline.restart();
        continue;
      }
      any_holds = true;
      deadline.set_limit(rule.limit());
      if (!deadline.expired()) continue;
      lock.unlock();
      on_hang_(fmt::format("{} within {} s", rule.complaint, deadline.limit().count()));
      return;
    }
    if (!any_holds && request_ == Request::stop_when_idle) return;
    requested_.wait_for(lock, kMonitorInterval);
  }
}

}  // namespace meshard::detail
