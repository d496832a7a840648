#pragma once

#include <memory>
#include <vector>

#include "meshard/fsdp.hpp"

namespace meshard {

namespace detail {
struct ScalerState;
}  // namespace detail

struct LossScalerOptions {
  double initial_scale = 65536;
  double growth = 2;
  double backoff = 0.5;
  int growth_interval = 2000;  ///< The steps without an overflow after which the scale grows.
  double min_scale = 1;        ///< An overflow at this scale is an error: no scale causes it.
};

/// Dynamic loss scaling, which keeps small f16 gradients from vanishing. The application multiplies
/// its loss by scale(). The reductions divide by it again, so the shards' gradients are unscaled.
/// All ranks of the models make the same calls.
class MESHARD_API LossScaler final : public Stateful {
 public:
  /// For built models that share a loss, between steps. A model has one scaler at a time.
  explicit LossScaler(Fsdp& model, const LossScalerOptions& options = {});
  explicit LossScaler(const std::vector<Fsdp*>& models, const LossScalerOptions& options = {});
  LossScaler(LossScaler&&) noexcept;
  LossScaler& operator=(LossScaler&&) noexcept;
  LossScaler(const LossScaler&) = delete;
  LossScaler& operator=(const LossScaler&) = delete;
  ~LossScaler() override;

  [[nodiscard]] double scale() const;

  /// Before each optimizer step. Waits for the latest norm of all the models' gradients, and says
  /// whether it is finite. If not, it zeroes them, lowers the scale, and has the optimizers skip
  /// the step.
  bool update(const GradNorm& norm);

  /// The same, but it measures the norm. An overflow that clipping has found counts too.
  bool update(Caller caller = Caller::current());

  /// "loss_scaler.scale" and "loss_scaler.good_steps". Between steps.
  [[nodiscard]] std::vector<StateEntry> state_entries() override;
  void after_load() override;

 private:
  friend struct detail::Access;
  std::unique_ptr<detail::ScalerState> state_;
};

}  // namespace meshard
