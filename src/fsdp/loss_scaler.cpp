#include "meshard/loss_scaler.hpp"

#include <cmath>

#include "core/access.hpp"
#include "fsdp/grad_norm.hpp"

namespace meshard {

using detail::Access;
using detail::ScalerState;
using Verdict = detail::Model::Verdict;

namespace {

// Times a divisor, a scale must still be an f32.
constexpr double kLeastScale = 0x1p-40;
constexpr double kMostScale = 0x1p40;

void check_scaler_options(const LossScalerOptions& options) {
  if (!(kLeastScale <= options.min_scale && options.min_scale <= options.initial_scale &&
        options.initial_scale <= kMostScale)) {
    detail::refuse(
        "a loss scaler needs 2^-40 <= min_scale <= initial_scale <= 2^40, but has {} and {}",
        options.min_scale, options.initial_scale);
  }
  if (!(options.growth >= 1 && options.backoff > 0 && options.backoff < 1) ||
      options.growth_interval < 1) {
    detail::refuse(
        "a loss scaler needs a growth of at least 1, a backoff between 0 and 1 and an interval of "
        "at least 1, but has {}, {} and {}",
        options.growth, options.backoff, options.growth_interval);
  }
}

void check_scalable(detail::Model& model) {
  model.between_steps("LossScaler's constructor");
  if (model.verdict != Verdict::no_scaler) {
    detail::fail(ErrorCode::misuse,
                 "the model has a LossScaler already; one scaler can serve several models");
  }
  for (const detail::ModelSpec::Param& param : model.spec().params()) {
    if (param.policy.reduce != DType::f16) continue;
    detail::refuse(
        "{}: the gradient of \"{}\" is reduced into f16, where it would vanish once unscaled; "
        "reduce into f32 or bf16",
        model.spec().units()[param.unit].label, param.name);
  }
}

}  // namespace

struct detail::ScalerState {
  explicit ScalerState(const LossScalerOptions& given)
      : options(given), scale(given.initial_scale) {}
  ScalerState(const ScalerState&) = delete;
  ScalerState& operator=(const ScalerState&) = delete;

  ~ScalerState() {
    for (const auto& model : models) model->spoil_unreduced();
    scale = 1;
    announce(Verdict::no_scaler);
  }

  void announce(Verdict verdict) const {
    for (std::size_t index = 0; index < models.size(); ++index) {
      models[index]->verdict = verdict;
      sums[index]->loss_scale = scale;
    }
  }

  LossScalerOptions options;
  double scale;
  int good_steps = 0;
  std::vector<std::shared_ptr<detail::Model>> models;
  std::vector<detail::ShardSums*> sums;
};

LossScaler::LossScaler(Fsdp& model, const LossScalerOptions& options)
    : LossScaler(std::vector{&model}, options) {}

LossScaler::LossScaler(const std::vector<Fsdp*>& models, const LossScalerOptions& options)
    : state_(std::make_unique<ScalerState>(options)) {
  check_scaler_options(options);
  if (models.empty() || std::ranges::count(models, nullptr) > 0) {
    detail::refuse("a loss scaler needs at least one model, and none may be null");
  }
  for (Fsdp* model : models) {
    check_scalable(Access::state(*model));
    state_->sums.push_back(&Access::state(*model).built("LossScaler").reducer.sums());
    state_->models.push_back(Access::pointer(*model));
    state_->announce(Verdict::finite);
  }
}

LossScaler::LossScaler(LossScaler&&) noexcept = default;
LossScaler& LossScaler::operator=(LossScaler&&) noexcept = default;
LossScaler::~LossScaler() = default;

double LossScaler::scale() const { return Access::state(*this).scale; }

bool LossScaler::update(Caller caller) {
  const auto& models = Access::state(*this).models;
  // It may have been measured across more ranks, which must all skip the step.
  const detail::Model::NormId latest = models.front()->measured_by;
  const auto measurer =
      std::ranges::find_if(models, [&](const auto& model) { return model.get() == latest.first; });
  if (measurer != models.end() && std::ranges::all_of(models, [&](const auto& model) {
        return model->measured_by == latest;
      })) {
    const GradNorm norm = detail::Model::name_norm(*measurer, latest.second);
    if (!std::isfinite(norm.get())) return update(norm);
  }
  return update(detail::clip_models(
      models.size(), [&](std::size_t index) -> const auto& { return models[index]; }, HUGE_VAL,
      {.norm = Norm::max}, caller));
}

bool LossScaler::update(const GradNorm& norm) {
  ScalerState& state = Access::state(*this);
  for (const auto& model : state.models) {
    model->between_steps("LossScaler::update");
    if (model->measured_by != detail::Model::id_of(norm)) {
      detail::fail(ErrorCode::misuse,
                   "LossScaler::update needs the latest norm of all its models' present gradients; "
                   "clip them together, or call update() without a norm");
    }
  }
  if (std::ranges::none_of(state.models,
                           [](const auto& model) { return model->verdict == Verdict::awaited; })) {
    detail::fail(ErrorCode::misuse,
                 "LossScaler::update was called without new gradients; call it once a step, after "
                 "Fsdp::finish_backward");
  }
  if (std::isfinite(norm.get())) {
    if (++state.good_steps >= state.options.growth_interval) {
      state.good_steps = 0;
      state.scale = std::min(state.scale * state.options.growth, kMostScale);
    }
    state.announce(Verdict::finite);
    return true;
  }
  const bool is_hopeless = state.scale == state.options.min_scale;
  for (const auto& model : state.models) model->zero_grad();
  state.good_steps = 0;
  state.scale = std::max(state.scale * state.options.backoff, state.options.min_scale);
  state.announce(Verdict::overflow);
  if (is_hopeless) {
    detail::refuse(
        "the gradients are not finite even at the least loss scale, {}; the loss or the weights "
        "have diverged, or need bf16",
        state.scale);
  }
  return false;
}

std::vector<StateEntry> LossScaler::state_entries() {
  ScalerState& state = Access::state(*this);
  for (const auto& model : state.models) model->between_steps("a save or load of a LossScaler");
  return {{"loss_scaler.scale", {}, {Box()}, {&state.scale, 1}},
          {"loss_scaler.good_steps", {}, {Box()}, {&state.good_steps, 1}}};
}

void LossScaler::after_load() {
  ScalerState& state = Access::state(*this);
  state.scale = std::fmin(std::fmax(state.scale, state.options.min_scale), kMostScale);
  for (detail::ShardSums* sums : state.sums) sums->loss_scale = state.scale;
}

}  // namespace meshard
