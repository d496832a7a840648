#include "functions.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>

namespace gpt2 {
namespace {

/// exp(x) to about one ulp, in a form that compilers vectorise, which std::exp is not. The argument
/// is held within 60 of zero: beyond that nothing here changes, and subnormals would slow BLAS.
inline float bounded_exp(float x) {
  x = std::min(std::max(x, -60.0F), 60.0F);
  // x = n ln 2 + r. Adding 1.5 x 2^23 rounds to the integer n, and leaves it in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const float shifted = (x * std::numbers::log2e_v<float>)+kRounder;
  const float n = shifted - kRounder;
  // ln 2 in two parts, the first short enough that its product is exact.
  const float r = (x - (n * 0x1.62e4p-1F)) - (n * 0x1.7f7d1cp-20F);
  float series = 1.0F / 5040;
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = (series * r) + term;
  }
  return series * std::bit_cast<float>((std::bit_cast<std::uint32_t>(shifted) + 127) << 23);
}

void softmax(std::span<float> scores) {
  const float peak = *std::max_element(scores.begin(), scores.end());
  for (float& score : scores) score = bounded_exp(score - peak);
  const float scale = 1 / std::accumulate(scores.begin(), scores.end(), 0.0F);
  for (float& score : scores) score *= scale;
}

}  // namespace

void add(std::span<const float> values, float* sums) {
  for (std::size_t i = 0; i < values.size(); ++i) sums[i] += values[i];
}

void add(ConstMatrix values, Matrix sums) {
  for (int row = 0; row < values.rows; ++row) add(values.row(row), sums.row(row).data());
}

float normalize(std::span<const float> in, float epsilon, std::span<float> out) {
  const auto width = static_cast<double>(in.size());
  const auto mean = static_cast<float>(std::accumulate(in.begin(), in.end(), 0.0) / width);
  double squares = 0;
  for (const float value : in) squares += (value - mean) * (value - mean);
  const auto factor = static_cast<float>(1 / std::sqrt((squares / width) + epsilon));
  for (std::size_t i = 0; i < in.size(); ++i) out[i] = (in[i] - mean) * factor;
  return factor;
}

void add_normalize_gradient(std::span<const float> normalized, float inverse_deviation,
                            std::span<const float> d_out, const float* weight,
                            std::span<float> d_in) {
  double sum = 0;
  double along_normalized = 0;
  for (std::size_t i = 0; i < d_out.size(); ++i) {
    sum += d_out[i] * weight[i];
    along_normalized += d_out[i] * weight[i] * normalized[i];
  }
  const auto width = static_cast<double>(d_out.size());
  const auto mean = static_cast<float>(sum / width);
  const auto projection = static_cast<float>(along_normalized / width);
  for (std::size_t i = 0; i < d_out.size(); ++i) {
    d_in[i] += ((d_out[i] * weight[i]) - mean - (normalized[i] * projection)) * inverse_deviation;
  }
}

// x (1 + tanh u) / 2 is x sigmoid(2u), which takes one exponential.
void gelu(Matrix values, Matrix slopes) {
  constexpr float kLinear = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  constexpr float kCubic = 0.044715F * kLinear;
  for (int token = 0; token < values.rows; ++token) {
    const std::span<float> row = values.row(token);
    const std::span<float> slope = slopes.row(token);
    for (std::size_t i = 0; i < row.size(); ++i) {
      const float x = row[i];
      const float gate = 1 / (1 + bounded_exp(-x * (kLinear + (kCubic * x * x))));
      row[i] = x * gate;
      slope[i] = gate * (1 + (x * (1 - gate) * (kLinear + (3 * kCubic * x * x))));
    }
  }
}

void gelu_backward(ConstMatrix slopes, Matrix gradient) {
  for (int token = 0; token < gradient.rows; ++token) {
    const std::span<const float> slope = slopes.row(token);
    const std::span<float> row = gradient.row(token);
    for (std::size_t i = 0; i < row.size(); ++i) row[i] *= slope[i];
  }
}

Attention::Attention(BatchShape shape, int heads, float scale)
    : shape_(shape),
      heads_(heads),
      scale_(scale),
      weights_(shape.tokens(), heads * shape.seq),
      d_scores_(shape.seq, shape.seq) {}

/// Calls body(part, weights) for each row of the batch and each head. part(matrix, n) is that
/// head's block in the n-th `width` columns of a matrix.
template <class Body>
void Attention::for_each_head(int width, Body body) const {
  const int seq = shape_.seq;
  const int size = width / heads_;
  for (int row = 0; row < shape_.rows; ++row) {
    for (int head = 0; head < heads_; ++head) {
      const auto part = [&](auto matrix, int n) {
        return matrix.block(row * seq, seq, (n * width) + (head * size), size);
      };
      body(part, weights_.block(row * seq, seq, head * seq, seq));
    }
  }
}

void Attention::forward(ConstMatrix qkv, Matrix out) {
  for_each_head(out.columns, [&](auto part, Matrix weights) {
    multiply(part(qkv, 0), part(qkv, 1), weights, {.transpose_right = true, .scale = scale_});
    for (int token = 0; token < weights.rows; ++token) {
      const std::span<float> row = weights.row(token);
      softmax(row.first(token + 1));
      std::fill(row.begin() + token + 1, row.end(), 0.0F);
    }
    multiply(weights, part(qkv, 2), part(out, 0));
  });
}

void Attention::backward(ConstMatrix qkv, ConstMatrix d_out, Matrix d_qkv) {
  for_each_head(d_out.columns, [&](auto part, Matrix weights) {
    multiply(weights, part(d_out, 0), part(d_qkv, 2), {.transpose_left = true});
    multiply(part(d_out, 0), part(qkv, 2), d_scores_, {.transpose_right = true});
    for (int token = 0; token < weights.rows; ++token) {
      const std::span<const float> weight = weights.row(token);
      const std::span<float> row = d_scores_.row(token);
      const float mean =
          std::inner_product(row.begin(), row.begin() + token + 1, weight.begin(), 0.0F);
      for (std::size_t i = 0; i < row.size(); ++i) row[i] = weight[i] * (row[i] - mean);
    }
    multiply(d_scores_, part(qkv, 1), part(d_qkv, 0), {.scale = scale_});
    multiply(d_scores_, part(qkv, 0), part(d_qkv, 1), {.transpose_left = true, .scale = scale_});
  });
}

double CrossEntropy::evaluate(Matrix logits, std::span<const std::uint16_t> targets) {
  const int tokens = logits.columns;
  std::copy_n(logits.row(0).begin(), tokens, peaks_.begin());
  for (int word = 1; word < logits.rows; ++word) {
    const std::span<const float> row = logits.row(word);
    for (int i = 0; i < tokens; ++i) peaks_[i] = std::max(peaks_[i], row[i]);
  }

  double loss = 0;
  for (int i = 0; i < tokens; ++i) loss -= logits.row(targets[i])[i] - peaks_[i];
  std::fill(sums_.begin(), sums_.end(), 0.0);
  for (int word = 0; word < logits.rows; ++word) {
    const std::span<float> row = logits.row(word);
    for (int i = 0; i < tokens; ++i) row[i] = bounded_exp(row[i] - peaks_[i]);
    for (int i = 0; i < tokens; ++i) sums_[i] += row[i];
  }
  for (int i = 0; i < tokens; ++i) {
    loss += std::log(sums_[i]);
    scales_[i] = static_cast<float>(1 / (sums_[i] * tokens));
  }

  for (int word = 0; word < logits.rows; ++word) {
    const std::span<float> row = logits.row(word);
    for (int i = 0; i < tokens; ++i) row[i] *= scales_[i];
  }
  for (int i = 0; i < tokens; ++i) logits.row(targets[i])[i] -= 1 / static_cast<float>(tokens);
  return loss / tokens;
}

}  // namespace gpt2
