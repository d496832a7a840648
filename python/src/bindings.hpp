// The Python classes that several files share, and the functions that bind each file's part.

#pragma once

#include <memory>
#include <optional>

#include "arguments.hpp"
#include "caller.hpp"
#include "gil.hpp"

namespace meshard::python {

/// A context. It ends by a call or with the process, and never through the garbage collector, which
/// would end it at a different point on each rank. Use it with the GIL.
class PyContext {
 public:
  explicit PyContext(std::shared_ptr<Context> context)
      : context_(std::move(context)), gpu_(context_->gpu().value_or(0)) {}

  /// Throws once the context has ended.
  [[nodiscard]] std::shared_ptr<Context> get() const;

  [[nodiscard]] bool has_ended() const { return !context_; }
  std::shared_ptr<Context> take() { return std::exchange(context_, nullptr); }

  /// Null is the legacy default stream, for which this gives an empty Stream.
  [[nodiscard]] Stream wrap_stream(void* cuda_stream) const;

  [[nodiscard]] int gpu() const { return gpu_; }

 private:
  std::shared_ptr<Context> context_;
  int gpu_;
};

using ContextPointer = std::shared_ptr<PyContext>;

/// A handle of meshard's, and the context that it comes from.
template <class T>
struct Bound {
  Bound(T value, ContextPointer from)
      : handle(share_with_python(new T(std::move(value)))), context(std::move(from)) {}

  T* operator->() const { return handle.get(); }
  T& operator*() const { return *handle; }

  /// Binds the handle that `make` returns. It runs without the GIL.
  template <class Make>
  [[nodiscard]] auto derive(const Make& make) const {
    return Bound<decltype(make())>(without_gil(make), context);
  }

  std::shared_ptr<T> handle;
  ContextPointer context;
};

/// What Python's Context holds.
struct ContextHandle {
  std::shared_ptr<Context> operator->() const { return context->get(); }

  /// Binds the handle that `make` returns for the open context. It runs without the GIL.
  template <class Make>
  [[nodiscard]] auto derive(const Make& make) const {
    const std::shared_ptr<Context> open = context->get();
    return Bound<decltype(make(*open))>(without_gil([&] { return make(*open); }), context);
  }

  ContextPointer context;
};

using PyGroup = Bound<Group>;
using PyMesh = Bound<Mesh>;
using PyTensor = Bound<DistTensor>;

/// Memory that meshard owns, for an array library to wrap.
struct PyView {
  template <class T>
  PyView(ConstView memory, const Bound<T>& of) : PyView(memory, of.handle, of.context->gpu()) {}

  PyView(ConstView memory, std::shared_ptr<const void> held, int on_gpu)
      : data(memory),
        shape{static_cast<std::int64_t>(memory.count())},
        owner(std::move(held)),
        gpu(on_gpu) {}

  PyView&& with_shape(Shape sizes, std::vector<std::int64_t> steps = {}) && {
    shape = std::move(sizes);
    strides = std::move(steps);
    return std::move(*this);
  }

  ConstView data;
  Shape shape;
  std::vector<std::int64_t> strides;  ///< Empty if it is dense.
  std::shared_ptr<const void> owner;
  int gpu;
};

/// Turns a method of a handle into a function on its Bound, which runs without the GIL.
template <class T, class Result, class... Arguments>
auto released(Result (T::*method)(Arguments...) const) {
  return [method](const Bound<T>& self, Arguments... arguments) -> std::decay_t<Result> {
    const LeavePython left;
    return (*self.*method)(arguments...);
  };
}

template <class T, class Result, class... Arguments>
auto released(Result (T::*method)(Arguments...)) {
  return [method](const Bound<T>& self, Arguments... arguments) -> std::decay_t<Result> {
    const LeavePython left;
    return (*self.*method)(arguments...);
  };
}

/// The same for a method whose only argument is its Caller.
template <class T, class Result>
auto traced(Result (T::*method)(Caller) const) {
  return [method](const Bound<T>& self) {
    const Caller caller = python_caller();
    return without_gil([&] { return (*self.*method)(caller); });
  };
}

/// The exception that Python sees for an Error.
nb::object exception_for(const Error& error);

void bind_process(nb::module_& module);
void bind_view(nb::module_& module);
void bind_request(nb::module_& module);
void bind_group(nb::module_& module);
void bind_context(nb::module_& module);
void bind_mesh(nb::module_& module);
void bind_tensor(nb::module_& module);
void bind_state_dict(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_fsdp(nb::module_& module);
void bind_optimizer(nb::module_& module);

}  // namespace meshard::python
