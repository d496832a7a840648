#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "batch.hpp"
#include "matrix.hpp"

// The model's arithmetic that has no parameters, and so nothing to do with meshard.

namespace gpt2 {

void add(std::span<const float> values, float* sums);
void add(ConstMatrix values, Matrix sums);

/// Scales a row to mean 0 and variance 1, and returns the factor.
float normalize(std::span<const float> in, float epsilon, std::span<float> out);

/// For out = normalized x weight + bias: adds the gradient by normalize's input to `d_in`.
void add_normalize_gradient(std::span<const float> normalized, float inverse_deviation,
                            std::span<const float> d_out, const float* weight,
                            std::span<float> d_in);

/// GELU in its tanh form. Replaces `values` by the result, and keeps the derivative in `slopes`.
void gelu(Matrix values, Matrix slopes);
void gelu_backward(ConstMatrix slopes, Matrix gradient);

/// Causal self-attention. `qkv` holds each token's queries, keys and values side by side.
class Attention {
 public:
  Attention(BatchShape shape, int heads, float scale);

  void forward(ConstMatrix qkv, Matrix out);
  void backward(ConstMatrix qkv, ConstMatrix d_out, Matrix d_qkv);

 private:
  template <class Body>
  void for_each_head(int width, Body body) const;

  BatchShape shape_;
  int heads_;
  float scale_;
  Activations weights_;  ///< A seq x seq block for each row of the batch and each head.
  Activations d_scores_;
};

/// The mean cross-entropy of logits that have a row for each word and a column for each token.
class CrossEntropy {
 public:
  explicit CrossEntropy(int tokens) : peaks_(tokens), sums_(tokens), scales_(tokens) {}

  /// Returns the loss, and replaces the logits by its gradient.
  double evaluate(Matrix logits, std::span<const std::uint16_t> targets);

 private:
  std::vector<float> peaks_;
  std::vector<double> sums_;
  std::vector<float> scales_;
};

}  // namespace gpt2
