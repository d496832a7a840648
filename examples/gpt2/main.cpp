// Fine-tunes GPT-2 with fully sharded data parallelism. This is also meshard's tutorial: read this
// file, then model.cpp for units and passes, then layers.cpp for what happens inside a pass.

#include <meshard/meshard.hpp>

#include <cmath>
#include <new>
#include <optional>
#include <tuple>

#include "bad_input.hpp"
#include "checkpoints.hpp"
#include "config.hpp"
#include "matrix.hpp"
#include "model.hpp"
#include "optimizers.hpp"
#include "options.hpp"
#include "report.hpp"
#include "tokens.hpp"
#include "weights.hpp"

namespace ms = meshard;

namespace gpt2 {
namespace {

// Each pass gathers its unit, and prefetches the next. After a backward pass, the unit's gradient
// is added to the shards while the next pass computes. Returns the mean loss of this rank's rows.
double find_gradients(ms::Fsdp& fsdp, Model& model, Tokens& tokens, int microbatches,
                      double loss_scale) {
  double loss = 0;
  for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
    const Batch& batch = tokens.batch(microbatch);
    // Replicas need to add their shards' gradients up only once.
    fsdp.set_grad_sync(microbatch + 1 < microbatches ? ms::GradSync::shards : ms::GradSync::all);
    loss += model.forward(batch) / microbatches;
    model.backward(batch, loss_scale);
    fsdp.finish_backward();
  }
  tokens.next_step();
  return loss;
}

// The config of the model in --weights, or else of the built-in one.
Config config_of_new_run(const Options& options, const ms::Group& world) {
  if (!options.weights) return {};
  Config config = read_config(*options.weights);
  check_sizes(config, *options.weights, world);
  return config;
}

// A loss scale may overflow the gradients of a sound model.
bool has_diverged(double loss, const ms::GradNorm& norm, bool is_scaled) {
  return !std::isfinite(loss) || (!is_scaled && !std::isfinite(norm.get()));
}

// The shards are f32; the precision says what passes see and what travels between ranks.
ms::FsdpOptions fsdp_options_for(const Options& options, const ms::Mesh& mesh) {
  ms::FsdpOptions fsdp = {
      .precision = {.param = options.param_dtype, .quantize = options.quantizes},
      .reshard_within_node = options.reshards_within_node,
      .offload = options.offloads};
  if (has_axis(mesh, "rep")) fsdp.replicate = {"rep"};
  if (has_axis(mesh, "tp")) fsdp.tensor_parallel = {"tp"};
  return fsdp;
}

// If the saved run turns out damaged, it does not train, and returns the older checkpoint that did
// load. That one may have had other flags.
std::optional<std::filesystem::path> train(const ms::Context& context, const Options& options,
                                           const std::optional<SavedRun>& saved) {
  // A mesh lays the ranks out on named axes, and gives a group of ranks for each. Those along "dp"
  // divide the batch and the model, those along "rep" only the batch, and those along "tp" the MLP.
  const ms::Mesh mesh(context, options.mesh);
  const ms::Group world = context.world();

  // From here on, a scheduler's signal ends the run with a checkpoint.
  std::optional<ms::Preemption> preemption;
  if (options.save) preemption.emplace(world);

  const std::optional origin = saved ? saved->folder : options.weights;
  const Config config = saved ? saved->config : config_of_new_run(options, world);
  const BatchShape shape = choose_batch_shape(options, config, mesh);
  Tokens tokens(options, config, shape, world);

  // The model describes its parameters to meshard. Then build() allocates everything, once.
  ms::Fsdp fsdp(mesh, fsdp_options_for(options, mesh));
  Model model(fsdp, mesh, config, shape);
  fsdp.build();
  // The mean over the microbatches of all ranks.
  fsdp.set_grad_divisor(static_cast<double>(shape.global_rows) / shape.rows);

  Optimizers optimizers(fsdp, options);
  std::optional<ms::LossScaler> scaler;
  if (options.param_dtype == ms::DType::f16)
    scaler.emplace(fsdp, ms::LossScalerOptions{.initial_scale = 1024});

  // No rank ever holds the whole model, not even to fill it or to save it.
  Checkpoints checkpoints(options, config, shape, origin,
                          {fsdp, optimizers, scaler ? &*scaler : nullptr, tokens}, world);
  int done = 0;
  if (saved) {
    const auto [loaded, steps] = checkpoints.resume();
    if (loaded != saved->folder) return loaded;
    done = steps;
  } else if (options.weights) {
    load_weights(fsdp, *options.weights, world);
  } else {
    randomize_weights(fsdp);
  }

  Report report(context, options, shape);
  report.start(origin ? origin->string() : "built-in model", fsdp, tokens.describe(), done);
  for (int step = done + 1; step <= options.steps; ++step) {
    double loss =
        find_gradients(fsdp, model, tokens, options.microbatches, scaler ? scaler->scale() : 1);
    const ms::GradNorm norm = fsdp.clip_grad_norm(options.clip);

    // The same groups serve the application's own collectives. This one is in place, and blocking.
    const ms::View mean_loss(&loss, 1);
    world.all_reduce(mean_loss, mean_loss, {.op = ms::Op::avg});

    // All ranks have the same bits here, so they all stop, all skip or all go on.
    if (has_diverged(loss, norm, scaler.has_value())) report.diverged(step, loss, norm.get());
    if (scaler && !scaler->update(norm)) {
      report.skipped(step, scaler->scale());
    } else {
      optimizers.step(step);
      report.step(step, loss, norm.get());
    }
    const bool is_preempted = preemption && step < options.steps && preemption->should_stop();
    checkpoints.after_step(step, is_preempted || step == options.steps);
    if (is_preempted) {
      report.preempted(step, preemption->signal());
      break;
    }
  }
  report.finish(fsdp, optimizers.state_bytes(), checkpoints.finish());
  return std::nullopt;
}

void start(const ms::Context& context, int argc, char** argv) {
  std::optional options = parse_options(argc, argv, context);
  if (!options) return;
  std::optional saved = find_saved_run(*options, context.world());
  choose_blas_threads();
  try {
    while (true) {
      if (saved) options = parse_options(argc, argv, context, saved->flags);
      const std::optional older = options ? train(context, *options, saved) : std::nullopt;
      if (!older) return;
      saved = read_saved_run(*older, context.world());
    }
  } catch (const std::bad_alloc&) {
    bad_input("out of memory for the activations; lower --batch or --seq");
  }
}

}  // namespace
}  // namespace gpt2

int main(int argc, char** argv) {
  // run() starts and ends MPI. If any rank throws, it prints one message and ends the job.
  return ms::run(argc, argv, [&](ms::Context& context) { gpt2::start(context, argc, argv); },
                 {.device = gpt2::device_in(argc, argv)});
}
