#pragma once

#include <fmt/core.h>

#include <mutex>
#include <random>
#include <string_view>
#include <utility>

#include "simulator/simulator.hpp"

// What the parts of the simulator share. One lock guards all of it, and all of theirs.

namespace meshard::sim {

struct State {
  std::recursive_mutex mutex;
  Machine machine;
  std::mt19937_64 random{1};
  Counts counts;
  std::string* findings = nullptr;
  std::vector<Launch>* launches = nullptr;
  std::function<bool(int, int)> drops;
  std::function<bool(const std::string&)> dropped_kernels;
  bool stalls_next_operation = false;
  std::string injected_calls;
  int injected_status = 0;
  int injected_times = 0;
  bool spoilt = false;  ///< By an illegal address, which fails all later calls.
};

/// Never destroyed, since its threads outlive main.
template <class T>
T& immortal() {
  static T* const object = new T();
  return *object;
}

inline State& state() { return immortal<State>(); }

/// Makes inside() true for a scope.
class Inside {
 public:
  Inside();
  Inside(const Inside&) = delete;
  Inside& operator=(const Inside&) = delete;
  ~Inside();
};

struct Locked {
  Inside inside;
  std::unique_lock<std::recursive_mutex> lock{state().mutex};
};

/// Lets other threads into the simulator for a moment. The caller holds the lock exactly once.
void nap(std::chrono::microseconds length = std::chrono::milliseconds(1));

void report(const std::string& finding);

/// Reports a finding unless the rule holds, and says whether it does.
template <class... Args>
bool require(bool rule, fmt::format_string<Args...> finding, Args&&... args) {
  if (!rule) report(fmt::format(finding, std::forward<Args>(args)...));
  return rule;
}

/// The injected status for this call, or 0.
int injected(std::string_view call);

/// This thread's, as cudaSetDevice counts.
int& current_gpu();

/// The machine's numbers of the GPUs that CUDA_VISIBLE_DEVICES shows.
std::vector<int> visible_gpus();

}  // namespace meshard::sim
