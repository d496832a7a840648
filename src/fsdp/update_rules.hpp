#pragma once

#include <array>
#include <string_view>
#include <type_traits>

#include "kernels/update.hpp"
#include "meshard/muon.hpp"

// What tells the optimizers apart.

namespace meshard::detail {

constexpr std::string_view step_name(const AdamWOptions& /*options*/) { return "AdamW::step"; }
constexpr std::string_view step_name(const SgdOptions& /*options*/) { return "Sgd::step"; }
constexpr std::string_view step_name(const MuonOptions& /*options*/) { return "Muon::step"; }

inline int moments_for(const AdamWOptions& /*options*/) { return 2; }
inline int moments_for(const SgdOptions& options) { return options.momentum != 0 ? 1 : 0; }
inline int moments_for(const MuonOptions& /*options*/) { return 1; }

// As in PyTorch.
inline std::vector<std::string_view> moment_names(const AdamWOptions& /*options*/) {
  return {".exp_avg", ".exp_avg_sq"};
}
template <OneOf<SgdOptions, MuonOptions> Options>
std::vector<std::string_view> moment_names(const Options& /*options*/) {
  return {".momentum_buffer"};
}

/// Whether a step enqueues the same work with both, so that a CUDA graph serves for both.
template <class Options>
bool launch_alike(const Options& first, const Options& second) {
  if constexpr (std::is_same_v<Options, MuonOptions>) {
    return first.iterations == second.iterations && first.coefficients == second.coefficients &&
           first.epsilon == second.epsilon;
  }
  return moments_for(first) == moments_for(second);
}

/// Calls visit(name, field) for each option. The names are those of the settings in checkpoints.
template <class Options, class Visit>
void for_each_option(Options& options, const Visit& visit) {
  visit("learning_rate", options.learning_rate);
  visit("weight_decay", options.weight_decay);
  visit("rate_factor", options.rate_factor);
  visit("stochastic_rounding", options.stochastic_rounding);
  if constexpr (OneOf<Options, AdamWOptions>) {
    visit("beta1", options.beta1);
    visit("beta2", options.beta2);
  } else {
    visit("momentum", options.momentum);
    visit("nesterov", options.nesterov);
  }
  if constexpr (OneOf<Options, SgdOptions>) {
    visit("dampening", options.dampening);
  } else {
    visit("epsilon", options.epsilon);
  }
  if constexpr (OneOf<Options, MuonOptions>) {
    visit("scaling", options.scaling);
    visit("iterations", options.iterations);
    visit("coefficient_a", options.coefficients[0]);
    visit("coefficient_b", options.coefficients[1]);
    visit("coefficient_c", options.coefficients[2]);
  }
}

void check_options(const AdamWOptions& options);
void check_options(const SgdOptions& options);
void check_options(const MuonOptions& options);

/// A rule for each stage of a step, for a parameter of that shape. The last one changes the values.
std::array<kernels::AdamWRule, 1> rules_of(const AdamWOptions& options, const Shape& shape);
std::array<kernels::SgdRule, 1> rules_of(const SgdOptions& options, const Shape& shape);

/// The first stage updates the momentum, and adds the direction of descent to a buffer of zeros.
/// The second takes that direction, made orthogonal, as its gradient.
std::array<kernels::SgdRule, 2> rules_of(const MuonOptions& options, const Shape& shape);

}  // namespace meshard::detail
