// A pipeline of six layers, of which the first and the last share their weight.
//   mpirun -np 6 meshard-pipeline pp=3,dp=2

#include <meshard/meshard.hpp>

#include <cstdio>
#include <string>
#include <vector>

#include "toy.hpp"

namespace ms = meshard;

namespace {

constexpr int kLayers = 6;
constexpr int kSamples = 48;

/// y = x + tanh(weight x)
struct Layer {
  ms::Unit unit;
  ms::Param weight;
  std::vector<Vector> inputs{};  ///< Of the microbatches whose backward is still to come.

  void forward(Vector& x) {
    inputs.push_back(x);
    const Vector sums = unit.forward(
        [&](const ms::Pass& pass) { return times(pass.value(weight).as<float>(), x); });
    for (int index = 0; index < kWidth; ++index) x[index] += std::tanh(sums[index]);
  }

  void backward(Vector& d_y) {
    unit.backward([&](const ms::Pass& pass) {
      const std::span matrix = pass.value(weight).as<float>();
      Vector d_sums = times(matrix, inputs.back());
      for (int index = 0; index < kWidth; ++index)
        d_sums[index] = d_y[index] * (1 - (std::tanh(d_sums[index]) * std::tanh(d_sums[index])));
      const Vector d_x =
          times_backward(matrix, inputs.back(), d_sums, pass.grad(weight).as<float>());
      for (int index = 0; index < kWidth; ++index) d_y[index] += d_x[index];
    });
    inputs.pop_back();
  }
};

/// Names count the layers of the whole model, so a checkpoint loads on any number of stages.
std::vector<Layer> add_layers(ms::Fsdp& model, int stage, int stages) {
  std::vector<Layer> layers;
  for (int number = kLayers * stage / stages; number < kLayers * (stage + 1) / stages; ++number) {
    const bool is_last = number == kLayers - 1;
    if (is_last && stage == 0) {
      layers.push_back(layers.front());
      continue;
    }
    const ms::Unit unit = model.add_unit("layers." + std::to_string(is_last ? 0 : number));
    layers.push_back({unit, unit.add("weight", {kWidth, kWidth})});
  }
  return layers;
}

/// All microbatches go forward, and then backward. Returns the sum of their losses on the last
/// stage.
double forward_and_backward(std::vector<Layer>& layers, const ms::Group& pp, const ms::Group& dp) {
  const bool is_first = pp.rank() == 0;
  const bool is_last = pp.rank() == pp.size() - 1;
  double loss = 0;
  std::vector<Vector> d_outputs;
  for (int number = dp.rank(); number < kSamples; number += dp.size()) {
    Vector x = sample(number);
    if (!is_first) pp.recv(x, pp.rank() - 1);
    for (Layer& layer : layers) layer.forward(x);
    if (!is_last) pp.send(x, pp.rank() + 1);
    d_outputs.push_back(is_last ? compare(x, sample(number), loss) : Vector());
  }
  for (auto d_y = d_outputs.rbegin(); d_y != d_outputs.rend(); ++d_y) {
    if (!is_last) pp.recv(*d_y, pp.rank() + 1);
    for (auto layer = layers.rbegin(); layer != layers.rend(); ++layer) layer->backward(*d_y);
    if (!is_first) pp.send(*d_y, pp.rank() - 1);
  }
  return loss;
}

void train(const ms::Context& context, const char* axes) {
  const ms::Mesh mesh(context, ms::parse_axes(axes));
  if (mesh.size("pp") > kLayers || kSamples % mesh.size("dp") != 0)
    throw std::invalid_argument("pp may be at most 6, and dp must divide 48");
  const ms::Group world = context.world();
  // Each stage is a model of its own. It stays gathered for all microbatches of a step.
  ms::Fsdp stage(mesh.submesh({"dp"}), {.reshard_after_forward = false});
  std::vector<Layer> layers = add_layers(stage, mesh.coordinate("pp"), mesh.size("pp"));
  stage.build();
  stage.set_grad_divisor(kSamples);
  for (const ms::Param& param : stage.params())
    param.fill_normal(std::hash<std::string>()(param.name()), 0, 0.1);
  ms::AdamW adamw(stage, {.learning_rate = 0.02});

  for (int step = 1; step <= 15; ++step) {
    for (const Layer& layer : layers) layer.unit.gather();
    double loss = forward_and_backward(layers, mesh.group("pp"), mesh.group("dp")) / kSamples;
    stage.finish_backward();
    if (mesh.size("pp") > 1) stage.sum_shared_grad("layers.0.weight", world);
    stage.clip_grad_norm(1, {.across = world});
    adamw.step();
    world.all_reduce({&loss, 1}, {&loss, 1});
    if (context.rank() == 0 && step % 5 == 0) std::printf("step %d loss %.4f\n", step, loss);
  }
}

}  // namespace

int main(int argc, char** argv) {
  return ms::run(argc, argv,
                 [&](ms::Context& context) { train(context, argc > 1 ? argv[1] : "pp=1,dp"); });
}
