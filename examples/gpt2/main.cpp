// Fine-tunes GPT-2 with fully sharded data parallelism. This is also meshard's tutorial: read this
// file, then model.cpp for units and passes, then layers.cpp for what happens inside a pass.

#include <meshard/meshard.hpp>

#include <cmath>
#include <new>
#include <optional>

#include "bad_input.hpp"
#include "config.hpp"
#include "matrix.hpp"
#include "model.hpp"
#include "options.hpp"
#include "report.hpp"
#include "tokens.hpp"
#include "weights.hpp"

namespace ms = meshard;

namespace gpt2 {
namespace {

void train(const ms::Context& context, const Options& options) {
  // A mesh lays the ranks out on named axes, and gives a group of ranks for each axis. This trainer
  // has one, "dp": its ranks divide the batch, and each keeps one shard of the model.
  const ms::Mesh mesh(context, options.mesh);
  const ms::Group dp = mesh.group("dp");

  const Config config = options.weights ? read_config(*options.weights) : Config{};
  const BatchShape shape = choose_batch_shape(options, config, dp.size());
  Tokens tokens(options, config, shape, dp);

  // The model describes its parameters to meshard. Then build() allocates everything, once.
  // Shards are always f32; the precision says what passes see and what travels between ranks.
  ms::Fsdp fsdp(mesh, {.shard = {"dp"}, .precision = {.param = options.param_dtype}});
  Model model(fsdp, config, shape);
  fsdp.build();

  // No rank ever holds the whole model, not even to fill it.
  if (options.weights) {
    load_weights(fsdp, config, *options.weights, dp);
  } else {
    randomize_weights(fsdp);
  }

  ms::AdamW optimizer(fsdp,
                      {.learning_rate = options.learning_rate,
                       .weight_decay = options.weight_decay,
                       .decays = [](const ms::Param& param) { return param.shape().size() == 2; }});

  Report report(context, options, shape);
  report.start(fsdp, tokens.describe());
  for (int step = 1; step <= options.steps; ++step) {
    const Batch& batch = tokens.batch(step);

    // Each pass gathers its unit, and prefetches the next. After a backward pass, the unit's
    // gradient is averaged into the shards while the next pass computes.
    double loss = model.forward(batch);
    model.backward(batch);
    fsdp.finish_backward();

    const double norm = fsdp.clip_grad_norm(options.clip).get();

    // The same groups serve the application's own collectives. This one is in place, and blocking.
    const ms::View mean_loss(&loss, 1);
    dp.all_reduce(mean_loss, mean_loss, {.op = ms::Op::avg});

    // All ranks have the same bits here, so they all stop or all go on.
    if (!std::isfinite(loss) || !std::isfinite(norm)) report.diverged(step, loss, norm);

    optimizer.step();
    report.step(step, loss, norm);
  }
  report.finish(fsdp, optimizer);
}

void start(const ms::Context& context, int argc, char** argv) {
  const std::optional options = parse_options(argc, argv, context);
  if (!options) return;
  choose_blas_threads();
  try {
    train(context, *options);
  } catch (const std::bad_alloc&) {
    bad_input("out of memory for the activations; lower --batch or --seq");
  }
}

}  // namespace
}  // namespace gpt2

int main(int argc, char** argv) {
  // run() starts and ends MPI. If any rank throws, it prints one message and ends the job.
  return ms::run(argc, argv, [&](ms::Context& context) { gpt2::start(context, argc, argv); },
                 {.device = gpt2::device_in(argc, argv), .log = ms::LogLevel::warn});
}
