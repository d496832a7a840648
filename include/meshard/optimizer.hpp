#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "meshard/fsdp.hpp"

namespace meshard {

/// The defaults and the arithmetic are those of torch.optim.AdamW.
struct AdamWOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;
  double rate_factor = 1;  ///< Multiplies the learning rate, whatever that is set to later.
};

/// The defaults and the arithmetic are those of torch.optim.SGD.
struct SgdOptions {
  double learning_rate = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  double rate_factor = 1;  ///< Multiplies the learning rate, whatever that is set to later.
};

/// Updates this rank's pieces of parameters. It computes in f32, and keeps its moments in f32.
/// All ranks of the model make the same calls.
template <class Options>
class Optimizer final : public Stateful {
 public:
  /// Collective. For all parameters of a built model, or for some of them.
  explicit Optimizer(Fsdp& model, const Options& options = {});
  explicit Optimizer(const std::vector<Param>& params, const Options& options = {});
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  ~Optimizer() override;

  /// After Fsdp::finish_backward. Updates the trainable parameters and zeroes their gradients, in
  /// one pass over memory. Each counts its own steps. It allocates only moments that were not
  /// needed before. If a LossScaler has found an overflow, it does nothing.
  void step();

  /// Of all its parameters.
  void set_learning_rate(double rate);

  [[nodiscard]] Options options(const Param& param) const;
  void set_options(const Param& param, const Options& options);

  /// The bytes of this rank's moments.
  [[nodiscard]] std::size_t memory() const;

  /// "<parameter>.step", and ".exp_avg" and ".exp_avg_sq" or ".momentum_buffer", for each parameter
  /// that has moments. The options are no part of the state.
  [[nodiscard]] std::vector<StateEntry> state_entries() override;
  void expect(const std::function<bool(const std::string&)>& is_stored) override;

 private:
  friend struct detail::Access;
  struct State;
  std::unique_ptr<State> state_;
};

extern template class Optimizer<AdamWOptions>;
extern template class Optimizer<SgdOptions>;

using AdamW = Optimizer<AdamWOptions>;
using Sgd = Optimizer<SgdOptions>;

}  // namespace meshard
