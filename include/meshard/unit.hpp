#pragma once

#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "meshard/param.hpp"

namespace meshard {

/// A unit's gathered parameters, while its forward or backward function runs. The views end with
/// it: on a GPU, they serve the work that the function enqueues on the model's stream.
class MESHARD_API Pass {
 public:
  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;
  ~Pass();

  /// This rank's part, dense and in the `param` dtype. Read-only, because the ranks of a node may
  /// share one copy.
  [[nodiscard]] ConstView value(const Param& param) const;

  /// Backward only, in the `grad` dtype. It starts as zero: add this rank's gradient.
  [[nodiscard]] View grad(const Param& param) const;

  /// The same without the zeroing, for code that writes every element. It must be the first
  /// access to this gradient in the pass or, for a tied parameter, among all its users.
  [[nodiscard]] View grad_to_overwrite(const Param& param) const;

  /// value and grad as tensors with the parameter's layout, on the mesh of its tensor-parallel
  /// axes. Each is one tensor for life, and throws if its memory is used outside a pass.
  [[nodiscard]] const DistTensor& tensor(const Param& param) const;
  [[nodiscard]] const DistTensor& grad_tensor(const Param& param) const;

 private:
  friend class Unit;
  Pass(std::shared_ptr<detail::Model> model, int unit, bool backward, Caller caller);
  void finish();
  [[nodiscard]] int checked(const Param& param, bool for_grad) const;

  std::shared_ptr<detail::Model> model_;
  int unit_;
  bool backward_;
  bool finished_ = false;
};

/// Parameters that are gathered, and whose gradients are reduced, together: usually one layer.
/// Copies name the same unit.
class MESHARD_API Unit {
 public:
  Unit() = default;
  explicit operator bool() const noexcept { return model_ != nullptr; }

  [[nodiscard]] const std::string& name() const;

  /// Before build(). The parameter is named "<unit>.<name>", and starts as zero.
  [[nodiscard]] Param add(const std::string& name, const Shape& shape,
                          const ParamOptions& options = {}) const;

  /// Before build(). Lets this unit's passes use a parameter that another unit owns: a tied weight.
  /// The owner then stays gathered through the step, and is reduced after its last user.
  /// With a name, as for `add`, a state dict knows the parameter by that one too.
  void uses(const Param& param, const std::string& name = {}) const;

  /// Calls body(const Pass&) with the parameters gathered, and returns its result. Collective: all
  /// ranks run the same passes in the same order. No backward pass has to follow. Passes may nest,
  /// as far as there is memory to keep them all gathered.
  template <class Body>
  auto forward(Body&& body, Caller caller = Caller::current()) const {
    return run(/*backward=*/false, std::forward<Body>(body), caller);
  }

  /// The same, and then starts to average the gradients and add them to the shards' gradients.
  /// If `body` throws, they are incomplete, and the model refuses all but Fsdp::zero_grad.
  template <class Body>
  auto backward(Body&& body, Caller caller = Caller::current()) const {
    return run(/*backward=*/true, std::forward<Body>(body), caller);
  }

  /// Collective. Starts to gather the unit, and holds that copy for passes and Param::gathered
  /// until release(), or until Fsdp::invalidate forgets it.
  void gather(Caller caller = Caller::current()) const;

  /// Collective, outside the unit's passes. Forgets its gathered copy, whether held or not.
  void release() const;

 private:
  friend class Fsdp;
  Unit(std::shared_ptr<detail::Model> model, int index) : model_(std::move(model)), index_(index) {}

  template <class Body>
  auto run(bool backward, Body&& body, Caller caller) const {
    Pass pass(model_, index_, backward, caller);
    if constexpr (std::is_void_v<std::invoke_result_t<Body, const Pass&>>) {
      std::forward<Body>(body)(std::as_const(pass));
      pass.finish();
    } else {
      auto result = std::forward<Body>(body)(std::as_const(pass));
      pass.finish();
      return result;
    }
  }

  std::shared_ptr<detail::Model> model_;
  int index_ = 0;
};

}  // namespace meshard
