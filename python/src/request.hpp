#pragma once

#include "array.hpp"
#include "bindings.hpp"

namespace meshard::python {

/// The arrays of one call.
struct Operands {
  /// The CUDA stream that the arrays' library is working on.
  [[nodiscard]] Stream stream(const PyContext& context) const;

  Array input;
  Array output;
};

/// A Request and the arrays that it uses. If Python drops it early, the call goes on, and keeps the
/// arrays until it is complete.
class PyRequest {
 public:
  PyRequest(Request request, ContextPointer context, Operands operands,
            std::shared_ptr<MessageInfo> info = {});
  PyRequest(PyRequest&&) noexcept = default;
  PyRequest& operator=(PyRequest&&) = delete;
  PyRequest(const PyRequest&) = delete;
  PyRequest& operator=(const PyRequest&) = delete;
  ~PyRequest();

  bool test();
  void wait();
  void wait_on(std::uintptr_t cuda_stream) const;
  void then(nb::callable callback) const;
  void cancel() const;
  [[nodiscard]] std::optional<MessageInfo> message() const;

 private:
  Request request_;
  ContextPointer context_;
  std::shared_ptr<Operands> operands_;  ///< Null once the call is known to be complete.
  std::shared_ptr<MessageInfo> info_;
};

}  // namespace meshard::python
