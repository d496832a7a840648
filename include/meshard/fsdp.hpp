#pragma once

#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "meshard/fsdp_options.hpp"
#include "meshard/grad_norm.hpp"
#include "meshard/mesh.hpp"
#include "meshard/state_dict.hpp"
#include "meshard/unit.hpp"

namespace meshard {

struct ModelBufferOptions {
  bool transient = false;  ///< It is no part of the state, as a cache or a table of constants.
};

/// Where a rank's piece lies in the flattened part of a parameter, in elements.
struct PieceRange {
  std::int64_t offset = 0;
  std::int64_t count = 0;

  friend bool operator==(const PieceRange&, const PieceRange&) = default;
};

/// A fully sharded data parallel model. Each rank keeps a shard of every unit, and whole units
/// exist only around their passes. The application computes; this moves, casts and reduces.
///
/// It lies on the context's device. On a GPU, the calls of a step only enqueue work, in the order
/// of FsdpOptions::stream, and Context::capture can record them as a CUDA graph.
///
/// All ranks of the mesh make the same calls in the same order, from one thread each.
/// If an exception unwinds a model, its memory is freed by the next build(), or with the context.
class MESHARD_API Fsdp final : public Stateful {
 public:
  /// The model spans the whole mesh. For a model on each slice of one, pass a sub-mesh.
  explicit Fsdp(const Mesh& mesh, const FsdpOptions& options = {});
  Fsdp(const Fsdp&) = delete;
  Fsdp& operator=(const Fsdp&) = delete;
  Fsdp(Fsdp&&) noexcept = default;
  Fsdp& operator=(Fsdp&&) noexcept = default;
  ~Fsdp() override = default;

  /// Before build(). Add units in the order of forward, which prefetching follows; any other order
  /// of passes is right too, but slower.
  [[nodiscard]] Unit add_unit(const std::string& name, const UnitOptions& options = {});

  /// A tensor of the model's state that is no parameter, such as a running mean. It is saved and
  /// loaded with the parameters, and never gathered or cast. Local.
  void add_buffer(const std::string& name, const DistTensor& tensor,
                  const ModelBufferOptions& options = {});

  /// Also the transient ones.
  [[nodiscard]] const DistTensor& buffer(const std::string& name) const;

  /// Checks that all ranks describe the same model, and makes every buffer, stream and event.
  void build();

  /// Local, also before build(). By parameter, in the order they were added: the part of its
  /// flattened elements that this rank keeps. Units that are added later do not change it.
  [[nodiscard]] std::vector<PieceRange> pieces() const;

  /// Collective, outside a backward phase. Allocates what FsdpOptions::local_accumulation would.
  void enable_local_accumulation();

  /// For the backward phases from now on. Not during one.
  void set_grad_sync(GradSync sync);

  /// What the sum of the data-parallel ranks' gradients is divided by. By default their number.
  /// Not while gradients are unreduced.
  void set_grad_divisor(double divisor);

  /// Ends a backward phase. With GradSync::all, what follows sees the gradients of this phase and
  /// those before in the shards. One that no pass touched counts as zero. They add up until zeroed.
  void finish_backward(Caller caller = Caller::current());

  /// For a weight that models on several meshes each hold under this name, as two stages of a
  /// pipeline hold an embedding: gives each of them the sum of their gradients.
  /// All ranks of `across` call it once a step, after the last finish_backward, also those whose
  /// model has no such weight. The first call waits for all of them, and allocates.
  void sum_shared_grad(std::string_view name, const Group& across,
                       Caller caller = Caller::current());

  /// Returns the norm of all gradients, and scales them by min(1, max_norm / (norm + 1e-6)).
  /// A max_norm of infinity only measures. A norm that is not finite leaves them as they are.
  GradNorm clip_grad_norm(double max_norm, const ClipOptions& options = {},
                          Caller caller = Caller::current());

  /// Local. Drops the passes that Unit::begin_forward and begin_backward have left open, as after
  /// an exception. If one was a backward pass, the model then refuses all but zero_grad.
  void cancel_passes();

  /// Also drops gradients that are unreduced, or incomplete. A load does this too.
  void zero_grad();

  /// Forgets all gathered copies, so that the shards can be written, and the next passes see that.
  /// So do finish_backward with GradSync::all, an optimizer's step, a fill and a load.
  void invalidate();

  /// In the order they were added.
  [[nodiscard]] std::vector<Param> params() const;

  [[nodiscard]] FsdpMemory memory() const;

  /// As given, or as the memory budget allows, and below the number of units.
  [[nodiscard]] int prefetch() const;

  [[nodiscard]] std::vector<StateEntry> state_entries() override;
  void before_load() override;

  /// "<parameter>.trainable".
  [[nodiscard]] std::vector<Setting> settings() override;
  void restore_settings(const std::vector<Setting>& stored) override;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::Model> state_;
};

/// Fsdp::clip_grad_norm by the norm of several models' gradients together. They share a stream.
MESHARD_API GradNorm clip_grad_norm(std::span<Fsdp* const> models, double max_norm,
                                    const ClipOptions& options = {},
                                    Caller caller = Caller::current());

inline GradNorm clip_grad_norm(std::initializer_list<Fsdp*> models, double max_norm,
                               const ClipOptions& options = {}, Caller caller = Caller::current()) {
  return clip_grad_norm(std::span(models.begin(), models.size()), max_norm, options, caller);
}

/// Fsdp::sum_shared_grad for a rank that has several stages, which share a stream.
MESHARD_API void sum_shared_grad(std::span<Fsdp* const> models, std::string_view name,
                                 const Group& across, Caller caller = Caller::current());

inline void sum_shared_grad(std::initializer_list<Fsdp*> models, std::string_view name,
                            const Group& across, Caller caller = Caller::current()) {
  sum_shared_grad(std::span(models.begin(), models.size()), name, across, caller);
}

}  // namespace meshard
