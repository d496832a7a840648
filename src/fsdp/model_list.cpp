#include "fsdp/model_list.hpp"

#include "core/access.hpp"
#include "fsdp/model.hpp"

namespace meshard::detail {

void check_together(std::string_view call, std::size_t count, const ModelAt& model_at) {
  for (std::size_t index = 0; index < count; ++index) {
    if (&model_at(index)->between_steps(call).shards.compute !=
        &model_at(0)->built(call).shards.compute) {
      refuse("{} has models on different streams; give them one FsdpOptions::stream", call);
    }
    if (model_at(index)->spec().offloads() != model_at(0)->spec().offloads())
      refuse("{} has models of which only some are offloaded; offload all, or none", call);
    for (std::size_t before = 0; before < index; ++before) {
      if (model_at(before) == model_at(index)) refuse("{} has one model twice", call);
    }
  }
}

ModelAt models_of(const std::span<Fsdp* const>& handles) {
  return [&handles](std::size_t index) -> const std::shared_ptr<Model>& {
    if (handles[index] == nullptr) refuse("a list of models has a null model");
    static_cast<void>(Access::state(*handles[index]));
    return Access::pointer(*handles[index]);
  };
}

}  // namespace meshard::detail
