// Python's global lock, and objects that cross it.
//
// The rule: no thread calls into meshard's waits or locks while it holds the GIL. A thread inside
// meshard may then take the GIL at any time, to run a callback or to drop an array.

#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <utility>

namespace meshard::python {

namespace nb = nanobind;

/// Releases the GIL for a call into meshard. A daemon thread that outlives the interpreter stops in
/// the destructor for good, where Python would end it by unwinding, which aborts the process.
class LeavePython {
 public:
  LeavePython();
  LeavePython(const LeavePython&) = delete;
  LeavePython& operator=(const LeavePython&) = delete;
  ~LeavePython();

 private:
  PyThreadState* thread_;
};

using NoGil = nb::call_guard<LeavePython>;

template <class Body>
decltype(auto) without_gil(const Body& body) {
  const LeavePython left;
  return body();
}

/// After Python has shut down. Interrupts the waits of daemon threads, and waits for those to leave
/// meshard, so that the contexts can end.
void stop_daemon_threads();
bool daemon_threads_must_stop();

/// In a forked child. A destructor would free memory that the parent still uses.
void leak_all_handles();

/// With the GIL, before the interpreter shuts down. Waits for the threads that hold an EnterPython.
void stop_entering_python();

/// Takes the GIL on any thread. It is false, and takes nothing, once Python is ending.
class EnterPython {
 public:
  EnterPython();
  EnterPython(const EnterPython&) = delete;
  EnterPython& operator=(const EnterPython&) = delete;
  ~EnterPython();

  explicit operator bool() const { return has_entered_; }

 private:
  bool has_entered_;
  PyGILState_STATE state_ = PyGILState_UNLOCKED;
};

/// Shares something that holds Python objects with code that may drop it on any thread.
template <class T>
std::shared_ptr<T> share_from_python(T value) {
  return {new T(std::move(value)), [](T* owned) {
            if (const EnterPython entered; entered) delete owned;
          }};
}

/// Runs a destructor of meshard's, which may wait. While Python is ending it does nothing: the
/// ranks drop their objects in no common order then, and the context's end settles all work.
void destroy_without_gil(void* object, void (*destroy)(void*));

/// Shares a handle of meshard's with Python, which may drop it while it holds the GIL.
template <class T>
std::shared_ptr<T> share_with_python(T* handle) {
  return {handle, [](T* owned) {
            destroy_without_gil(owned, [](void* object) { delete static_cast<T*>(object); });
          }};
}

/// With the GIL. Throws an Error that tells, in one line, what Python has raised and where.
[[noreturn]] void throw_as_error(const nb::python_error& raised);

/// Runs Python code from inside a call of meshard's, whose other ranks may have to hear its error.
template <class Body>
decltype(auto) with_gil(const Body& body) {
  const nb::gil_scoped_acquire acquired;
  try {
    return body();
  } catch (const nb::python_error& raised) {
    throw_as_error(raised);
  }
}

/// A Python function that meshard calls. Copies may be dropped on any thread.
template <class Signature>
class Callback;

template <class Result, class... Arguments>
class Callback<Result(Arguments...)> {
 public:
  explicit Callback(nb::object function) : function_(share_from_python(std::move(function))) {}

  Result operator()(Arguments... arguments) const {
    return with_gil([&] { return nb::cast<Result>((*function_)(arguments...)); });
  }

 private:
  std::shared_ptr<nb::object> function_;
};

}  // namespace meshard::python
