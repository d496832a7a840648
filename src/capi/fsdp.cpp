#include "capi/handles.hpp"

using namespace meshard;
using namespace meshard::capi;

namespace {

static_assert(MESHARD_SYNC_NONE == static_cast<int>(GradSync::none) &&
              MESHARD_NORM_MAX == static_cast<int>(Norm::max));

std::optional<bool> flag_or_default(int given) {
  return given != -1 ? std::optional(given != 0) : std::nullopt;
}

Precision precision_of(const meshard_precision& given, int quantize) {
  return {.param = dtype_or_default(given.param),
          .grad = dtype_or_default(given.grad),
          .stored = dtype_or_default(given.stored),
          .reduce = dtype_or_default(given.reduce),
          .quantize = flag_or_default(quantize)};
}

FsdpOptions options_of(const meshard_fsdp_options& given) {
  // For a unit it means no axis, so it must not mean all of them here.
  if (given.shard != nullptr && *given.shard == '\0') {
    throw BadArgument(
        "`shard` is empty; give NULL for the default, or name all axes in `replicate`");
  }
  FsdpOptions options = {.shard = axes_of(given.shard),
                         .replicate = axes_of(given.replicate),
                         .tensor_parallel = axes_of(given.tensor_parallel),
                         .precision = precision_of(given.precision, given.quantize),
                         .reshard_after_forward = given.reshard_after_forward != 0,
                         .local_accumulation = given.local_accumulation != 0,
                         .stream = stream_of(given.stream),
                         .order = enum_of<SumOrder>(given.order),
                         .reshard_within_node = given.reshard_within_node != 0,
                         .offload = given.offload != 0,
                         .block_size = given.block_size};
  if (given.prefetch != -1) options.prefetch = given.prefetch;
  if (given.memory_budget != 0) options.memory_budget = given.memory_budget;
  return options;
}

UnitOptions options_of(const meshard_unit_options& given) {
  UnitOptions options = {.shard = axes_of(given.shard),
                         .sharded = given.shard == nullptr || *given.shard != '\0',
                         .precision = precision_of(given.precision, given.quantize),
                         .reshard_after_forward = flag_or_default(given.reshard_after_forward),
                         .reshard_within_node = flag_or_default(given.reshard_within_node),
                         .encloses = given.encloses != 0};
  if (given.prefix != nullptr) options.prefix = given.prefix;
  return options;
}

ParamOptions options_of(const meshard_param_options& given) {
  return {.split = split_of(given.split),
          .partial_grad = axes_of(given.partial_grad),
          .precision = precision_of(given.precision, given.quantize),
          .trainable = given.trainable != 0};
}

auto pass_of(meshard_pass_function body, void* user) {
  return [function = NEEDED(body), user](const Pass& pass) {
    const meshard_pass handle{pass};
    run_callback("the pass's function", [&] { return function(&handle, user); });
  };
}

void hand_out_pass(const Pass& begun, std::optional<meshard_pass>& kept,
                   const meshard_pass** pass) {
  kept = meshard_pass{begun};
  if (pass != nullptr) *pass = &*kept;
}

}  // namespace

meshard_status meshard_fsdp_create(const meshard_mesh* mesh, const meshard_fsdp_options* options,
                                   meshard_fsdp** model) {
  return guarded([&] {
    const FsdpOptions chosen = options_of(completed(options, MESHARD_FSDP_OPTIONS_INIT));
    hand_out(model, "model",
             [&] { return meshard_fsdp{std::make_shared<Fsdp>(NEEDED(mesh)->mesh, chosen)}; });
  });
}

void meshard_fsdp_destroy(meshard_fsdp* model) { delete model; }

meshard_status meshard_fsdp_add_unit(meshard_fsdp* model, const char* name,
                                     const meshard_unit_options* options,
                                     const meshard_unit** unit) {
  return guarded([&] {
    const meshard_unit*& place = *NEEDED(unit);
    const Unit added = NEEDED(model)->model->add_unit(
        NEEDED(name), options_of(completed(options, MESHARD_UNIT_OPTIONS_INIT)));
    place = &model->units.emplace_back(meshard_unit{added, &model->params});
  });
}

meshard_status meshard_unit_add(const meshard_unit* unit, const char* name, const int64_t* shape,
                                size_t ndim, const meshard_param_options* options,
                                const meshard_param** param) {
  return guarded([&] {
    const meshard_param*& place = *NEEDED(param);
    const Param added =
        NEEDED(unit)->unit.add(NEEDED(name), shape_of(shape, ndim),
                               options_of(completed(options, MESHARD_PARAM_OPTIONS_INIT)));
    place = &unit->params->emplace_back(meshard_param{added, added.name()});
  });
}

meshard_status meshard_unit_uses(const meshard_unit* unit, const meshard_param* param,
                                 const char* name) {
  return guarded(
      [&] { NEEDED(unit)->unit.uses(NEEDED(param)->param, name != nullptr ? name : ""); });
}

meshard_status meshard_fsdp_add_buffer(meshard_fsdp* model, const char* name,
                                       const meshard_tensor* tensor) {
  return guarded([&] { NEEDED(model)->model->add_buffer(NEEDED(name), NEEDED(tensor)->tensor); });
}

meshard_status meshard_fsdp_build(meshard_fsdp* model) {
  return guarded([&] { NEEDED(model)->model->build(); });
}

meshard_status meshard_fsdp_memory(const meshard_fsdp* model, size_t* bytes) {
  return guarded([&] { *NEEDED(bytes) = NEEDED(model)->model->memory().total(); });
}

meshard_status meshard_fsdp_offloaded_memory(const meshard_fsdp* model, size_t* bytes) {
  return guarded([&] { *NEEDED(bytes) = NEEDED(model)->model->memory().offloaded; });
}

meshard_status meshard_unit_forward(const meshard_unit* unit, meshard_pass_function body,
                                    void* user) {
  return guarded([&](Caller caller) { NEEDED(unit)->unit.forward(pass_of(body, user), caller); });
}

meshard_status meshard_unit_backward(const meshard_unit* unit, meshard_pass_function body,
                                     void* user) {
  return guarded([&](Caller caller) { NEEDED(unit)->unit.backward(pass_of(body, user), caller); });
}

meshard_status meshard_unit_begin_forward(const meshard_unit* unit, const meshard_pass** pass) {
  return guarded([&](Caller caller) {
    const Pass begun = NEEDED(unit)->unit.begin_forward(caller);
    hand_out_pass(begun, unit->passes[0], pass);
  });
}

meshard_status meshard_unit_end_forward(const meshard_unit* unit) {
  return guarded([&](Caller caller) { NEEDED(unit)->unit.end_forward(caller); });
}

meshard_status meshard_unit_begin_backward(const meshard_unit* unit, const meshard_pass** pass) {
  return guarded([&](Caller caller) {
    const Pass begun = NEEDED(unit)->unit.begin_backward(caller);
    hand_out_pass(begun, unit->passes[1], pass);
  });
}

meshard_status meshard_unit_end_backward(const meshard_unit* unit) {
  return guarded([&](Caller caller) { NEEDED(unit)->unit.end_backward(caller); });
}

meshard_status meshard_fsdp_cancel_passes(meshard_fsdp* model) {
  return guarded([&] { NEEDED(model)->model->cancel_passes(); });
}

meshard_status meshard_pass_scales(const meshard_pass* pass, const meshard_param* param,
                                   meshard_view* scales) {
  return guarded([&] { *NEEDED(scales) = to_c(NEEDED(pass)->pass.scales(NEEDED(param)->param)); });
}

meshard_status meshard_pass_value(const meshard_pass* pass, const meshard_param* param,
                                  meshard_view* value) {
  return guarded([&] { *NEEDED(value) = to_c(NEEDED(pass)->pass.value(NEEDED(param)->param)); });
}

meshard_status meshard_pass_grad(const meshard_pass* pass, const meshard_param* param,
                                 meshard_view* grad) {
  return guarded([&] { *NEEDED(grad) = to_c(NEEDED(pass)->pass.grad(NEEDED(param)->param)); });
}

meshard_status meshard_pass_grad_to_overwrite(const meshard_pass* pass, const meshard_param* param,
                                              meshard_view* grad) {
  return guarded([&] {
    meshard_view& place = *NEEDED(grad);
    place = to_c(NEEDED(pass)->pass.grad_to_overwrite(NEEDED(param)->param));
  });
}

meshard_status meshard_unit_gather(const meshard_unit* unit) {
  return guarded([&](Caller caller) { NEEDED(unit)->unit.gather(caller); });
}

meshard_status meshard_unit_release(const meshard_unit* unit) {
  return guarded([&] { NEEDED(unit)->unit.release(); });
}

meshard_status meshard_fsdp_set_grad_sync(meshard_fsdp* model, meshard_grad_sync sync) {
  return guarded([&] { NEEDED(model)->model->set_grad_sync(enum_of<GradSync>(sync)); });
}

meshard_status meshard_fsdp_set_grad_divisor(meshard_fsdp* model, double divisor) {
  return guarded([&] { NEEDED(model)->model->set_grad_divisor(divisor); });
}

meshard_status meshard_fsdp_finish_backward(meshard_fsdp* model) {
  return guarded([&](Caller caller) { NEEDED(model)->model->finish_backward(caller); });
}

meshard_status meshard_fsdp_zero_grad(meshard_fsdp* model) {
  return guarded([&] { NEEDED(model)->model->zero_grad(); });
}

meshard_status meshard_fsdp_invalidate(meshard_fsdp* model) {
  return guarded([&] { NEEDED(model)->model->invalidate(); });
}

meshard_status meshard_fsdp_sum_shared_grad(meshard_fsdp* model, const char* name,
                                            const meshard_group* across) {
  return guarded([&](Caller caller) {
    NEEDED(model)->model->sum_shared_grad(NEEDED(name), group_of(across), caller);
  });
}

meshard_status meshard_fsdp_clip_grad_norm(meshard_fsdp* model, double max_norm,
                                           const meshard_clip_options* options, double* norm) {
  return guarded([&](Caller caller) {
    const meshard_clip_options given = completed(options, MESHARD_CLIP_OPTIONS_INIT);
    ClipOptions chosen = {.norm = enum_of<Norm>(given.norm)};
    if (given.across != nullptr) chosen.across = group_of(given.across);
    const GradNorm measured = NEEDED(model)->model->clip_grad_norm(max_norm, chosen, caller);
    if (norm != nullptr) *norm = measured.get();
  });
}

const char* meshard_param_name(const meshard_param* param) {
  return or_else<const char*>(nullptr, [&] { return NEEDED(param)->name.c_str(); });
}

meshard_status meshard_param_box(const meshard_param* param, meshard_box* part) {
  return guarded([&] { *NEEDED(part) = to_c(NEEDED(param)->param.box()); });
}

meshard_status meshard_param_set_trainable(const meshard_param* param, int trainable) {
  return guarded([&] { NEEDED(param)->param.set_trainable(trainable != 0); });
}

meshard_status meshard_param_shard(const meshard_param* param, meshard_view* piece) {
  return guarded([&] { *NEEDED(piece) = to_c(NEEDED(param)->param.shard()); });
}

meshard_status meshard_param_shard_grad(const meshard_param* param, meshard_view* piece) {
  return guarded([&] { *NEEDED(piece) = to_c(NEEDED(param)->param.shard_grad()); });
}

meshard_status meshard_param_shard_offset(const meshard_param* param, int64_t* offset) {
  return guarded([&] { *NEEDED(offset) = NEEDED(param)->param.shard_offset(); });
}

meshard_status meshard_param_gathered(const meshard_param* param, meshard_view* value) {
  return guarded([&] { *NEEDED(value) = to_c(NEEDED(param)->param.gathered().local()); });
}

meshard_status meshard_param_fill(const meshard_param* param, meshard_fill_function value_at,
                                  void* user) {
  return guarded([&] { NEEDED(param)->param.fill(filler_of(value_at, user)); });
}

meshard_status meshard_param_fill_uniform(const meshard_param* param, uint64_t seed, double low,
                                          double high) {
  return guarded([&] { NEEDED(param)->param.fill_uniform(seed, low, high); });
}

meshard_status meshard_param_fill_normal(const meshard_param* param, uint64_t seed, double mean,
                                         double deviation) {
  return guarded([&] { NEEDED(param)->param.fill_normal(seed, mean, deviation); });
}
