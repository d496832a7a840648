#include "optimizers.hpp"

#include <cmath>
#include <numbers>

#include "as_f32.hpp"
#include "matrix.hpp"

namespace ms = meshard;

namespace gpt2 {
namespace {

// Embeddings and the head are tables of rows, which do not gain from an orthogonal update.
std::vector<ms::Param> params_for(bool muon, const ms::Fsdp& fsdp, const Options& options) {
  std::vector<ms::Param> params = fsdp.params();
  std::erase_if(params, [&](const ms::Param& param) {
    return muon != (options.uses_muon && param.shape().size() == 2 &&
                    param.name().starts_with("transformer.h."));
  });
  return params;
}

/// meshard moves each matrix to one rank, and asks the application for the products there.
class MuonProducts {
 public:
  void operator()(const ms::MatrixProduct& product) {
    const auto rows = static_cast<int>(product.rows);
    const auto columns = static_cast<int>(product.columns);
    const auto depth = static_cast<int>(product.depth);
    const auto stored = [](const float* data, int height, int width, bool is_transposed) {
      return is_transposed ? ConstMatrix{data, width, height} : ConstMatrix{data, height, width};
    };
    const ConstMatrix left = stored(left_.read(product.left), rows, depth, product.transposes_left);
    const ConstMatrix right =
        stored(right_.read(product.right), depth, columns, product.transposes_right);
    output_.update(product.output, [&](float* output) {
      multiply(left, right, {output, rows, columns},
               {.transpose_left = product.transposes_left,
                .transpose_right = product.transposes_right,
                .scale = product.alpha,
                .old_scale = product.beta});
    });
  }

 private:
  AsF32 left_;
  AsF32 right_;
  AsF32 output_;
};

double learning_rate_at(int step, const Options& options) {
  if (step <= options.warmup) return options.learning_rate * step / options.warmup;
  if (options.decay == Decay::none) return options.learning_rate;
  const double done =
      static_cast<double>(step - 1 - options.warmup) / (options.steps - options.warmup);
  const double left =
      options.decay == Decay::linear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  return std::lerp(options.min_learning_rate, options.learning_rate, left);
}

}  // namespace

Optimizers::Optimizers(const ms::Fsdp& fsdp, const Options& options)
    : options_(options),
      adamw_(params_for(/*muon=*/false, fsdp, options), {.weight_decay = options.weight_decay}) {
  for (const ms::Param& param : fsdp.params()) {
    if (param.shape().size() == 2) continue;
    adamw_.edit_options(param, [](ms::AdamWOptions& own) { own.weight_decay = 0; });
  }
  const std::vector<ms::Param> matrices = params_for(/*muon=*/true, fsdp, options);
  if (matrices.empty()) return;
  // With this scaling, one learning rate suits both optimizers.
  muon_.emplace(matrices, ms::MatrixMultiplier{MuonProducts()},
                ms::MuonOptions{.weight_decay = options.weight_decay,
                                .scaling = ms::MuonScaling::match_rms_adamw});
}

void Optimizers::step(int number) {
  const double rate = learning_rate_at(number, options_);
  adamw_.set_learning_rate(rate);
  adamw_.step();
  if (!muon_) return;
  muon_->set_learning_rate(rate);
  muon_->step();
}

void Optimizers::add_to(ms::StateDict& state) {
  state.add("optimizer", adamw_);
  if (muon_) state.add("optimizer", *muon_);
}

std::size_t Optimizers::state_bytes() const {
  return adamw_.state_bytes() + (muon_ ? muon_->state_bytes() : 0);
}

}  // namespace gpt2
