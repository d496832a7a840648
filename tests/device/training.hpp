#pragma once

#include "fsdp/helpers.hpp"
#include "support/array.hpp"

namespace meshard::test {

/// A model whose gradients are copies of its weights, apart from the last unit's, which are this
/// rank's `data`. So a step only enqueues work, and depends on the steps before it.
struct Training {
  static constexpr int kUnits = 4;
  static constexpr std::int64_t kWidth = 700;

  Training(const Context& context, const Mesh& mesh, FsdpOptions options = {})
      : data(context, kWidth, 0.25F * static_cast<float>(1 + context.rank())),
        activations(context, kWidth),
        stream(options.stream = context.make_stream("compute")),
        model(mesh, (options.order = SumOrder::ordered, options)) {
    for (int index = 0; index < kUnits; ++index) {
      units.push_back(model.add_unit(std::to_string(index)));
      weights.push_back(units.back().add("w", {kWidth}));
    }
    model.build();
    for (std::uint64_t index = 0; index < kUnits; ++index) weights[index].fill_normal({index});
    optimizer = std::make_unique<AdamW>(model, AdamWOptions{.weight_decay = 0.1});
  }

  void forward() {
    for (int index = 0; index < kUnits; ++index) {
      units[index].forward(
          [&](const Pass& pass) { cast(pass.value(weights[index]), activations, {stream}); });
    }
  }

  void passes() {
    forward();
    for (int index = kUnits - 1; index >= 0; --index) {
      units[index].backward([&](const Pass& pass) {
        const ConstView gradient =
            index == kUnits - 1 ? ConstView(data) : pass.value(weights[index]);
        cast(gradient, pass.grad(weights[index]), {stream});
      });
    }
    model.finish_backward();
  }

  void update() {
    norm = model.clip_grad_norm(1);
    optimizer->step();
  }

  void step() {
    passes();
    update();
  }

  /// This rank's, of all weights.
  [[nodiscard]] std::vector<double> shards() const {
    stream.synchronize();
    std::vector<double> values;
    for (const Param& weight : weights)
      std::ranges::copy(read(weight.shard()), std::back_inserter(values));
    return values;
  }

  Array<float> data;
  Array<float> activations;
  Stream stream;
  Fsdp model;
  std::vector<Unit> units;
  std::vector<Param> weights;
  std::unique_ptr<AdamW> optimizer;
  GradNorm norm;
};

}  // namespace meshard::test
