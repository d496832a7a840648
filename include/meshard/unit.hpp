#pragma once

#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "meshard/param.hpp"

namespace meshard {

/// A unit's gathered parameters, while a forward or a backward pass of it is open. At other times
/// its calls throw. On a GPU, the views serve the work that is enqueued on the model's stream
/// before the pass ends.
class MESHARD_API Pass {
 public:
  /// This rank's part, dense and in the `param` dtype. Read-only, because the ranks of a node may
  /// share one copy.
  [[nodiscard]] ConstView value(const Param& param) const;

  /// For a parameter whose `param` dtype is f8_e4m3: a bf16 power of two for each
  /// FsdpOptions::block_size codes. Element i is value[i] x scales[i / block_size].
  [[nodiscard]] ConstView scales(const Param& param) const;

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
  Pass(std::shared_ptr<detail::Model> model, int unit, bool backward)
      : model_(std::move(model)), unit_(unit), backward_(backward) {}
  [[nodiscard]] int checked(const Param& param, bool for_grad) const;

  std::shared_ptr<detail::Model> model_;
  int unit_;
  bool backward_;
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

  /// The same passes, for hooks: each lasts from its begin to its end, and passes of different
  /// units may end in any order. A unit has at most one of each kind open.
  ///
  /// From the first of these calls on, the unit's values have one address for life, in forward and
  /// in backward. If an open pass or a hold of another unit has that memory, the call throws.
  Pass begin_forward(Caller caller = Caller::current()) const;  // NOLINT(*-nodiscard)
  void end_forward(Caller caller = Caller::current()) const;
  Pass begin_backward(Caller caller = Caller::current()) const;  // NOLINT(*-nodiscard)
  void end_backward(Caller caller = Caller::current()) const;

  /// Collective. Starts to gather the unit, and holds that copy for passes and Param::gathered
  /// until release(), or until Fsdp::invalidate forgets it. Later holds and backward passes get the
  /// same address, or throw, until an optimizer's step, a load or Fsdp::invalidate. Such a later
  /// hold also waits for the values.
  void gather(Caller caller = Caller::current()) const;

  /// Collective, outside the unit's passes. Forgets its gathered copy, whether held or not.
  void release() const;

 private:
  friend class Fsdp;
  Unit(std::shared_ptr<detail::Model> model, int index) : model_(std::move(model)), index_(index) {}

  /// The pass around a function. If that throws, the pass is dropped.
  class Scope {
   public:
    Scope(const Unit& unit, bool backward, Caller caller);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

    [[nodiscard]] const Pass& pass() const { return pass_; }
    void finish();

   private:
    Pass pass_;
    Caller caller_;
    bool is_finished_ = false;
  };

  template <class Body>
  auto run(bool backward, Body&& body, Caller caller) const {
    Scope scope(*this, backward, caller);
    if constexpr (std::is_void_v<std::invoke_result_t<Body, const Pass&>>) {
      std::forward<Body>(body)(scope.pass());
      scope.finish();
    } else {
      auto result = std::forward<Body>(body)(scope.pass());
      scope.finish();
      return result;
    }
  }

  std::shared_ptr<detail::Model> model_;
  int index_ = 0;
};

}  // namespace meshard
