#include "gil.hpp"

#include <atomic>
#include <chrono>
#include <thread>

#include "caller.hpp"

namespace meshard::python {
namespace {

std::atomic<bool> is_ending = false;
std::atomic<int> threads_in_python = 0;

}  // namespace

bool python_is_ending() { return is_ending; }

void stop_entering_python() {
  is_ending = true;
  const nb::gil_scoped_release released;
  // A forked child inherits the count but not the threads, so this wait needs a limit.
  for (int naps = 0; threads_in_python > 0 && naps < 1000; ++naps)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

EnterPython::EnterPython() : has_entered_((++threads_in_python, !is_ending)) {
  if (has_entered_) state_ = PyGILState_Ensure();
}

EnterPython::~EnterPython() {
  if (has_entered_) PyGILState_Release(state_);
  --threads_in_python;
}

void destroy_without_gil(void* object, void (*destroy)(void*)) {
  if (is_ending) return;
  if (PyGILState_Check() == 0) {
    destroy(object);
    return;
  }
  without_gil([&] { destroy(object); });
  raise_interruption_later();
}

}  // namespace meshard::python
