#pragma once

#include <array>
#include <string_view>

#include "kernels/update.hpp"
#include "meshard/optimizer.hpp"

// What tells the optimizers apart.

namespace meshard::detail {

constexpr std::string_view step_name(const AdamWOptions& /*options*/) { return "AdamW::step"; }
constexpr std::string_view step_name(const SgdOptions& /*options*/) { return "Sgd::step"; }

inline int moments_for(const AdamWOptions& /*options*/) { return 2; }
inline int moments_for(const SgdOptions& options) { return options.momentum != 0 ? 1 : 0; }

// As in PyTorch.
constexpr std::array<std::string_view, 2> moment_names(const AdamWOptions& /*options*/) {
  return {".exp_avg", ".exp_avg_sq"};
}
constexpr std::array<std::string_view, 1> moment_names(const SgdOptions& /*options*/) {
  return {".momentum_buffer"};
}

void check_options(const AdamWOptions& options);
void check_options(const SgdOptions& options);

kernels::AdamWRule rule_of(const AdamWOptions& options);
kernels::SgdRule rule_of(const SgdOptions& options);

}  // namespace meshard::detail
