#include "core/deadline.hpp"
#include "steppers.hpp"

namespace meshard::bench {
namespace {

class MeshardStepper final : public Stepper {
 public:
  MeshardStepper(const Mesh& mesh, const tools::ModelShape& shape, const FsdpOptions& options,
                 Workload& workload)
      : workload_(workload), model_(mesh, options) {
    for (const tools::ModelShape::Unit& unit : shape.units) {
      Layer& layer = layers_.emplace_back(Layer{model_.add_unit(unit.name, unit.options)});
      for (const tools::ModelShape::Param& param : unit.params) {
        layer.read.push_back(
            layer.unit.add(param.name, param.shape, tools::options_of(param, options)));
        grad_shares_.push_back(param.is_cut_by_ep ? 1.0F / static_cast<float>(mesh.size("ep")) : 1);
      }
      layer.written = layer.read;
    }
    if (shape.tied) {
      // The head writes all of the table's gradient, and the embedding only adds a few rows.
      const Param table = layers_.front().read[*shape.tied];
      layers_.back().unit.uses(table);
      layers_.back().read.push_back(table);
      layers_.back().written.push_back(table);
      std::erase(layers_.front().written, table);
    }
    model_.build();
  }

  void prepare() override {
    model_.zero_grad();
    for (const Param& param : model_.params())
      workload_.write_value(param.shard(), param.shard_offset());
  }

  void step() override {
    in_passes = {};
    for (const Layer& layer : layers_)
      layer.unit.forward([&](const Pass& pass) { run(layer, pass, false); });
    for (auto layer = layers_.rbegin(); layer != layers_.rend(); ++layer) {
      layer->unit.backward([&](const Pass& pass) { run(*layer, pass, true); });
    }
    model_.finish_backward();
    workload_.wait_for_device();
  }

  void check() override {
    auto share = grad_shares_.begin();
    for (const Param& param : model_.params())
      workload_.check_grad(param.shard_grad(), param.shard_offset(), *share++);
  }

  [[nodiscard]] std::size_t allocated() const override { return model_.memory().total(); }

 private:
  struct Layer {
    Unit unit;
    std::vector<Param> read{};
    std::vector<Param> written{};
  };

  void run(const Layer& layer, const Pass& pass, bool backward) {
    workload_.wait_for_device();
    const detail::Clock::time_point start = detail::Clock::now();
    for (const Param& param : layer.read)
      workload_.check_value(pass.value(param), param.precision().quantize);
    workload_.compute(backward);
    for (const Param& param : layer.written) {
      if (backward) workload_.write_grad(pass.grad_to_overwrite(param));
    }
    in_passes += detail::Clock::now() - start;
  }

  Workload& workload_;
  Fsdp model_;
  std::vector<Layer> layers_;
  std::vector<float> grad_shares_;  ///< By parameter: the part of the ranks that add to it.
};

}  // namespace

std::unique_ptr<Stepper> step_with_meshard(const Mesh& mesh, const tools::ModelShape& model,
                                           const FsdpOptions& options, Workload& workload) {
  return std::make_unique<MeshardStepper>(mesh, model, options, workload);
}

}  // namespace meshard::bench
