#pragma once

#include <cstdint>
#include <memory>

#include "meshard/group.hpp"

namespace meshard {

namespace detail {
class Model;
}  // namespace detail

struct ClipOptions {
  Norm norm = Norm::two;

  /// The ranks whose models count together, as the stages of a pipeline do. It must hold each
  /// model's whole mesh. By default the models' own ranks, which must then be the same.
  /// A weight that has one name, shape and gradient in several of these models counts once. If any
  /// of the gradients is not finite, the optimizers of all these models skip their step. The call
  /// waits for these ranks' hosts, and allocates if their models have changed.
  Group across{};
};

/// The norm that clip_grad_norm measures. A GPU works it out after that call has returned,
/// so a step that does not read it never waits. Only a model's last 64 can be read.
/// One that was taken inside a capture stands for the graph's latest launch.
class MESHARD_API GradNorm {
 public:
  GradNorm() = default;
  explicit operator bool() const noexcept { return model_ != nullptr; }

  /// Blocks until the norm is known. Local. On a GPU, it throws the error of a step that was
  /// skipped before this norm was taken.
  [[nodiscard]] double get() const;

 private:
  friend class detail::Model;

  std::shared_ptr<detail::Model> model_;
  std::uint64_t number_ = 0;
};

}  // namespace meshard
