// Tensors, models and checkpoints through the C API.

#include <cmath>

#include "capi/helpers.hpp"
#include "checkpoint/helpers.hpp"

namespace meshard::test {
namespace {

double flat_index(const std::int64_t* index, void* /*user*/) {
  return static_cast<double>((index[0] * 3) + index[1]);
}

class CState : public WithCContext {
 protected:
  CState() {
    EXPECT_OK(meshard_state_create(world, &state));
    kept(state, meshard_state_destroy);
  }

  /// One matrix, whose elements are their row-major indices.
  void build_model(const meshard_fsdp_options* options = nullptr) {
    EXPECT_OK(meshard_fsdp_create(mesh, options, &model));
    EXPECT_OK(meshard_fsdp_add_unit(kept(model, meshard_fsdp_destroy), "u", nullptr, &unit));
    EXPECT_OK(meshard_unit_add(unit, "w", kShape.data(), 2, nullptr, &weights));
    EXPECT_OK(meshard_fsdp_build(model));
    EXPECT_OK(meshard_param_fill(weights, flat_index, nullptr));
  }

  static int call(const meshard_pass* pass, void* body) {
    return (*static_cast<std::function<int(const meshard_pass*)>*>(body))(pass);
  }

  void backward(float gradient) {
    std::function<int(const meshard_pass*)> body = [&](const meshard_pass* pass) {
      meshard_view grad;
      EXPECT_OK(meshard_pass_grad_to_overwrite(pass, weights, &grad));
      return meshard_cast(on_host(Floats(grad.count, gradient)), grad, nullptr);
    };
    EXPECT_OK(meshard_unit_backward(unit, call, &body));
    EXPECT_OK(meshard_fsdp_finish_backward(model));
  }

  Floats forward() {
    Floats seen;
    std::function<int(const meshard_pass*)> body = [&](const meshard_pass* pass) {
      meshard_view value;
      EXPECT_OK(meshard_pass_value(pass, weights, &value));
      seen = floats_in(value);
      return 0;
    };
    EXPECT_OK(meshard_unit_forward(unit, call, &body));
    return seen;
  }

  SharedFolder folder;
  std::string path = folder / "run";
  meshard_state* state = nullptr;
  meshard_fsdp* model = nullptr;
  const meshard_unit* unit = nullptr;
  const meshard_param* weights = nullptr;
};

TEST_F(CState, TensorsMoveBetweenLayouts) {
  const meshard_tensor* rows = matrix("x,-");
  const meshard_tensor* columns = matrix("-,x");
  EXPECT_OK(meshard_tensor_fill(rows, flat_index, nullptr));
  EXPECT_OK(meshard_tensor_copy(rows, columns));
  EXPECT_EQ(whole_of(columns), sequence(15));

  meshard_box box;
  meshard_view local;
  EXPECT_OK(meshard_tensor_box(rows, &box));
  EXPECT_OK(meshard_tensor_local(rows, &local));
  EXPECT_EQ(floats_in(local), sequence(box.shape[0] * 3, static_cast<int>(box.offset[0]) * 3));

  meshard_redistribution* plan = nullptr;
  const Floats gathered(15);
  EXPECT_OK(meshard_redistribution_create(columns, rows, nullptr, &plan));
  EXPECT_OK(meshard_tensor_scatter(columns, on_host(sequence(15, rank)), size - 1));
  EXPECT_OK(meshard_redistribution_run(kept(plan, meshard_redistribution_destroy), columns, rows,
                                       nullptr));
  EXPECT_OK(meshard_tensor_gather(rows, on_host(gathered), 0));
  EXPECT_EQ(gathered, rank == 0 ? sequence(15, size - 1) : Floats(15));

  EXPECT_OK(meshard_tensor_fill_normal(rows, 1, 7, 0));
  EXPECT_EQ(whole_of(rows), repeated(15, 7));
  meshard_tensor_options terms = MESHARD_TENSOR_OPTIONS_INIT;
  terms.partial = "x";
  const meshard_tensor* partial = matrix(nullptr, &terms);
  EXPECT_OK(meshard_tensor_local(partial, &local));
  EXPECT_OK(meshard_cast(on_host(repeated(15, 1)), local, nullptr));
  EXPECT_EQ(whole_of(partial), repeated(15, size));
}

TEST_F(CState, TensorsWrapStridedMemory) {
  meshard_box box;
  EXPECT_OK(meshard_box_of(mesh, kShape.data(), 2, "x,-", rank, &box));
  const std::array<std::int64_t, 2> strides = {4, 1};
  const meshard_view memory = put(repeated(box.shape[0] * 4, -1));
  meshard_tensor* tensor = nullptr;
  EXPECT_OK(meshard_tensor_wrap(mesh, kShape.data(), 2, "x,-", memory, std::data(box.shape),
                                strides.data(), nullptr, &tensor));
  EXPECT_OK(meshard_tensor_fill_uniform(kept(tensor, meshard_tensor_destroy), 1, 2, 3));
  const Floats cells = floats_in(memory);
  for (std::size_t at = 0; at < cells.size(); ++at)
    EXPECT_EQ(std::floor(cells[at]), at % 4 == 3 ? -1 : 2);
  EXPECT_TRUE(is_refusal(meshard_box_of(mesh, kShape.data(), 9, nullptr, 0, &box), {"at most 8"}));
  EXPECT_TRUE(
      is_refusal(meshard_tensor_create(mesh, kShape.data(), 2, 0, nullptr, nullptr, &tensor),
                 {"unknown dtype"}));
}

TEST_F(CState, AModelTrainsAndResumes) {
  build_model();
  meshard_optimizer* sgd = nullptr;
  meshard_sgd_options rule = MESHARD_SGD_OPTIONS_INIT;
  rule.momentum = 0.5;
  EXPECT_OK(meshard_sgd_create(model, nullptr, &sgd));
  EXPECT_OK(meshard_sgd_set_options(kept(sgd, meshard_optimizer_destroy), weights, &rule));
  EXPECT_OK(meshard_optimizer_set_learning_rate(sgd, 1));
  EXPECT_TRUE(is_refusal(meshard_adamw_set_options(sgd, weights, nullptr), {"other kind"}));
  rule = MESHARD_SGD_OPTIONS_INIT;
  EXPECT_OK(meshard_sgd_get_options(sgd, weights, &rule));
  EXPECT_EQ(std::pair(rule.learning_rate, rule.momentum), std::pair(1.0, 0.5));
  rule.reserved = 1;
  EXPECT_TRUE(is_refusal(meshard_sgd_set_options(sgd, weights, &rule), {"`reserved` must be 0"}));
  EXPECT_STREQ(meshard_param_name(weights), "u.w");

  backward(2);
  double norm = 0;
  meshard_clip_options largest = MESHARD_CLIP_OPTIONS_INIT;
  largest.norm = MESHARD_NORM_MAX;
  EXPECT_OK(meshard_fsdp_clip_grad_norm(model, HUGE_VAL, &largest, &norm));
  EXPECT_EQ(norm, 2);
  EXPECT_OK(meshard_optimizer_step(sgd));
  EXPECT_EQ(forward(), sequence(15, -2));

  EXPECT_OK(meshard_state_add_model(state, "model", model));
  EXPECT_OK(meshard_state_add_optimizer(state, "optimizer", sgd));
  EXPECT_OK(meshard_save(state, path.c_str(), nullptr));
  for (int attempt = 0; attempt < 2; ++attempt) {
    backward(2);
    EXPECT_OK(meshard_optimizer_step(sgd));
    EXPECT_EQ(forward(), sequence(15, -5));
    EXPECT_OK(meshard_load(state, path.c_str(), nullptr));
  }
}

TEST_F(CState, PiecesCanBeReadAndGradientsAccumulated) {
  meshard_fsdp_options options = MESHARD_FSDP_OPTIONS_INIT;
  options.local_accumulation = 1;
  build_model(&options);
  meshard_view view;
  std::int64_t offset = 0;
  EXPECT_OK(meshard_param_shard(weights, &view));
  EXPECT_OK(meshard_param_shard_offset(weights, &offset));
  EXPECT_EQ(floats_in(view), sequence(view.count, static_cast<int>(offset)));
  EXPECT_OK(meshard_unit_gather(unit));
  EXPECT_OK(meshard_param_gathered(weights, &view));
  EXPECT_EQ(floats_in(view), sequence(15));
  EXPECT_OK(meshard_unit_release(unit));

  EXPECT_OK(meshard_fsdp_set_grad_divisor(model, 1));
  for (const meshard_grad_sync sync : {MESHARD_SYNC_NONE, MESHARD_SYNC_ALL}) {
    EXPECT_OK(meshard_fsdp_set_grad_sync(model, sync));
    backward(3);
  }
  EXPECT_OK(meshard_param_shard_grad(weights, &view));
  EXPECT_EQ(floats_in(view), repeated(view.count, 6 * size));
  EXPECT_TRUE(is_refusal(meshard_fsdp_set_grad_sync(model, 7), {"unknown"}));
}

TEST_F(CState, AnOverflowSkipsTheStep) {
  build_model();
  meshard_optimizer* adamw = nullptr;
  meshard_loss_scaler* scaler = nullptr;
  EXPECT_OK(meshard_adamw_create(model, nullptr, &adamw));
  EXPECT_OK(meshard_loss_scaler_create(model, nullptr, &scaler));
  backward(HUGE_VALF);
  int finite = 1;
  double scale = 0;
  EXPECT_OK(meshard_loss_scaler_update(kept(scaler, meshard_loss_scaler_destroy), &finite));
  EXPECT_OK(meshard_optimizer_step(kept(adamw, meshard_optimizer_destroy)));
  EXPECT_OK(meshard_loss_scaler_scale(scaler, &scale));
  meshard_adamw_options rule = MESHARD_ADAMW_OPTIONS_INIT;
  rule.beta2 = 0;
  EXPECT_OK(meshard_adamw_get_options(adamw, weights, &rule));
  EXPECT_EQ(rule.beta2, 0.999);
  EXPECT_EQ(finite, 0);
  EXPECT_EQ(scale, 32768);
  EXPECT_EQ(forward(), sequence(15));
}

TEST_F(CState, AFailedPassIsAStatusAndNoException) {
  build_model();
  std::function<int(const meshard_pass*)> body = [](const meshard_pass*) { return 7; };
  EXPECT_TRUE(
      gives(meshard_unit_backward(unit, call, &body), MESHARD_ERROR_CANCELLED, {"returned 7"}));
  EXPECT_OK(meshard_fsdp_zero_grad(model));
  body = [](const meshard_pass*) -> int { throw std::logic_error("from C++"); };
  EXPECT_TRUE(
      gives(meshard_unit_forward(unit, call, &body), MESHARD_ERROR_CANCELLED, {"from C++"}));
  EXPECT_EQ(forward(), sequence(15));
}

TEST_F(CState, ASeriesKeepsTensorsValuesAndExtraState) {
  const meshard_tensor* rows = matrix("x,-");
  std::int64_t step = 0;
  std::string note = "rank " + std::to_string(rank);
  meshard_extra_state extra = MESHARD_EXTRA_STATE_INIT;
  extra.get = [](const void** bytes, std::size_t* count, void* user) {
    *bytes = static_cast<std::string*>(user)->data();
    *count = static_cast<std::string*>(user)->size();
    return 0;
  };
  extra.set = [](const void* bytes, std::size_t count, void* user) {
    static_cast<std::string*>(user)->assign(static_cast<const char*>(bytes), count);
    return 0;
  };
  extra.user = &note;
  extra.per_rank = 1;
  EXPECT_OK(meshard_tensor_fill(rows, flat_index, nullptr));
  EXPECT_OK(meshard_state_add_tensor(state, "run", "field", rows));
  EXPECT_OK(meshard_state_add_value(state, "run", "step", &step, MESHARD_I64));
  EXPECT_OK(meshard_state_add_extra(state, "run", "loader", &extra));
  const meshard_file file = {"config.json", "{}", 2};
  meshard_save_options options = MESHARD_SAVE_OPTIONS_INIT;
  options.files = &file;
  options.file_count = 1;
  options.background = 1;
  for (step = 1; step <= 2; ++step)
    EXPECT_OK(meshard_series_save(state, path.c_str(), step, 1, &options));
  EXPECT_OK(meshard_state_wait(state));
  EXPECT_EQ(read_file(path + "/step-2/config.json"), "{}");

  std::int64_t newest = 0;
  note.clear();
  EXPECT_OK(meshard_series_newest(world, path.c_str(), &newest));
  EXPECT_OK(meshard_series_load(state, path.c_str(), newest, nullptr));
  EXPECT_EQ(step, 2);
  EXPECT_EQ(note, "rank " + std::to_string(rank));
  EXPECT_TRUE(
      gives(meshard_series_load(state, path.c_str(), 1, nullptr), MESHARD_ERROR_IO, {"step-1"}));
  step = newest = 0;
  EXPECT_OK(meshard_series_resume(state, path.c_str(), nullptr, &newest));
  EXPECT_EQ(std::pair(newest, step), std::pair(std::int64_t{2}, std::int64_t{2}));
  EXPECT_OK(meshard_series_resume(state, (path + "-new").c_str(), nullptr, &newest));
  EXPECT_EQ(newest, -1);

  meshard_state* other = nullptr;
  const meshard_tensor* columns = matrix("-,x");
  EXPECT_OK(meshard_state_create(world, &other));
  EXPECT_OK(meshard_state_add_tensor(kept(other, meshard_state_destroy), "run", "u", columns));
  EXPECT_OK(meshard_state_add_value(other, "run", "new", &step, MESHARD_I64));
  meshard_load_options loose = MESHARD_LOAD_OPTIONS_INIT;
  loose.strict = 0;
  loose.rename = [](const char* stored, void*) {
    return std::string_view(stored) == "field" ? "u" : stored;
  };
  loose.filter = [](const char* name, void*) { return std::string_view(name) == "step" ? 0 : 1; };
  EXPECT_OK(meshard_series_load(other, path.c_str(), 2, &loose));
  EXPECT_EQ(whole_of(columns), sequence(15));
  EXPECT_STREQ(meshard_state_missing(other, 0), "new");
  EXPECT_STREQ(meshard_state_unexpected(other, 0), "loader._extra_state");
  EXPECT_EQ(meshard_state_unexpected(other, 1), nullptr);
}

TEST_F(CState, MappingsAndNarrowingApplyToASeries) {
  const meshard_tensor* joined = matrix("x,-");
  EXPECT_OK(meshard_tensor_fill(joined, flat_index, nullptr));
  EXPECT_OK(meshard_state_add_tensor(state, "model", "h.0.w", joined));
  const std::array<std::int64_t, 2> sizes = {3, 1};
  std::array<meshard_mapping, 2> mappings = {{MESHARD_MAPPING_INIT, MESHARD_MAPPING_INIT}};
  mappings[0].state = "absent";
  mappings[0].is_optional = 1;
  mappings[1].state = "h.{i}.w";
  mappings[1].stored = "h.{i}.a, h.{i}.b";
  mappings[1].sizes = sizes.data();
  mappings[1].size_count = sizes.size();
  mappings[1].transpose = 1;
  mappings[1].unpadded_size = 4;
  meshard_narrowing narrowing = MESHARD_NARROWING_INIT;
  narrowing.except = "h.{i}.b";
  meshard_save_options saving = MESHARD_SAVE_OPTIONS_INIT;
  saving.mappings = mappings.data();
  saving.mapping_count = mappings.size();
  saving.narrow = &narrowing;
  saving.narrow_count = 1;
  EXPECT_TRUE(
      is_refusal(meshard_series_save(state, path.c_str(), 1, 0, &saving), {"allow_narrowing"}));
  saving.allow_narrowing = 1;
  EXPECT_OK(meshard_series_save(state, path.c_str(), 1, 0, &saving));
  EXPECT_EQ(list_tensors(path + "/step-1"),
            (std::vector<TensorInfo>{{"model", "h.0.a", {3, 3}, DType::bf16, "bf16", false, 3},
                                     {"model", "h.0.b", {3, 1}, DType::f32, "f32", false, 3}}));

  meshard_load_options loading = MESHARD_LOAD_OPTIONS_INIT;
  loading.mappings = mappings.data();
  loading.mapping_count = mappings.size();
  std::int64_t step = 0;
  EXPECT_OK(meshard_tensor_fill_normal(joined, 1, 7, 0));
  EXPECT_TRUE(is_refusal(meshard_series_resume(state, path.c_str(), &loading, &step),
                         {"narrowed to bf16"}));
  loading.allow_narrowing = 1;
  EXPECT_OK(meshard_series_resume(state, path.c_str(), &loading, &step));
  Floats padded = sequence(12);
  padded.resize(15);
  EXPECT_EQ(whole_of(joined), padded);
  mappings[1].struct_size = 0;
  EXPECT_TRUE(is_refusal(meshard_series_load(state, path.c_str(), 1, &loading),
                         {"`mappings[1]` has the struct_size 0"}));
}

TEST_F(CState, OptionsOfTheFirstReleaseEndBeforeMappings) {
  EXPECT_OK(meshard_state_add_tensor(state, "model", "w", matrix("x,-")));
  meshard_save_options saving = MESHARD_SAVE_OPTIONS_INIT;
  saving.struct_size = offsetof(meshard_save_options, first_replica);
  saving.mapping_count = saving.narrow_count = 7;
  EXPECT_OK(meshard_save(state, path.c_str(), &saving));
  meshard_load_options loading = MESHARD_LOAD_OPTIONS_INIT;
  loading.mapping_count = 7;
  EXPECT_TRUE(is_refusal(meshard_load(state, path.c_str(), &loading), {"`mappings` is NULL"}));
  loading.struct_size = offsetof(meshard_load_options, mappings);
  EXPECT_OK(meshard_load(state, path.c_str(), &loading));
  EXPECT_EQ(meshard_state_differing_setting(state, 0), nullptr);
  if (size == 1) return;
  loading.restore_settings = rank == 0 ? 1 : 0;
  EXPECT_TRUE(gives(meshard_load(state, path.c_str(), &loading), MESHARD_ERROR_MISMATCH,
                    {"restore_settings"}));
}

TEST_F(CState, RowsAreSavedListedAndLoaded) {
  struct Particles {
    Floats values;
    std::int64_t count;
  };
  Particles own = {sequence(2UL * (rank + 1), 100 * rank), rank + 1};
  const Floats saved = own.values;
  const std::int64_t width = 2;
  meshard_rows rows = MESHARD_ROWS_INIT;
  rows.dtype = MESHARD_F32;
  rows.row_shape = &width;
  rows.row_ndim = 1;
  rows.user = &own;
  rows.get = [](void** data, std::int64_t* count, void* user) {
    *data = static_cast<Particles*>(user)->values.data();
    *count = static_cast<Particles*>(user)->count;
    return 0;
  };
  EXPECT_TRUE(is_refusal(meshard_state_add_rows(state, "run", "x", &rows), {"resize` is NULL"}));
  rows.resize = [](std::int64_t count, void* user) {
    *static_cast<Particles*>(user) = {Floats(2 * count), count};
    return 0;
  };
  EXPECT_OK(meshard_state_add_rows(state, "run", "x", &rows));
  EXPECT_OK(meshard_series_save(state, path.c_str(), 3, 0, nullptr));
  own = {{}, -4};
  EXPECT_TRUE(is_refusal(meshard_series_save(state, path.c_str(), 4, 0, nullptr),
                         {"count of \"x\" is -4"}));
  EXPECT_OK(meshard_series_load(state, path.c_str(), 3, nullptr));
  EXPECT_EQ(own.values, saved);

  meshard_listing* listing = nullptr;
  EXPECT_TRUE(gives(meshard_listing_create(nullptr, path.c_str(), &listing), MESHARD_ERROR_IO,
                    {"it is a series"}));
  EXPECT_OK(meshard_series_list(world, path.c_str(), 3, &listing));
  EXPECT_EQ(meshard_listing_count(kept(listing, meshard_listing_destroy)), 1U);
  EXPECT_EQ(meshard_listing_at(listing, 1), nullptr);
  EXPECT_EQ(meshard_listing_find(listing, "model", "x"), nullptr);
  const meshard_tensor_info* info = meshard_listing_find(listing, "run", "x");
  ASSERT_NE(info, nullptr);
  EXPECT_EQ(info, meshard_listing_at(listing, 0));
  EXPECT_EQ(Shape(info->shape, info->shape + info->ndim), (Shape{size * (size + 1) / 2, 2}));
  EXPECT_EQ(info->dtype, MESHARD_F32);
  EXPECT_STREQ(info->dtype_name, "f32");

  const meshard_view storage = zeros(2 * info->local_rows);
  int count = 0;
  EXPECT_OK(meshard_state_add_row_buffer(state, "run", "x", storage, &width, 1,
                                         meshard_host_view(&count, 1, MESHARD_I32)));
  EXPECT_OK(meshard_series_load(state, path.c_str(), 3, nullptr));
  EXPECT_EQ(count, rank + 1);
  EXPECT_EQ(floats_in(storage), saved);
}

TEST_F(CState, AGradientThatIsNotFiniteHasAStatusOfItsOwn) {
  build_model();
  meshard_optimizer* optimizer = nullptr;
  EXPECT_OK(meshard_adamw_create(model, nullptr, &optimizer));
  kept(optimizer, meshard_optimizer_destroy);
  EXPECT_OK(meshard_state_add_model(state, "model", model));
  backward(rank == 0 ? NAN : 1);
  EXPECT_TRUE(gives(meshard_fsdp_sum_shared_grad(model, "u.w", world),
                    MESHARD_ERROR_INVALID_ARGUMENT, {"only one", "\"u.w\""}));
  const meshard_status stepped = meshard_optimizer_step(optimizer);
  EXPECT_TRUE(gives(on_gpu() ? meshard_save(state, path.c_str(), nullptr) : stepped,
                    MESHARD_ERROR_NOT_FINITE, {"\"u.w\""}));
  EXPECT_EQ(forward(), sequence(15));
}

TEST_F(CState, ReplicasThatDifferNeedAnOptionThatOlderProgramsLack) {
  NEEDS_RANKS(size > 1);
  const meshard_tensor* copies = matrix("-,-");
  EXPECT_OK(meshard_tensor_fill_uniform(copies, rank, 0, 1));
  EXPECT_OK(meshard_state_add_tensor(state, "model", "copies", copies));
  meshard_save_options options = MESHARD_SAVE_OPTIONS_INIT;
  options.first_replica = 1;
  EXPECT_OK(meshard_save(state, path.c_str(), &options));
  options.struct_size = offsetof(meshard_save_options, first_replica);
  EXPECT_TRUE(
      gives(meshard_save(state, path.c_str(), &options), MESHARD_ERROR_MISMATCH, {"\"copies\""}));
}

}  // namespace
}  // namespace meshard::test
