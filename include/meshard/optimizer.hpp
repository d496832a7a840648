#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "meshard/fsdp.hpp"

namespace meshard {

namespace detail {
class Updater;
}  // namespace detail

/// The defaults and the arithmetic are those of torch.optim.AdamW.
struct AdamWOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;
  double rate_factor = 1;  ///< Multiplies the learning rate, whatever that is set to later.
  /// Of weights that are stored in 16 bits. If false, an update below half a step of theirs is
  /// lost.
  bool stochastic_rounding = true;
};

/// The defaults and the arithmetic are those of torch.optim.SGD.
struct SgdOptions {
  double learning_rate = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  double rate_factor = 1;  ///< Multiplies the learning rate, whatever that is set to later.
  /// Of weights that are stored in 16 bits. If false, an update below half a step of theirs is
  /// lost.
  bool stochastic_rounding = true;
};

/// Updates this rank's pieces of parameters. It computes in f32, and keeps its moments in f32.
/// All ranks of the model make the same calls.
class MESHARD_API Optimizer : public Stateful {
 public:
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  ~Optimizer() override;

  /// Collective, after Fsdp::finish_backward. Updates the trainable parameters and zeroes their
  /// gradients. Each counts its own steps. One that has no gradient on any rank is left alone.
  /// It allocates only moments that were not needed before.
  ///
  /// If a gradient of the model is not finite, it changes no weight and no moment, and all ranks
  /// throw `not_finite`; Fsdp::zero_grad lets them go on. On a GPU, the next wait for the model's
  /// stream throws that, or else the next save. If a LossScaler has found an overflow, the step
  /// does nothing, and is no error.
  void step(Caller caller = Caller::current());

  /// Of all its parameters.
  void set_learning_rate(double rate);

  /// Of this rank's moments, and of Muon's buffers.
  [[nodiscard]] std::size_t state_bytes() const;

  /// "<parameter>.step", and ".exp_avg" and ".exp_avg_sq" or ".momentum_buffer", for each parameter
  /// that has moments.
  [[nodiscard]] std::vector<StateEntry> state_entries() override;
  void prepare_entries(const std::function<bool(const std::string&)>& is_stored) override;

  /// "<parameter>.<option>", such as "w.weight_decay".
  [[nodiscard]] std::vector<Setting> settings() override;
  void restore_settings(const std::vector<Setting>& stored) override;

 private:
  friend struct detail::Access;
  friend class AdamW;
  friend class Muon;
  friend class Sgd;
  explicit Optimizer(std::unique_ptr<detail::Updater> state);
  Optimizer(Optimizer&& other) noexcept;
  Optimizer& operator=(Optimizer&& other) noexcept;

  std::unique_ptr<detail::Updater> state_;
};

class MESHARD_API AdamW final : public Optimizer {
 public:
  /// Collective. For all parameters of a built model, or for some of them.
  explicit AdamW(Fsdp& model, const AdamWOptions& options = {});
  explicit AdamW(const std::vector<Param>& params, const AdamWOptions& options = {});

  [[nodiscard]] AdamWOptions options(const Param& param) const;

  /// `edit` is given the parameter's present options, so what it leaves alone stays as it is.
  void edit_options(const Param& param, const std::function<void(AdamWOptions&)>& edit);
};

/// With the same calls as AdamW.
class MESHARD_API Sgd final : public Optimizer {
 public:
  explicit Sgd(Fsdp& model, const SgdOptions& options = {});
  explicit Sgd(const std::vector<Param>& params, const SgdOptions& options = {});

  [[nodiscard]] SgdOptions options(const Param& param) const;
  void edit_options(const Param& param, const std::function<void(SgdOptions&)>& edit);
};

}  // namespace meshard
