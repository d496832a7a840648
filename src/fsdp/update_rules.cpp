#include "fsdp/update_rules.hpp"

#include <algorithm>
#include <cmath>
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

void check_options(const MuonOptions& options) {
  check_rates("Muon", options);
  if (!(options.momentum >= 0 && options.momentum < 1))
    refuse("Muon's momentum is {}, but must be at least 0 and below 1", options.momentum);
  if (options.scaling > MuonScaling::match_rms_adamw) refuse("Muon's scaling is unknown");
  if (options.iterations < 0 || options.iterations > 99)
    refuse("Muon has {} iterations, but must have from 0 to 99", options.iterations);
  // A gradient of zero is divided by it.
  if (!(options.epsilon >= 1e-30 && options.epsilon <= 1))
    refuse("Muon's epsilon is {}, but must be from 1e-30 to 1", options.epsilon);
  for (const double coefficient : options.coefficients)
    check_factor("Muon", "coefficient's magnitude", std::abs(coefficient));
}

std::array<kernels::AdamWRule, 1> rules_of(const AdamWOptions& options, const Shape& /*shape*/) {
  const double rate = options.learning_rate * options.rate_factor;
  return {kernels::AdamWRule{
      .constant = {.beta1 = static_cast<float>(options.beta1),
                   .one_minus_beta1 = static_cast<float>(1 - options.beta1),
                   .beta2 = static_cast<float>(options.beta2),
                   .one_minus_beta2 = static_cast<float>(1 - options.beta2),
                   .decay = static_cast<float>(1 - (rate * options.weight_decay)),
                   .epsilon = static_cast<float>(options.epsilon)},
      .learning_rate = rate,
      .beta1 = options.beta1,
      .beta2 = options.beta2}};
}

std::array<kernels::SgdRule, 1> rules_of(const SgdOptions& options, const Shape& /*shape*/) {
  return {kernels::SgdRule{
      {.learning_rate = static_cast<float>(options.learning_rate * options.rate_factor),
       .weight_decay = static_cast<float>(options.weight_decay),
       .momentum = static_cast<float>(options.momentum),
       .one_minus_dampening = static_cast<float>(1 - options.dampening),
       .nesterov = options.nesterov}}};
}

std::array<kernels::SgdRule, 2> rules_of(const MuonOptions& options, const Shape& shape) {
  const auto rows = static_cast<double>(std::max<std::int64_t>(shape[shape.size() - 2], 1));
  const auto columns = static_cast<double>(std::max<std::int64_t>(shape.back(), 1));
  const double scale = options.scaling == MuonScaling::original
                           ? std::sqrt(std::max(1.0, rows / columns))
                           : 0.2 * std::sqrt(std::max(rows, columns));
  const auto new_share = static_cast<float>(1 - options.momentum);
  const kernels::SgdRule momentum = {.constant = {.learning_rate = -1,
                                                  .momentum = static_cast<float>(options.momentum),
                                                  .one_minus_dampening = new_share,
                                                  .nesterov = options.nesterov,
                                                  .slope_share = new_share},
                                     .mean_starts_as_slope = false};
  // The scale applies to the update, and not to the decay.
  const double rate = options.learning_rate * options.rate_factor * scale;
  return {momentum,
          kernels::SgdRule{{.learning_rate = static_cast<float>(rate),
                            .weight_decay = static_cast<float>(options.weight_decay / scale)}}};
}

}  // namespace meshard::detail
