#include "fsdp/update_rules.hpp"

#include <limits>

#include "core/fail.hpp"

namespace meshard::detail {
namespace {

void check_factor(std::string_view optimizer, std::string_view name, double value) {
  if (!(value >= 0 && value <= std::numeric_limits<float>::max())) {
    refuse("{}'s {} is {}, but must be from 0 to the largest f32", optimizer, name, value);
  }
}

template <class Options>
void check_rates(std::string_view optimizer, const Options& options) {
  check_factor(optimizer, "learning rate", options.learning_rate);
  check_factor(optimizer, "rate factor", options.rate_factor);
  check_factor(optimizer, "weight decay", options.weight_decay);
}

}  // namespace

void check_options(const AdamWOptions& options) {
  check_rates("AdamW", options);
  check_factor("AdamW", "epsilon", options.epsilon);
  // With 0, a gradient of zero would make its parameter NaN.
  if (static_cast<float>(options.epsilon) == 0) refuse("AdamW's epsilon must be above 0");
  for (const double beta : {options.beta1, options.beta2}) {
    if (!(beta >= 0 && beta < 1)) {
      refuse("AdamW has a beta of {}, but both must be at least 0 and below 1", beta);
    }
  }
}

void check_options(const SgdOptions& options) {
  check_rates("SGD", options);
  check_factor("SGD", "momentum", options.momentum);
  if (!(options.dampening >= 0 && options.dampening <= 1)) {
    refuse("SGD's dampening is {}, but must be from 0 to 1", options.dampening);
  }
  if (options.nesterov && (options.momentum == 0 || options.dampening != 0)) {
    refuse("SGD's nesterov needs a momentum, and no dampening");
  }
}

kernels::AdamWRule rule_of(const AdamWOptions& options) {
  const double rate = options.learning_rate * options.rate_factor;
  return {.constant = {.beta1 = static_cast<float>(options.beta1),
                       .one_minus_beta1 = static_cast<float>(1 - options.beta1),
                       .beta2 = static_cast<float>(options.beta2),
                       .one_minus_beta2 = static_cast<float>(1 - options.beta2),
                       .decay = static_cast<float>(1 - (rate * options.weight_decay)),
                       .epsilon = static_cast<float>(options.epsilon)},
          .learning_rate = rate,
          .beta1 = options.beta1,
          .beta2 = options.beta2};
}

kernels::SgdRule rule_of(const SgdOptions& options) {
  return {{.learning_rate = static_cast<float>(options.learning_rate * options.rate_factor),
           .weight_decay = static_cast<float>(options.weight_decay),
           .momentum = static_cast<float>(options.momentum),
           .one_minus_dampening = static_cast<float>(1 - options.dampening),
           .nesterov = options.nesterov}};
}

}  // namespace meshard::detail
