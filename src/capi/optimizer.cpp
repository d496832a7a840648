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
          .rate_factor = given.rate_factor};
}

SgdOptions rule_of(const meshard_sgd_options* options) {
  const meshard_sgd_options given = completed(options, MESHARD_SGD_OPTIONS_INIT);
  return {.learning_rate = given.learning_rate,
          .momentum = given.momentum,
          .dampening = given.dampening,
          .weight_decay = given.weight_decay,
          .nesterov = given.nesterov != 0,
          .rate_factor = given.rate_factor};
}

template <class Kind, class Options>
void make_optimizer(meshard_fsdp* model, const Options* options, meshard_optimizer** optimizer) {
  hand_out(optimizer, "optimizer", [&] {
    return meshard_optimizer{std::make_shared<Kind>(*NEEDED(model)->model, rule_of(options))};
  });
}

meshard_adamw_options c_rule(const AdamWOptions& rule, std::size_t struct_size) {
  return {struct_size,  rule.learning_rate, rule.beta1,      rule.beta2,
          rule.epsilon, rule.weight_decay,  rule.rate_factor};
}

meshard_sgd_options c_rule(const SgdOptions& rule, std::size_t struct_size) {
  return {struct_size,       rule.learning_rate, rule.momentum,         rule.dampening,
          rule.weight_decay, rule.rate_factor,   rule.nesterov ? 1 : 0, 0};
}

template <class Kind>
Kind& of_kind(const meshard_optimizer* optimizer) {
  auto* own = dynamic_cast<Kind*>(NEEDED(optimizer)->optimizer.get());
  if (own == nullptr) throw BadArgument("the optimizer is of the other kind");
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

meshard_status meshard_optimizer_set_learning_rate(meshard_optimizer* optimizer, double rate) {
  return guarded([&] { NEEDED(optimizer)->optimizer->set_learning_rate(rate); });
}

meshard_status meshard_optimizer_step(meshard_optimizer* optimizer) {
  return guarded([&](Caller caller) { NEEDED(optimizer)->optimizer->step(caller); });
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
