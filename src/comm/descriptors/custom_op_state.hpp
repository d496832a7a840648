#pragma once

#include <memory>

#include "meshard/custom_op.hpp"

namespace meshard::detail {

struct CustomOpState : std::enable_shared_from_this<CustomOpState> {
  CustomOp::Function function;
  std::size_t record_bytes = 0;
  std::optional<DType> dtype;
};

}  // namespace meshard::detail
