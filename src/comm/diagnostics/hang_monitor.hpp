#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <string>
#include <vector>

#include "core/deadline.hpp"

namespace meshard::detail {

/// A thread that reports when a condition has held for too long. It takes no lock but its own, so
/// it still runs when all other threads are blocked inside CUDA or NCCL. Any thread may call
/// `stop_when_idle`.
class HangMonitor {
 public:
  struct Rule {
    std::function<bool()> holds;     ///< Must not block.
    std::function<Seconds()> limit;  ///< How long it may hold. Must not block.
    std::string complaint;  ///< Goes before "within N s", as in "the abort did not finish".
  };

  /// The thread calls `on_hang` once, with the complaint and the time limit of the first rule that
  /// has held until its deadline.
  HangMonitor(std::vector<Rule> rules, std::function<void(const std::string&)> on_hang);
  HangMonitor(const HangMonitor&) = delete;
  HangMonitor& operator=(const HangMonitor&) = delete;
  ~HangMonitor();

  /// Lets the thread end as soon as no condition holds.
  void stop_when_idle();

 private:
  enum class Request { none, stop_when_idle, stop };

  void make_request(Request request);
  void run();

  std::vector<Rule> rules_;
  /// One for each rule. The constructor allocates them, because the thread may first run during a
  /// training step, which must allocate nothing.
  std::vector<Deadline> deadlines_;
  std::function<void(const std::string&)> on_hang_;
  std::mutex mutex_;
  std::condition_variable requested_;
  Request request_ = Request::none;
  std::future<void> ended_;
};

}  // namespace meshard::detail
