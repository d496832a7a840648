#include "tools/plan/activations.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"

namespace meshard::tools {
namespace {

constexpr double kF32Bytes = 4;

/// The bytes that PyTorch's autograd saves for one token on one rank, in a model of transformers
/// with flash attention. They are doubles, because the sizes that users give can overflow.
class TokenBytes {
 public:
  TokenBytes(const ModelConfig& config, const PlanRequest& request, DType dtype)
      : config_(config),
        tp_(size_of_axis(request.stage_axes, "tp")),
        // Activations have 16 bits at least, whatever the weights have.
        element_(std::max(static_cast<double>(size_of(dtype)), 2.0)),
        mask_(request.device == Device::host ? element_ : 1),
        hidden_(static_cast<double>(config.hidden)) {}

  [[nodiscard]] double layer_input() const { return element_ * hidden_; }

  [[nodiscard]] double layer(int index) const {
    const double masks = config_.has_dropout ? 2 * mask_ * hidden_ : 0;
    return (2 * norm()) + attention() + masks +
           (config_.has_experts(index) ? experts() : mlp(config_.intermediate));
  }

  /// LayerNorm saves its input, and the next matrix saves its output.
  [[nodiscard]] double norm() const {
    return (config_.is_gpt2 ? element_ * hidden_ : rms_norm(hidden_)) + (element_ * hidden_);
  }

  /// At their peak, which is in the MLP.
  [[nodiscard]] double gradients_in_layer(int index) const {
    const ModelConfig::Experts& experts = config_.experts;
    if (!config_.has_experts(index)) return 2 * element_ * cut(config_.intermediate);
    return 2 * element_ * static_cast<double>(experts.per_token) * cut(experts.intermediate);
  }

  [[nodiscard]] double logits() const { return element_ * cut(config_.vocabulary); }

  /// The log-softmax of the logits, and the gradients of both.
  [[nodiscard]] double loss() const { return 3 * kF32Bytes * cut(config_.vocabulary); }

 private:
  [[nodiscard]] double cut(std::int64_t width) const {
    return std::ceil(static_cast<double>(width) / tp_);
  }

  [[nodiscard]] double own_heads(std::int64_t heads) const {
    return heads % tp_ == 0 ? cut(heads) : static_cast<double>(heads);
  }

  /// Its input in f32, and the normalised values before their scaling.
  [[nodiscard]] double rms_norm(double width) const { return (kF32Bytes + element_) * width; }

  /// Queries, keys, values, the output, and a log-sum-exp for each head.
  [[nodiscard]] double attention() const {
    const double heads = own_heads(config_.heads);
    const double width =
        (heads + own_heads(config_.kv_heads)) * static_cast<double>(config_.head_dim);
    return (2 * element_ * width) + (kF32Bytes * heads) +
           (config_.has_qk_norm ? rms_norm(width) : 0);
  }

  [[nodiscard]] double mlp(std::int64_t intermediate) const {
    // The gate, its activation, the other projection, and their product.
    if (!config_.is_gpt2) return 4 * element_ * cut(intermediate);
    // GELU's input and output, and three terms between them if it is not one kernel.
    return (config_.has_unfused_gelu ? 5 : 2) * element_ * cut(intermediate);
  }

  /// With even routing, a rank's experts get as many tokens as it sends out, whatever ep is.
  [[nodiscard]] double experts() const {
    const ModelConfig::Experts& experts = config_.experts;
    const double router = kF32Bytes * static_cast<double>(experts.count);
    // An expert's copy of the token, and its output before and after it is sorted back.
    const double routed = (3 * layer_input()) + mlp(experts.intermediate);
    const double shared =
        experts.shared_intermediate ? layer_input() + mlp(*experts.shared_intermediate) : 0;
    return router + (static_cast<double>(experts.per_token) * routed) + shared;
  }

  const ModelConfig& config_;
  int tp_;
  double element_;
  double mask_;
  double hidden_;
};

}  // namespace

int microbatches_in_flight(const Stage& stage, const Batch& batch) {
  return std::min(batch.microbatches, stage.stages - stage.index);
}

Activations estimate_activations(const PlanRequest& request, const Stage& stage, DType dtype) {
  if (!request.batch || !stage.model.config) return {};
  const Batch& batch = *request.batch;
  const TokenBytes token(*stage.model.config, request, dtype);
  double saved = stage.is_last() ? token.norm() : 0;
  double recomputed = 0;
  for (int layer = stage.first_layer; layer < stage.first_layer + stage.model.layers; ++layer) {
    saved += batch.recomputes ? token.layer_input() : token.layer(layer);
    if (batch.recomputes)
      recomputed = std::max(recomputed, token.layer(layer) + token.gradients_in_layer(layer));
  }
  // The loss is done before the first layer is recomputed, so the layer can reuse its memory.
  if (stage.is_last()) recomputed = std::max(recomputed - token.loss(), 0.0);
  const auto of_batch = [&](double bytes_of_token) {
    const double bytes = bytes_of_token * batch.sequences * batch.length;
    if (bytes > 0x1p60) {
      detail::refuse("the activations of {} sequences of {} tokens are too large to count",
                     batch.sequences, batch.length);
    }
    return static_cast<std::size_t>(bytes);
  };
  return {.saved = of_batch((saved * microbatches_in_flight(stage, batch)) + recomputed),
          .logits = stage.is_last() ? of_batch(token.logits() + token.loss()) : 0};
}

}  // namespace meshard::tools
