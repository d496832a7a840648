#include "comm/descriptors/custom_op_state.hpp"
#include "core/fail.hpp"

namespace meshard {

CustomOp::CustomOp(Function function, std::size_t record_bytes, std::optional<DType> dtype) {
  constexpr std::size_t kLongestRecord = std::size_t{16} << 20;
  if (!function) detail::refuse("a custom op needs a function");
  if (record_bytes == 0 || record_bytes > kLongestRecord) {
    detail::refuse("a custom op's records have {} bytes, but must have from 1 to {}", record_bytes,
                   kLongestRecord);
  }
  const auto state = std::make_shared<detail::CustomOpState>();
  state->function = std::move(function);
  state->record_bytes = record_bytes;
  state->dtype = dtype;
  state_ = state;
}

}  // namespace meshard
