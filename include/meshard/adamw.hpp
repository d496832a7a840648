#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "meshard/fsdp.hpp"

namespace meshard {

/// The defaults and the arithmetic are those of torch.optim.AdamW.
struct AdamWOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;

  /// Asked once for each parameter: whether it decays. By default all do.
  std::function<bool(const Param&)> decays{};
};

/// AdamW on this rank's shards, with f32 moments.
class AdamW {
 public:
  /// The model must be built.
  explicit AdamW(Fsdp& model, const AdamWOptions& options = {});
  AdamW(AdamW&&) noexcept;
  AdamW& operator=(AdamW&&) noexcept;
  AdamW(const AdamW&) = delete;
  AdamW& operator=(const AdamW&) = delete;
  ~AdamW();

  /// Updates the shards and zeroes their gradients, in one pass over memory.
  /// All ranks call it, after Fsdp::finish_backward.
  void step();

  void set_learning_rate(double rate);

  /// The bytes of this rank's moments.
  [[nodiscard]] std::size_t memory() const;

 private:
  friend struct detail::Access;
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace meshard
