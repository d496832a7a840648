#pragma once

#include <memory>
#include <string>
#include <vector>

#include "meshard/fsdp_options.hpp"
#include "meshard/grad_norm.hpp"
#include "meshard/mesh.hpp"
#include "meshard/state_dict.hpp"
#include "meshard/unit.hpp"

namespace meshard {

/// A fully sharded data parallel model. Each rank keeps an f32 shard of every unit, and whole units
/// exist only around their passes. The application computes; this moves, casts and reduces.
///
/// It lies on the context's device. On a GPU, the calls of a step only enqueue work, in the order
/// of FsdpOptions::stream, and are refused while that stream is captured into a graph.
///
/// All ranks of the shard group make the same calls in the same order, from one thread each.
/// If an exception unwinds a model, its memory is freed by the next build(), or with the context.
class Fsdp final : public Stateful {
 public:
  explicit Fsdp(const Mesh& mesh, const FsdpOptions& options = {});
  Fsdp(const Fsdp&) = delete;
  Fsdp& operator=(const Fsdp&) = delete;
  Fsdp(Fsdp&&) noexcept = default;
  Fsdp& operator=(Fsdp&&) noexcept = default;
  ~Fsdp() override = default;

  /// Before build(). Add units in the order of forward, which prefetching follows; any other order
  /// of passes is right too, but slower.
  [[nodiscard]] Unit add_unit(const std::string& name, const UnitOptions& options = {});

  /// Checks that all ranks describe the same model, and makes every buffer, stream and event.
  void build();

  /// Ends a backward phase: what follows sees all its gradients in the shards. A gradient that no
  /// pass touched counts as zero. Shard gradients add up over phases until they are zeroed.
  void finish_backward();

  /// Returns the 2-norm of all gradients, and scales them by min(1, max_norm / (norm + 1e-6)).
  /// A max_norm of infinity only measures. A norm that is not finite leaves them as they are:
  /// call zero_grad then, instead of an optimizer's step, which would make the weights NaN.
  GradNorm clip_grad_norm(double max_norm);

  void zero_grad();

  /// Forgets all gathered copies, so that the shards can be written, and the next passes see that.
  /// finish_backward, AdamW::step and load do this too.
  void invalidate();

  /// In the order they were added.
  [[nodiscard]] std::vector<Param> params() const;

  [[nodiscard]] FsdpMemory memory() const;

  [[nodiscard]] std::vector<StateEntry> state_entries() override;
  void before_load() override;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::Model> state_;
};

}  // namespace meshard
