#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "meshard/group.hpp"

namespace meshard {

namespace detail {
class Model;
}  // namespace detail

struct ClipOptions {
  Norm norm = Norm::two;

  /// The ranks whose models count together, as the stages of a pipeline do. It must hold each
  /// model's whole mesh. By default the models' own ranks, which must then be the same.
  std::optional<Group> across{};
};

/// The norm that clip_grad_norm measures. A GPU works it out after that call has returned,
/// so a step that does not read it never waits. Only a model's last kKept can be read.
class GradNorm {
 public:
  static constexpr std::uint64_t kKept = 64;

  GradNorm() = default;

  /// Blocks until the norm is known. Local.
  [[nodiscard]] double get() const;

 private:
  friend class detail::Model;

  std::shared_ptr<detail::Model> model_;
  std::uint64_t number_ = 0;
};

}  // namespace meshard
