#pragma once

#include <meshard/meshard.hpp>

#include <optional>
#include <vector>

#include "options.hpp"

namespace gpt2 {

/// AdamW for all parameters, or Muon for the blocks' matrices and AdamW for the rest.
class Optimizers {
 public:
  /// Collective.
  Optimizers(const meshard::Fsdp& fsdp, const Options& options);

  /// Collective. Steps count from 1, and each has the learning rate of the schedule.
  void step(int number);

  void add_to(meshard::StateDict& state);
  [[nodiscard]] std::size_t state_bytes() const;

 private:
  const Options& options_;
  meshard::AdamW adamw_;
  std::optional<meshard::Muon> muon_;
};

}  // namespace gpt2
