#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "meshard/fsdp.hpp"

namespace meshard::detail {

class Model;

/// The models that a call was given. Each index gives a handle's state.
using ModelAt = std::function<const std::shared_ptr<Model>&(std::size_t)>;

/// Refuses one model twice, and models on different streams.
void check_together(std::string_view call, std::size_t count, const ModelAt& model_at);

/// The states of the handles, which must outlive the result.
ModelAt models_of(const std::span<Fsdp* const>& handles);

/// Remembers a call's models, without keeping them alive, so that a later call can be recognised.
class ModelList {
 public:
  ModelList(std::size_t count, const ModelAt& model_at) {
    for (std::size_t index = 0; index < count; ++index) models_.push_back(model_at(index));
  }

  [[nodiscard]] bool has_expired() const {
    return std::ranges::any_of(models_, [](const auto& model) { return model.expired(); });
  }

  [[nodiscard]] bool equals(std::size_t count, const ModelAt& model_at) const {
    bool is_same = models_.size() == count;
    for (std::size_t index = 0; is_same && index < count; ++index) {
      is_same = models_[index].lock() == model_at(index);
    }
    return is_same;
  }

 private:
  std::vector<std::weak_ptr<Model>> models_;
};

}  // namespace meshard::detail
