#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "meshard/shape.hpp"
#include "meshard/view.hpp"

namespace meshard {

namespace detail {
class Model;
}  // namespace detail

/// A parameter of an Fsdp model. Copies name the same parameter.
class Param {
 public:
  Param() = default;

  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] const Shape& shape() const;

  /// After build(): this rank's f32 piece of the values, and of the averaged gradient. A piece is
  /// a run of the flattened tensor, may be empty, and keeps its address for life.
  /// Before writing values between passes, call Fsdp::invalidate. The gradient can be asked for
  /// only outside passes, and not before a backward phase is finished.
  [[nodiscard]] View shard() const;
  [[nodiscard]] View shard_grad() const;

  /// The row-major index, in the whole tensor, of the piece's first element.
  [[nodiscard]] std::int64_t shard_offset() const;

 private:
  friend class Fsdp;
  friend class Pass;
  friend class Unit;
  Param(std::shared_ptr<detail::Model> model, int index)
      : model_(std::move(model)), index_(index) {}

  std::shared_ptr<detail::Model> model_;
  int index_ = 0;
};

/// A unit's whole parameters, while its forward or backward function runs. The views end with it:
/// on a GPU, they serve the work that the function enqueues on the model's stream.
class Pass {
 public:
  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;
  ~Pass();

  /// In the policy's `param` dtype. Read-only, because the ranks of a node may share one copy.
  [[nodiscard]] ConstView value(const Param& param) const;

  /// Backward only, in the policy's `grad` dtype. It starts as zero: add this rank's gradient.
  [[nodiscard]] View grad(const Param& param) const;

  /// The same without the zeroing, for code that writes every element. It must be the first
  /// access to this gradient in the pass or, for a tied parameter, among all its users.
  [[nodiscard]] View grad_to_overwrite(const Param& param) const;

 private:
  friend class Unit;
  Pass(std::shared_ptr<detail::Model> model, int unit, bool backward);
  void finish();

  std::shared_ptr<detail::Model> model_;
  bool finished_ = false;
};

/// Parameters that are gathered, and whose gradients are reduced, together: usually one layer.
/// Copies name the same unit.
class Unit {
 public:
  Unit() = default;

  [[nodiscard]] const std::string& name() const;

  /// Before build(). The parameter is named "<unit>.<name>", and starts as zero.
  [[nodiscard]] Param add(const std::string& name, const Shape& shape) const;

  /// Before build(). Lets this unit's passes use a parameter that another unit owns: a tied weight.
  /// The owner then stays gathered through the step, and is reduced after its last user.
  void uses(const Param& param) const;

  /// Calls body(const Pass&) with the parameters gathered. Collective over the shard group: all its
  /// ranks run the same passes in the same order. Passes do not nest.
  template <class Body>
  void forward(Body&& body) const {
    run(/*backward=*/false, std::forward<Body>(body));
  }

  /// The same, and then starts to average the gradients and add them to the shards' gradients.
  /// If `body` throws, the gradients are incomplete, and the model refuses further work.
  template <class Body>
  void backward(Body&& body) const {
    run(/*backward=*/true, std::forward<Body>(body));
  }

 private:
  friend class Fsdp;
  Unit(std::shared_ptr<detail::Model> model, int index) : model_(std::move(model)), index_(index) {}

  template <class Body>
  void run(bool backward, Body&& body) const {
    Pass pass(model_, index_, backward);
    std::forward<Body>(body)(std::as_const(pass));
    pass.finish();
  }

  std::shared_ptr<detail::Model> model_;
  int index_ = 0;
};

}  // namespace meshard
