#include "capi/handles.hpp"

using namespace meshard;
using namespace meshard::capi;

namespace {

AdamWOptions rule_of(const meshard_adamw_options* options) {
  const meshard_adamw_options given = completed(options, MESHARD_ADAMW_OPTIONS_INIT);
  return {.learning_rate = given.learning_rate,
          .beta1 = given.beta1,
          .beta2 = given.beta2,
          .epsilon = given.epsilon,
          .weight_decay = given.weight_decay,
          .rate_factor = given.rate_factor,
          .stochastic_rounding = given.stochastic_rounding != 0};
}

SgdOptions rule_of(const meshard_sgd_options* options) {
  const meshard_sgd_options given = completed(options, MESHARD_SGD_OPTIONS_INIT);
  return {.learning_rate = given.learning_rate,
          .momentum = given.momentum,
          .dampening = given.dampening,
          .weight_decay = given.weight_decay,
          .nesterov = given.nesterov != 0,
          .rate_factor = given.rate_factor,
          .stochastic_rounding = given.stochastic_rounding != 0};
}

MuonOptions rule_of(const meshard_muon_options* options) {
  const meshard_muon_options given = completed(options, MESHARD_MUON_OPTIONS_INIT);
  return {.learning_rate = given.learning_rate,
          .weight_decay = given.weight_decay,
          .momentum = given.momentum,
          .nesterov = given.nesterov != 0,
          .scaling = enum_of<MuonScaling>(given.scaling),
          .iterations = given.iterations,
          .coefficients = std::to_array(given.coefficients),
          .epsilon = given.epsilon,
          .rate_factor = given.rate_factor,
          .stochastic_rounding = given.stochastic_rounding != 0};
}

std::vector<Param> params_of(const meshard_param* const* params, std::size_t count) {
  std::vector<Param> all;
  for (const meshard_param* param : list_of(params, count, "params"))
    all.push_back(NEEDED(param)->param);
  return all;
}

MatrixMultiplier multiplier_of(meshard_multiply_function multiply, void* user,
                               meshard_dtype dtype) {
  const auto call = [function = NEEDED(multiply), user](const MatrixProduct& product) {
    const meshard_matrix_product in_c = {to_c(product.left),
                                         to_c(product.right),
                                         to_c(product.output),
                                         product.rows,
                                         product.columns,
                                         product.depth,
                                         product.transposes_left ? 1 : 0,
                                         product.transposes_right ? 1 : 0,
                                         product.alpha,
                                         product.beta};
    run_callback("Muon's function for products", [&] { return function(&in_c, user); });
  };
  return {call, dtype_or_default(dtype).value_or(DType::f32)};
}

template <class Kind, class Options>
void make_optimizer(const meshard_param* const* params, std::size_t count, const Options* options,
                    meshard_optimizer** optimizer) {
  hand_out(optimizer, "optimizer", [&] {
    return meshard_optimizer{std::make_shared<Kind>(params_of(params, count), rule_of(options))};
  });
}

template <class Kind, class Options>
void make_optimizer(meshard_fsdp* model, const Options* options, meshard_optimizer** optimizer) {
  hand_out(optimizer, "optimizer", [&] {
    return meshard_optimizer{std::make_shared<Kind>(*NEEDED(model)->model, rule_of(options))};
  });
}

meshard_adamw_options c_rule(const AdamWOptions& rule, std::size_t struct_size) {
  return {struct_size,
          rule.learning_rate,
          rule.beta1,
          rule.beta2,
          rule.epsilon,
          rule.weight_decay,
          rule.rate_factor,
          rule.stochastic_rounding ? 1 : 0,
          0};
}

meshard_sgd_options c_rule(const SgdOptions& rule, std::size_t struct_size) {
  return {struct_size,
          rule.learning_rate,
          rule.momentum,
          rule.dampening,
          rule.weight_decay,
          rule.rate_factor,
          rule.nesterov ? 1 : 0,
          0,
          rule.stochastic_rounding ? 1 : 0,
          0};
}

meshard_muon_options c_rule(const MuonOptions& rule, std::size_t struct_size) {
  const auto [a, b, c] = rule.coefficients;
  return {struct_size,
          rule.learning_rate,
          rule.weight_decay,
          rule.momentum,
          {a, b, c},
          rule.epsilon,
          rule.rate_factor,
          rule.nesterov ? 1 : 0,
          static_cast<int>(rule.scaling),
          rule.iterations,
          rule.stochastic_rounding ? 1 : 0};
}

template <class Kind>
Kind& of_kind(const meshard_optimizer* optimizer) {
  auto* own = dynamic_cast<Kind*>(NEEDED(optimizer)->optimizer.get());
  if (own == nullptr) throw BadArgument("the optimizer is of another kind");
  return *own;
}

template <class Kind, class Options>
void get_rule(const meshard_optimizer* optimizer, const meshard_param* param, Options* options) {
  check_stamp(NEEDED(options)->struct_size, sizeof(Options));
  const Options whole =
      c_rule(of_kind<Kind>(optimizer).options(NEEDED(param)->param), options->struct_size);
  std::memcpy(options, &whole, whole.struct_size);
}

template <class Kind, class Options>
void set_rule(meshard_optimizer* optimizer, const meshard_param* param, const Options* options) {
  of_kind<Kind>(optimizer).edit_options(NEEDED(param)->param,
                                        [&](auto& rule) { rule = rule_of(options); });
}

}  // namespace

meshard_status meshard_adamw_create(meshard_fsdp* model, const meshard_adamw_options* options,
                                    meshard_optimizer** optimizer) {
  return guarded([&] { make_optimizer<AdamW>(model, options, optimizer); });
}

meshard_status meshard_sgd_create(meshard_fsdp* model, const meshard_sgd_options* options,
                                  meshard_optimizer** optimizer) {
  return guarded([&] { make_optimizer<Sgd>(model, options, optimizer); });
}

meshard_status meshard_adamw_create_for(const meshard_param* const* params, size_t count,
                                        const meshard_adamw_options* options,
                                        meshard_optimizer** optimizer) {
  return guarded([&] { make_optimizer<AdamW>(params, count, options, optimizer); });
}

meshard_status meshard_sgd_create_for(const meshard_param* const* params, size_t count,
                                      const meshard_sgd_options* options,
                                      meshard_optimizer** optimizer) {
  return guarded([&] { make_optimizer<Sgd>(params, count, options, optimizer); });
}

meshard_status meshard_muon_create_for(const meshard_param* const* params, size_t count,
                                       meshard_multiply_function multiply, void* user,
                                       meshard_dtype dtype, const meshard_muon_options* options,
                                       meshard_optimizer** optimizer) {
  return guarded([&] {
    hand_out(optimizer, "optimizer", [&] {
      return meshard_optimizer{std::make_shared<Muon>(
          params_of(params, count), multiplier_of(multiply, user, dtype), rule_of(options))};
    });
  });
}

void meshard_optimizer_destroy(meshard_optimizer* optimizer) { delete optimizer; }

meshard_status meshard_adamw_get_options(const meshard_optimizer* optimizer,
                                         const meshard_param* param,
                                         meshard_adamw_options* options) {
  return guarded([&] { get_rule<AdamW>(optimizer, param, options); });
}

meshard_status meshard_sgd_get_options(const meshard_optimizer* optimizer,
                                       const meshard_param* param, meshard_sgd_options* options) {
  return guarded([&] { get_rule<Sgd>(optimizer, param, options); });
}

meshard_status meshard_adamw_set_options(meshard_optimizer* optimizer, const meshard_param* param,
                                         const meshard_adamw_options* options) {
  return guarded([&] { set_rule<AdamW>(optimizer, param, options); });
}

meshard_status meshard_sgd_set_options(meshard_optimizer* optimizer, const meshard_param* param,
                                       const meshard_sgd_options* options) {
  return guarded([&] { set_rule<Sgd>(optimizer, param, options); });
}

meshard_status meshard_muon_get_options(const meshard_optimizer* optimizer,
                                        const meshard_param* param, meshard_muon_options* options) {
  return guarded([&] { get_rule<Muon>(optimizer, param, options); });
}

meshard_status meshard_muon_set_options(meshard_optimizer* optimizer, const meshard_param* param,
                                        const meshard_muon_options* options) {
  return guarded([&] { set_rule<Muon>(optimizer, param, options); });
}

meshard_status meshard_optimizer_set_learning_rate(meshard_optimizer* optimizer, double rate) {
  return guarded([&] { NEEDED(optimizer)->optimizer->set_learning_rate(rate); });
}

meshard_status meshard_optimizer_step(meshard_optimizer* optimizer) {
  return guarded([&](Caller caller) { NEEDED(optimizer)->optimizer->step(caller); });
}

meshard_status meshard_param_state_create(const meshard_param* const* params, size_t count,
                                          const meshard_param_state_options* options,
                                          meshard_param_state** state) {
  return guarded([&] {
    const meshard_param_state_options given = completed(options, MESHARD_PARAM_STATE_OPTIONS_INIT);
    const ParamStateOptions chosen = {.suffix = given.suffix != nullptr ? given.suffix : "",
                                      .dtype = dtype_or_default(given.dtype).value_or(DType::f32),
                                      .copies_values = given.copies_values != 0};
    hand_out(state, "state", [&] {
      return meshard_param_state{std::make_shared<ParamState>(params_of(params, count), chosen)};
    });
  });
}

void meshard_param_state_destroy(meshard_param_state* state) { delete state; }

meshard_status meshard_param_state_shard(const meshard_param_state* state,
                                         const meshard_param* param, meshard_view* piece) {
  return guarded([&] { *NEEDED(piece) = to_c(NEEDED(state)->state->shard(NEEDED(param)->param)); });
}

meshard_status meshard_loss_scaler_create(meshard_fsdp* model,
                                          const meshard_loss_scaler_options* options,
                                          meshard_loss_scaler** scaler) {
  return guarded([&] {
    const meshard_loss_scaler_options given = completed(options, MESHARD_LOSS_SCALER_OPTIONS_INIT);
    const LossScalerOptions chosen = {.initial_scale = given.initial_scale,
                                      .growth = given.growth,
                                      .backoff = given.backoff,
                                      .growth_interval = given.growth_interval,
                                      .min_scale = given.min_scale};
    hand_out(scaler, "scaler", [&] {
      return meshard_loss_scaler{std::make_shared<LossScaler>(*NEEDED(model)->model, chosen)};
    });
  });
}

void meshard_loss_scaler_destroy(meshard_loss_scaler* scaler) { delete scaler; }

meshard_status meshard_loss_scaler_scale(const meshard_loss_scaler* scaler, double* scale) {
  return guarded([&] { *NEEDED(scale) = NEEDED(scaler)->scaler->scale(); });
}

meshard_status meshard_loss_scaler_update(meshard_loss_scaler* scaler, int* finite) {
  return guarded([&](Caller caller) {
    const bool was_finite = NEEDED(scaler)->scaler->update(caller);
    if (finite != nullptr) *finite = was_finite ? 1 : 0;
  });
}
