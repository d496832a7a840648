#pragma once

#include <cstdint>
#include <memory>
#include <utility>

namespace meshard {

namespace detail {
class Model;
}  // namespace detail

/// The norm that Fsdp::clip_grad_norm measures. A GPU works it out after that call has returned,
/// so a step that does not read it never waits. Only a model's last kKept can be read.
class GradNorm {
 public:
  static constexpr std::uint64_t kKept = 64;

  GradNorm() = default;

  /// Blocks until the norm is known. Local.
  [[nodiscard]] double get() const;

 private:
  friend class Fsdp;
  GradNorm(std::shared_ptr<detail::Model> model, std::uint64_t number)
      : model_(std::move(model)), number_(number) {}

  std::shared_ptr<detail::Model> model_;
  std::uint64_t number_ = 0;
};

}  // namespace meshard
