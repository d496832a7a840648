#pragma once

#include "tools/model_shape.hpp"

namespace meshard::tools {

/// The part of a model that the ranks with one coordinate along pp hold, as a model of its own.
struct Stage {
  int index = 0;
  int stages = 1;  ///< Of the whole pipeline.
  int first_layer = 0;
  ModelShape model{};

  [[nodiscard]] bool is_last() const { return index + 1 == stages; }
};

/// The earlier stages get the layers that do not divide evenly. The first and the last stage each
/// hold a tied embedding. Refuses more stages than layers.
std::vector<Stage> divide_into_stages(const ModelShape& model, int stages);

}  // namespace meshard::tools
