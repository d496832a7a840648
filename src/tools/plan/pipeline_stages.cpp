#include "tools/plan/pipeline_stages.hpp"

#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::tools {

std::vector<Stage> divide_into_stages(const ModelShape& model, int stages) {
  if (stages == 1) return {{.model = model}};
  if (stages > model.layers) {
    detail::refuse("the axis pp has {} stages, but the model has only {}; make pp smaller", stages,
                   detail::counted(model.layers, "layer"));
  }
  std::vector<Stage> all;
  std::vector<int> stage_of_layer;
  for (int index = 0; index < stages; ++index) {
    Stage& stage = all.emplace_back(Stage{index, stages, static_cast<int>(stage_of_layer.size())});
    stage.model.layers = (model.layers / stages) + (index < model.layers % stages ? 1 : 0);
    stage.model.config = model.config;
    stage_of_layer.insert(stage_of_layer.end(), stage.model.layers, index);
  }
  // The embedding comes before the first layer, and the head stays with the last one.
  int current = 0;
  for (const ModelShape::Unit& unit : model.units) {
    if (unit.layer) current = stage_of_layer[*unit.layer];
    all[current].model.units.push_back(unit);
  }
  if (model.tied)
    all.back().model.units.back().params.push_back(model.units.front().params[*model.tied]);
  return all;
}

}  // namespace meshard::tools
