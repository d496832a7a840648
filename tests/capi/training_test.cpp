// Hooks, quantized gathers, Muon and preemption through the C API.

#include <csignal>

#include "capi/helpers.hpp"
#include "checkpoint/helpers.hpp"

namespace meshard::test {
namespace {

class CTraining : public WithCContext {
 protected:
  /// A matrix of 17s that is gathered as codes, and a vector of 17s that is not quantized.
  CTraining() {
    meshard_fsdp_options options = MESHARD_FSDP_OPTIONS_INIT;
    options.quantize = options.reshard_within_node = options.offload = 1;
    options.block_size = 32;
    meshard_param_options as_codes = MESHARD_PARAM_OPTIONS_INIT;
    as_codes.precision.param = MESHARD_F8_E4M3;
    as_codes.precision.grad = MESHARD_F32;
    meshard_param_options plain = MESHARD_PARAM_OPTIONS_INIT;
    plain.quantize = 0;
    EXPECT_OK(meshard_fsdp_create(mesh, &options, &model));
    EXPECT_OK(meshard_fsdp_add_unit(kept(model, meshard_fsdp_destroy), "u", nullptr, &unit));
    EXPECT_OK(meshard_unit_add(unit, "w", kShape.data(), 2, &as_codes, &weights));
    EXPECT_OK(meshard_unit_add(unit, "bias", kShape.data(), 1, &plain, &bias));
    EXPECT_OK(meshard_fsdp_build(model));
    for (const meshard_param* param : {weights, bias})
      EXPECT_OK(meshard_param_fill(
          param, [](const std::int64_t* /*index*/, void* /*user*/) { return 17.0; }, nullptr));
  }

  static Floats widened(meshard_view view) {
    std::vector<std::byte> bytes(view.count * sizeof(float));
    const meshard_view copy = meshard_host_view(bytes.data(), view.count, view.dtype);
    EXPECT_OK(meshard_cast(view, copy, nullptr));
    return floats_in(copy);
  }

  static Floats piece_of(const meshard_param* param) {
    meshard_view piece;
    EXPECT_OK(meshard_param_shard(param, &piece));
    return floats_in(piece);
  }

  meshard_fsdp* model = nullptr;
  const meshard_unit* unit = nullptr;
  const meshard_param* weights = nullptr;
  const meshard_param* bias = nullptr;
};

TEST_F(CTraining, APassBetweenTwoCallsGivesCodesAndScales) {
  const meshard_pass* pass = nullptr;
  meshard_view view;
  EXPECT_OK(meshard_unit_begin_forward(unit, &pass));
  EXPECT_OK(meshard_pass_value(pass, weights, &view));
  EXPECT_EQ(widened(view), Floats(15, 256));
  EXPECT_OK(meshard_pass_scales(pass, weights, &view));
  EXPECT_EQ(widened(view), Floats{0.0625});
  EXPECT_OK(meshard_pass_value(pass, bias, &view));
  EXPECT_EQ(widened(view), Floats(5, 17));
  EXPECT_OK(meshard_unit_end_forward(unit));
  EXPECT_TRUE(gives(meshard_pass_value(pass, bias, &view), MESHARD_ERROR_MISUSE,
                    {"unit \"u\"", "had ended"}));
  EXPECT_OK(meshard_unit_begin_forward(unit, nullptr));
  EXPECT_OK(meshard_fsdp_cancel_passes(model));
  EXPECT_TRUE(
      gives(meshard_unit_end_forward(unit), MESHARD_ERROR_MISUSE, {"no open forward pass"}));
  std::size_t offloaded = 0;
  EXPECT_OK(meshard_fsdp_offloaded_memory(model, &offloaded));
  EXPECT_EQ(offloaded > 0, on_gpu());
}

TEST_F(CTraining, MuonAndSgdShareAModel) {
  // Every product is all twos, and so is the update.
  const auto multiply = [](const meshard_matrix_product* product, void* /*user*/) {
    return meshard_cast(on_host(Floats(product->rows * product->columns, 2)), product->output,
                        nullptr);
  };
  meshard_muon_options options = MESHARD_MUON_OPTIONS_INIT;
  meshard_optimizer* muon = nullptr;
  meshard_optimizer* sgd = nullptr;
  EXPECT_TRUE(
      is_refusal(meshard_muon_create_for(&bias, 1, multiply, nullptr, MESHARD_F32, nullptr, &muon),
                 {"\"u.bias\"", "neither a matrix"}));
  EXPECT_OK(meshard_muon_create_for(&weights, 1, multiply, nullptr, MESHARD_DTYPE_DEFAULT, nullptr,
                                    &muon));
  EXPECT_OK(meshard_muon_get_options(kept(muon, meshard_optimizer_destroy), weights, &options));
  EXPECT_EQ(options.coefficients[1], -4.775);
  options.learning_rate = 1;
  options.weight_decay = 0;
  options.scaling = MESHARD_MUON_MATCH_RMS_ADAMW;
  EXPECT_OK(meshard_muon_set_options(muon, weights, &options));
  EXPECT_OK(meshard_sgd_create_for(&bias, 1, nullptr, &sgd));
  EXPECT_OK(meshard_optimizer_set_learning_rate(kept(sgd, meshard_optimizer_destroy), 3));

  const meshard_pass* pass = nullptr;
  EXPECT_OK(meshard_unit_begin_backward(unit, &pass));
  for (const meshard_param* param : {weights, bias}) {
    meshard_view grad;
    EXPECT_OK(meshard_pass_grad(pass, param, &grad));
    EXPECT_OK(meshard_cast(on_host(Floats(grad.count, 1)), grad, nullptr));
  }
  EXPECT_OK(meshard_unit_end_backward(unit));
  EXPECT_OK(meshard_fsdp_finish_backward(model));
  for (meshard_optimizer* each : {muon, sgd}) EXPECT_OK(meshard_optimizer_step(each));
  for (const float value : piece_of(weights))
    EXPECT_FLOAT_EQ(value, 17 - (2 * 0.2F * std::sqrt(5.0F)));
  for (const float value : piece_of(bias)) EXPECT_EQ(value, 14);
}

TEST_F(CTraining, AParamStateIsSavedAndLoaded) {
  const SharedFolder folder;
  const std::string path = folder / "average";
  meshard_param_state_options options = MESHARD_PARAM_STATE_OPTIONS_INIT;
  for (const bool saves : {true, false}) {
    options.copies_values = saves ? 1 : 0;
    meshard_param_state* average = nullptr;
    meshard_state* state = nullptr;
    EXPECT_OK(meshard_param_state_create(&weights, 1, &options, &average));
    EXPECT_OK(meshard_state_create(world, &state));
    EXPECT_OK(meshard_state_add_param_state(kept(state, meshard_state_destroy), "average",
                                            kept(average, meshard_param_state_destroy)));
    EXPECT_OK(saves ? meshard_save(state, path.c_str(), nullptr)
                    : meshard_load(state, path.c_str(), nullptr));
    meshard_view piece;
    EXPECT_OK(meshard_param_state_shard(average, weights, &piece));
    EXPECT_EQ(floats_in(piece), piece_of(weights));
  }
}

TEST_F(CTraining, ALoadReportsOrRestoresATrainableFlag) {
  const SharedFolder folder;
  const std::string path = folder / "run";
  meshard_state* state = nullptr;
  EXPECT_OK(meshard_state_create(world, &state));
  EXPECT_OK(meshard_state_add_model(kept(state, meshard_state_destroy), "model", model));
  EXPECT_OK(meshard_save(state, path.c_str(), nullptr));
  EXPECT_OK(meshard_param_set_trainable(bias, 0));
  EXPECT_OK(meshard_load(state, path.c_str(), nullptr));
  const meshard_setting_difference* difference = meshard_state_differing_setting(state, 0);
  ASSERT_NE(difference, nullptr);
  EXPECT_STREQ(difference->name, "u.bias.trainable");
  EXPECT_EQ(std::pair(difference->stored, difference->present), std::pair(1.0, 0.0));

  meshard_load_options options = MESHARD_LOAD_OPTIONS_INIT;
  options.restore_settings = 1;
  EXPECT_OK(meshard_load(state, path.c_str(), &options));
  EXPECT_OK(meshard_load(state, path.c_str(), nullptr));
  EXPECT_EQ(meshard_state_differing_setting(state, 0), nullptr);
}

TEST_F(CTraining, AllRanksHearOfOneRanksSignal) {
  meshard_preemption* preemption = nullptr;
  int stop = -1;
  int number = -1;
  EXPECT_OK(meshard_preemption_create(world, &preemption));
  EXPECT_OK(
      meshard_preemption_should_stop(kept(preemption, meshard_preemption_destroy), &stop, nullptr));
  EXPECT_EQ(stop, 0);
  if (rank == 0) std::raise(SIGUSR1);
  EXPECT_OK(meshard_preemption_request_stop(preemption));
  EXPECT_OK(meshard_preemption_should_stop(preemption, &stop, &number));
  EXPECT_EQ(std::pair(stop, number), std::pair(1, SIGUSR1));
}

}  // namespace
}  // namespace meshard::test
