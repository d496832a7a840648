#pragma once

#include <memory>
#include <span>
#include <vector>

#include "fsdp/skipped_steps.hpp"
#include "fsdp/step_state.hpp"

namespace meshard::detail {

/// Finds out, before an optimizer's step, whether all gradients are finite and which parameters
/// any rank has used. The answers stay in device memory, where the step's kernels read them.
class GradCheck {
 public:
  /// Collective.
  explicit GradCheck(Shards& shards);

  /// Collective, for a step of those parameters. `touched` says which ones this rank's passes have
  /// asked the gradient of. On the host, it throws if a gradient is not finite.
  ///
  /// The first step on new gradients inspects the whole model, and later ones keep its verdict.
  /// So a model with several optimizers is updated by all of them, or by none.
  void run(std::span<const int> params, const std::vector<bool>& touched);

  /// The gradients have changed, and what was found in them no longer holds.
  void forget() { is_current_ = has_joint_verdict_ = false; }

  void read_state(StepState::Gradients& state) const {
    state.is_current = is_current_;
    state.has_joint_verdict = has_joint_verdict_;
  }
  void set_state(const StepState::Gradients& state) {
    is_current_ = state.is_current;
    has_joint_verdict_ = state.has_joint_verdict;
  }

  /// After a norm of several models. One i32 holds the id, among `names`, of a gradient of theirs
  /// that is not finite, or 0.
  void take_joint_verdict(ConstView culprit, const ParamNames& names);

  [[nodiscard]] const kernels::Culprits* culprits() const;
  [[nodiscard]] std::int32_t* is_used(int param) const;
  [[nodiscard]] std::size_t memory() const { return bytes_in(words_); }

 private:
  [[nodiscard]] std::int32_t* word(std::size_t index) const;
  void list_grad(int param, const std::vector<bool>& touched);

  Shards& shards_;
  /// i32: a kernels::SkipCount, kernels::Culprits, and whether each parameter is used.
  std::shared_ptr<Allocation> words_;
  std::shared_ptr<SkippedSteps> skipped_;
  std::vector<kernels::InspectedGrad> grads_;
  bool is_current_ = false;
  bool has_joint_verdict_ = false;
};

}  // namespace meshard::detail
