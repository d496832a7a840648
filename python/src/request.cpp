#include "request.hpp"

#include "comm/api/cuda_streams.hpp"

namespace meshard::python {

Stream Operands::stream(const PyContext& context) const {
  if (input.device() == Device::cuda && output.device() == Device::cuda &&
      input.stream() != output.stream()) {
    detail::refuse("the input and the output come from libraries that work on different streams");
  }
  return context.wrap_stream(input.stream() != nullptr ? input.stream() : output.stream());
}

PyRequest::PyRequest(Request request, ContextPointer context, Operands operands,
                     std::shared_ptr<MessageInfo> info)
    : request_(std::move(request)),
      context_(std::move(context)),
      operands_(share_from_python(std::move(operands))),
      info_(std::move(info)) {
  operands_->input.hold_storage();
  operands_->output.hold_storage();
}

// It throws only for want of a few bytes of memory, and leaks only in a process that is ending.
// NOLINTBEGIN(bugprone-exception-escape,bugprone-unhandled-exception-at-new,*NewDeleteLeaks)
PyRequest::~PyRequest() {
  if (!request_) return;
  struct Dropped {
    Request request;
    std::shared_ptr<Operands> operands;
    std::shared_ptr<MessageInfo> info;
  };
  destroy_without_gil(new Dropped{std::move(request_), std::move(operands_), std::move(info_)},
                      [](void* object) {
                        const std::unique_ptr<Dropped> dropped(static_cast<Dropped*>(object));
                        if (!dropped->operands) return;
                        dropped->request.keep(dropped->operands);
                        dropped->request.keep(dropped->info);
                        dropped->request.detach();
                      });
}
// NOLINTEND(bugprone-exception-escape,bugprone-unhandled-exception-at-new,*NewDeleteLeaks)

bool PyRequest::test() {
  const bool is_complete = without_gil([&] { return request_.test(); });
  if (is_complete) operands_.reset();
  return is_complete;
}

void PyRequest::wait() {
  without_gil([&] { request_.wait(); });
  operands_.reset();
}

void PyRequest::wait_on(std::uintptr_t cuda_stream) const {
  const std::shared_ptr<Context> context = context_->get();
  const LeavePython left;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python's libraries give streams as integers.
  detail::wrap_cuda_stream(*context, reinterpret_cast<void*>(cuda_stream), "Python's")
      .wait(request_.event());
}

void PyRequest::then(nb::callable callback) const {
  const auto run = [function = share_from_python(std::move(callback))](const Error* error) {
    const EnterPython entered;
    if (!entered) return;
    with_gil([&] { (*function)(error != nullptr ? exception_for(*error) : nb::none()); });
  };
  without_gil([&] { request_.then(run); });
}

void PyRequest::cancel() const {
  without_gil([&] { request_.cancel(); });
}

std::optional<MessageInfo> PyRequest::message() const {
  return info_ && !operands_ ? std::optional(*info_) : std::nullopt;
}

void bind_request(nb::module_& module) {
  nb::class_<MessageInfo>(module, "MessageInfo", "A message that was received, or that is waiting.")
      .def_ro("source", &MessageInfo::source)
      .def_ro("tag", &MessageInfo::tag)
      .def_ro("count", &MessageInfo::count,
              "Rows of a receive's output, or from a probe elements.");

  nb::class_<PyRequest>(
      module, "Request",
      "A call that is under way. Leave its arrays untouched until it is complete. "
      "If you drop the request, the call goes on and keeps them alive.")
      .def("test", &PyRequest::test, "Whether the call is complete. Raises if it has failed.")
      .def("wait", &PyRequest::wait, "Block until the call is complete. Raises if it has failed.")
      .def("wait_on", &PyRequest::wait_on, "cuda_stream"_a,
           "Hold back later work on a CUDA stream until this GPU call is complete, without "
           "blocking. Pass PyTorch's `stream.cuda_stream` or CuPy's `stream.ptr`.")
      .def("then", &PyRequest::then, "callback"_a,
           nb::sig("def then(self, callback: collections.abc.Callable[[meshard.errors.Error | "
                   "None], object]) -> None"),
           "Call `callback` with None or the error when the call has ended. It may run on another "
           "thread, and must neither block nor communicate.")
      .def("cancel", &PyRequest::cancel,
           "Drop the call unless it is complete. Its group then fails.")
      .def_prop_ro("message", &PyRequest::message,
                   "What `irecv_up_to` has received, once `wait` or `test` has seen it complete.");
}

}  // namespace meshard::python
