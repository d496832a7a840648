#include "gil.hpp"

#include <nanobind/stl/string.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "caller.hpp"
#include "meshard/error.hpp"

namespace meshard::python {
namespace {

std::atomic<bool> is_ending = false;
std::atomic<bool> is_exiting = false;
std::atomic<bool> is_forked = false;
std::atomic<int> threads_in_python = 0;
std::atomic<int> threads_in_meshard = 0;

// A forked child inherits the count but not the threads, so this wait needs a limit.
void wait_for_zero(const std::atomic<int>& count) {
  for (int naps = 0; count > 0 && naps < 1000; ++naps)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

[[noreturn]] void sleep_forever() {
  for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
}

}  // namespace

LeavePython::LeavePython() : thread_((++threads_in_meshard, PyEval_SaveThread())) {}

LeavePython::~LeavePython() {
  --threads_in_meshard;
  if (is_exiting) sleep_forever();
  try {
    PyEval_RestoreThread(thread_);
  } catch (...) {
    sleep_forever();
  }
}

void stop_daemon_threads() {
  is_exiting = true;
  wait_for_zero(threads_in_meshard);
}

bool daemon_threads_must_stop() { return is_exiting; }

void leak_all_handles() { is_forked = true; }

void stop_entering_python() {
  is_ending = true;
  without_gil([] { wait_for_zero(threads_in_python); });
}

void throw_as_error(const nb::python_error& raised) {
  const nb::object describe = nb::module_::import_("meshard._process").attr("describe");
  throw Error(ErrorCode::cancelled, nb::cast<std::string>(describe(raised.value())));
}

EnterPython::EnterPython() : has_entered_((++threads_in_python, !is_ending)) {
  if (has_entered_) state_ = PyGILState_Ensure();
}

EnterPython::~EnterPython() {
  if (has_entered_) PyGILState_Release(state_);
  --threads_in_python;
}

void destroy_without_gil(void* object, void (*destroy)(void*)) {
  if (is_ending || is_forked) return;
  if (PyGILState_Check() == 0) {
    destroy(object);
    return;
  }
  without_gil([&] { destroy(object); });
  raise_interruption_later();
}

}  // namespace meshard::python
