#include "caller.hpp"

#include <algorithm>
#include <chrono>
#include <optional>
#include <unordered_map>
#include <vector>

#include "gil.hpp"

namespace meshard::python {
namespace {

using SignalClock = std::chrono::steady_clock;

// Taking the GIL can stall a wait for milliseconds, so it must be rare.
constexpr std::chrono::milliseconds kBetweenSignalChecks{100};

struct SourceFile {
  nb::object key;  ///< Held so that no other string gets its address.
  std::string name;
  bool is_skipped = false;
};

struct CallerState {
  std::vector<std::string> skipped_folders;
  std::unordered_map<PyObject*, SourceFile> files;
  nb::object filename_attribute = nb::steal(PyUnicode_InternFromString("co_filename"));
  unsigned long main_thread = 0;
  SignalClock::time_point next_signal_check;
  std::optional<nb::python_error> interruption;  ///< Only the main thread touches it.
};

/// Never destroyed: flight records point to the names until the process ends.
CallerState& caller_state() {
  static auto* const state = new CallerState();
  return *state;
}

bool lies_in_skipped_folder(const std::string& name) {
  return std::ranges::any_of(caller_state().skipped_folders,
                             [&](const std::string& folder) { return name.starts_with(folder); });
}

const SourceFile& file_of(PyFrameObject* frame) {
  CallerState& state = caller_state();
  const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const nb::object key = nb::getattr(code, state.filename_attribute);
  const auto [found, is_new] = state.files.try_emplace(key.ptr());
  if (is_new) {
    const std::string name = nb::steal<nb::bytes>(PyUnicode_EncodeFSDefault(key.ptr())).c_str();
    found->second = {key, name, lies_in_skipped_folder(name)};
  }
  return found->second;
}

bool is_main_thread() { return PyThread_get_thread_ident() == caller_state().main_thread; }

}  // namespace

Caller python_caller() {
  nb::object current = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (current) {
    auto* const frame = reinterpret_cast<PyFrameObject*>(current.ptr());
    const SourceFile& file = file_of(frame);
    nb::object outer;
    if (file.is_skipped) outer = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
    if (!outer)
      return {file.name.c_str(), static_cast<std::uint32_t>(PyFrame_GetLineNumber(frame))};
    current = std::move(outer);
  }
  return {};
}

void skip_frames_in(std::string folder) {
  caller_state().skipped_folders.push_back(std::move(folder));
  for (auto& [key, file] : caller_state().files)
    file.is_skipped = lies_in_skipped_folder(file.name);
}

void set_main_thread(unsigned long identifier) { caller_state().main_thread = identifier; }

bool signal_has_raised() {
  if (!is_main_thread()) return daemon_threads_must_stop();
  CallerState& state = caller_state();
  if (state.interruption) return true;
  const SignalClock::time_point now = SignalClock::now();
  if (now < state.next_signal_check) return false;
  state.next_signal_check = now + kBetweenSignalChecks;
  if (const EnterPython entered; entered && PyErr_CheckSignals() != 0) state.interruption.emplace();
  return state.interruption.has_value();
}

bool restore_interruption() {
  std::optional<nb::python_error>& interruption = caller_state().interruption;
  if (!is_main_thread() || !interruption) return false;
  interruption->restore();
  interruption.reset();
  return true;
}

void raise_interruption_later() {
  if (is_main_thread() && caller_state().interruption)
    Py_AddPendingCall([](void* /*unused*/) { return restore_interruption() ? -1 : 0; }, nullptr);
}

}  // namespace meshard::python
