#include "simulator/state.hpp"

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <sstream>
#include <thread>

namespace meshard::sim {
namespace {

thread_local int depth_inside = 0;
thread_local int gpu_of_thread = 0;

}  // namespace

Inside::Inside() { ++depth_inside; }
Inside::~Inside() { --depth_inside; }
bool inside() { return depth_inside > 0; }

void configure(const Machine& machine) {
  const Locked locked;
  state().machine = machine;
  state().random.seed(machine.seed);
  state().drops = nullptr;
  state().dropped_kernels = nullptr;
  state().stalls_next_operation = false;
  state().injected_times = 0;
  state().spoilt = false;
}

Findings::Findings() {
  const Locked locked;
  state().findings = &text_;
}

Findings::~Findings() {
  const Locked locked;
  state().findings = nullptr;
}

std::string Findings::text() const {
  const Locked locked;
  return text_;
}

void nap(std::chrono::microseconds length) {
  state().mutex.unlock();
  std::this_thread::sleep_for(length);
  state().mutex.lock();
}

void report(const std::string& finding) {
  const Locked locked;
  if (state().findings != nullptr) {
    *state().findings += finding + "\n";
    return;
  }
  std::fprintf(stderr, "GPU simulator: %s\n", finding.c_str());
  std::abort();
}

Counts counts() {
  const Locked locked;
  return state().counts;
}

void inject(const std::string& calls, int status, int times) {
  const Locked locked;
  state().injected_calls = calls;
  state().injected_status = status;
  state().injected_times = times;
}

int injected(std::string_view call) {
  if (state().injected_times == 0 || !call.starts_with(state().injected_calls)) return 0;
  --state().injected_times;
  const int status = state().injected_status;
  if (status != kHang) return status;
  for (;;) nap();
}

void drop_waits(std::function<bool(int, int)> which) {
  const Locked locked;
  state().drops = std::move(which);
}

void drop_kernels(std::function<bool(const std::string&)> which) {
  const Locked locked;
  state().dropped_kernels = std::move(which);
}

void stall_next_operation() {
  const Locked locked;
  state().stalls_next_operation = true;
}

std::vector<Launch> launches_of(const std::function<void()>& action) {
  std::vector<Launch> launches;
  const auto collect_in = [](std::vector<Launch>* list) {
    const Locked locked;
    state().launches = list;
  };
  collect_in(&launches);
  try {
    action();
  } catch (...) {
    collect_in(nullptr);
    throw;
  }
  collect_in(nullptr);
  return launches;
}

int& current_gpu() { return gpu_of_thread; }

std::vector<int> visible_gpus() {
  std::vector<int> gpus;
  if (const char* list = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream numbers(list);
    for (int gpu = 0; numbers >> gpu && gpu >= 0 && gpu < state().machine.gpus; numbers.ignore()) {
      gpus.push_back(gpu);
    }
  } else {
    gpus.resize(state().machine.gpus);
    std::iota(gpus.begin(), gpus.end(), 0);
  }
  return gpus;
}

}  // namespace meshard::sim
