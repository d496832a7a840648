#pragma once

#include <meshard/meshard.hpp>

#include <vector>

#include "config.hpp"
#include "functions.hpp"
#include "layers.hpp"

namespace gpt2 {

/// Gradients that each block needs only during its own backward pass, so all blocks share them.
struct BlockScratch {
  BlockScratch(const Config& config, int tokens, int hidden);

  Activations narrow;
  Activations d_qkv;
  Activations d_hidden;
};

/// One transformer block, with the activations that its backward pass needs.
class Block {
 public:
  Block(const meshard::Unit& unit, const Config& config, BatchShape shape, int layer,
        const TensorParallel& tp);

  /// How many of the MLP's hidden units this rank has.
  [[nodiscard]] int hidden() const { return hidden_.columns; }

  /// Both change the residual stream, or its gradient, in place.
  void forward(const Work& work, Matrix stream, BlockScratch& scratch);
  void backward(const Work& work, Matrix d_stream, BlockScratch& scratch);

 private:
  LayerNorm attention_norm_;
  Linear to_qkv_;
  Attention attention_;
  Linear from_attention_;
  LayerNorm mlp_norm_;
  Linear to_hidden_;
  Linear from_hidden_;

  Activations attention_input_;
  Activations qkv_;
  Activations attended_;
  Activations mlp_input_;
  Activations hidden_;
  Activations slopes_;
};

/// GPT-2 without dropout, under the parameter names of transformers' GPT2Model.
class Model {
 public:
  /// Adds the model's units to `fsdp`, which the caller then builds.
  Model(meshard::Fsdp& fsdp, const meshard::Mesh& mesh, const Config& config, BatchShape shape);

  /// Returns the mean loss over this rank's tokens.
  double forward(const Batch& batch);

  /// For that loss times the scale.
  void backward(const Batch& batch, double scale = 1);

 private:
  struct Layer {
    meshard::Unit unit;
    Block block;
  };

  std::vector<Layer> add_layers(meshard::Fsdp& fsdp, const Config& config, BatchShape shape) const;
  Work work(const meshard::Pass& pass) { return {pass, tp_, weights_, biases_}; }

  TensorParallel tp_;
  meshard::Unit embedding_unit_;
  Embedding embedding_;
  std::vector<Layer> layers_;
  meshard::Unit head_unit_;
  LayerNorm final_norm_;
  Unembedding unembedding_;
  CrossEntropy loss_;

  Activations stream_;
  Activations head_input_;
  Activations logits_;
  BlockScratch scratch_;
  AsF32 weights_;
  AsF32 biases_;
};

}  // namespace gpt2
