#pragma once

#include <meshard/meshard.hpp>

#include <string>
#include <utility>
#include <vector>

#include "as_f32.hpp"
#include "batch.hpp"
#include "matrix.hpp"
#include "tensor_parallel.hpp"

// The layers that have parameters. Each matrix of activations has a row for each token, and a
// name that starts with d_ holds the loss's gradient by that name's values.

namespace gpt2 {

/// What layers need while a pass runs.
struct Work {
  const meshard::Pass& pass;
  const TensorParallel& tp;
  AsF32& weights;
  AsF32& biases;
};

/// out = in x weight + bias. GPT-2 stores the weight as [inputs, outputs].
class Linear {
 public:
  /// The cuts are those of the weight's two dimensions. At most one has any.
  Linear(const meshard::Unit& unit, const std::string& name, int inputs, int outputs,
         const std::vector<meshard::Cut>& input_cuts = {},
         const std::vector<meshard::Cut>& output_cuts = {});

  /// How many of them this rank computes.
  [[nodiscard]] int outputs() const { return static_cast<int>(bias_.box().shape[0]); }

  void forward(const Work& work, ConstMatrix in, Matrix out) const;
  void backward(const Work& work, ConstMatrix in, ConstMatrix d_out, Matrix d_in) const;

 private:
  meshard::Param weight_;
  meshard::Param bias_;
  bool cuts_inputs_;
  bool cuts_outputs_;
};

class LayerNorm {
 public:
  LayerNorm(const meshard::Unit& unit, const std::string& name, int tokens, int width,
            float epsilon);

  void forward(const Work& work, ConstMatrix in, Matrix out);

  /// Adds to `d_in`, which is the residual stream's gradient.
  void backward(const Work& work, ConstMatrix d_out, Matrix d_in) const;

 private:
  meshard::Param weight_;
  meshard::Param bias_;
  float epsilon_;
  Activations normalized_;
  std::vector<float> inverse_deviations_;
};

/// Each token's row of one table, plus its position's row of another.
class Embedding {
 public:
  Embedding(const meshard::Unit& unit, int vocabulary, int positions, int width, BatchShape shape);

  [[nodiscard]] const meshard::Param& token_table() const { return tokens_; }

  void forward(const Work& work, const Batch& batch, Matrix out) const;
  void backward(const Work& work, const Batch& batch, ConstMatrix d_out);

 private:
  meshard::Param tokens_;
  meshard::Param positions_;
  int seq_;
  std::vector<std::pair<int, int>> by_word_;  ///< Each token's word, and its place in the batch.
};

/// Scores each token against a [vocabulary, width] table. The logits are stored transposed, a row
/// for each word, so that a block of the table and its logits are both contiguous.
class Unembedding {
 public:
  explicit Unembedding(meshard::Param table) : table_(std::move(table)) {}

  void forward(const Work& work, ConstMatrix in, Matrix logits) const;
  void backward(const Work& work, ConstMatrix in, ConstMatrix d_logits, Matrix d_in) const;

 private:
  meshard::Param table_;
};

}  // namespace gpt2
