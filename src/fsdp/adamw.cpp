#include "meshard/adamw.hpp"

#include <cmath>
#include <limits>
#include <vector>

#include "core/access.hpp"
#include "fsdp/model.hpp"

namespace meshard {

using detail::Access;

struct AdamW::State {
  std::shared_ptr<detail::Model> model;
  AdamWOptions options;
  std::shared_ptr<detail::Allocation> pieces;
  std::shared_ptr<detail::Allocation> mean;
  std::shared_ptr<detail::Allocation> variance;
  std::int64_t steps = 0;
};

namespace {

void check_factor(std::string_view name, double value) {
  if (!(value >= 0 && value <= std::numeric_limits<float>::max())) {
    detail::refuse("AdamW's {} is {}, but must be from 0 to the largest f32", name, value);
  }
}

void check_options(const AdamWOptions& options) {
  check_factor("learning rate", options.learning_rate);
  check_factor("weight decay", options.weight_decay);
  check_factor("epsilon", options.epsilon);
  // With 0, a gradient of zero would make its parameter NaN.
  if (static_cast<float>(options.epsilon) == 0) detail::refuse("AdamW's epsilon must be above 0");
  for (const double beta : {options.beta1, options.beta2}) {
    if (!(beta >= 0 && beta < 1)) {
      detail::refuse("AdamW has a beta of {}, but both must be at least 0 and below 1", beta);
    }
  }
}

kernels::AdamWStep constants_for(const AdamWOptions& options, std::int64_t step) {
  const auto correction = [&](double beta) { return 1 - std::pow(beta, step); };
  return {.beta1 = static_cast<float>(options.beta1),
          .one_minus_beta1 = static_cast<float>(1 - options.beta1),
          .beta2 = static_cast<float>(options.beta2),
          .one_minus_beta2 = static_cast<float>(1 - options.beta2),
          .decay = static_cast<float>(1 - (options.learning_rate * options.weight_decay)),
          .step_size = static_cast<float>(options.learning_rate / correction(options.beta1)),
          .variance_correction = static_cast<float>(1 / std::sqrt(correction(options.beta2))),
          .epsilon = static_cast<float>(options.epsilon)};
}

}  // namespace

AdamW::AdamW(Fsdp& model, const AdamWOptions& options) : state_(std::make_unique<State>()) {
  check_options(options);
  const detail::Shards& shards = Access::state(model).built("AdamW's constructor");
  state_->model = Access::pointer(model);
  state_->options = options;
  const std::vector<Param> params = model.params();
  state_->pieces = shards.make_table(
      [&](int param) { return !options.decays || options.decays(params[param]); });
  state_->mean = shards.device.allocate(shards.plan.shard_count, DType::f32);
  state_->variance = shards.device.allocate(shards.plan.shard_count, DType::f32);
}

AdamW::AdamW(AdamW&&) noexcept = default;
AdamW& AdamW::operator=(AdamW&&) noexcept = default;
AdamW::~AdamW() = default;

void AdamW::step() {
  State& state = Access::state(*this);
  const detail::Shards& shards = state.model->between_steps("AdamW::step");
  state.model->invalidate("AdamW::step");

  shards.kernels.adamw(shards.compute,
                       {.value = shards.values->view(),
                        .grad = shards.grads->view(),
                        .mean = state.mean->view(),
                        .variance = state.variance->view()},
                       state.pieces->view(), constants_for(state.options, ++state.steps));
}

void AdamW::set_learning_rate(double rate) {
  check_factor("learning rate", rate);
  Access::state(*this).options.learning_rate = rate;
}

std::size_t AdamW::memory() const { return 2 * Access::state(*this).mean->view().bytes(); }

}  // namespace meshard
