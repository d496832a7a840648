#include "layers.hpp"

#include <algorithm>
#include <cmath>

#include "functions.hpp"

namespace gpt2 {
namespace {

// The vocabulary goes by in blocks of this many words, so that no f32 copy of the table is needed.
constexpr int kWordsPerBlock = 256;

// Vectors are a thousandth of the bytes, and fp8 is too coarse for a gain near 1.
const meshard::Precision kUnquantized = {.quantize = false};

template <class AnyView>
AnyView rows_of(AnyView table, int first, int count, int width) {
  return table.slice(static_cast<std::size_t>(first) * width,
                     static_cast<std::size_t>(count) * width);
}

void sum_rows(ConstMatrix matrix, float* sums) {
  std::fill_n(sums, matrix.columns, 0.0F);
  for (int row = 0; row < matrix.rows; ++row) add(matrix.row(row), sums);
}

}  // namespace

// A unit's parameters are declared by name and whole shape. The handle is all that a layer keeps.
Linear::Linear(const meshard::Unit& unit, const std::string& name, int inputs, int outputs,
               const std::vector<meshard::Cut>& input_cuts,
               const std::vector<meshard::Cut>& output_cuts)
    : weight_(unit.add(name + ".weight", {inputs, outputs}, {.split = {input_cuts, output_cuts}})),
      bias_(
          unit.add(name + ".bias", {outputs}, {.split = {output_cuts}, .precision = kUnquantized})),
      cuts_inputs_(!input_cuts.empty()),
      cuts_outputs_(!output_cuts.empty()) {}

// Inside a pass, value() is the whole parameter, or this rank's part of one that is split.
void Linear::forward(const Work& work, ConstMatrix in, Matrix out) const {
  const float* weight = work.weights.read(work.pass.value(weight_));
  const float* bias = work.biases.read(work.pass.value(bias_));
  // With some of the inputs, a rank has a term of the output. Only one term has the bias.
  const bool has_bias = !cuts_inputs_ || work.tp.rank() == 0;
  for (int token = 0; has_bias && token < out.rows; ++token) {
    std::copy_n(bias, out.columns, out.row(token).begin());
  }
  multiply(in, {weight, in.columns, out.columns}, out, {.old_scale = has_bias ? 1.0F : 0.0F});
  if (cuts_inputs_) work.tp.sum(out);
}

// Gradients are written where the reduction will read them. These two are written whole, so they
// need no zeroing first.
void Linear::backward(const Work& work, ConstMatrix in, ConstMatrix d_out, Matrix d_in) const {
  const float* weight = work.weights.read(work.pass.value(weight_));
  multiply(d_out, {weight, in.columns, d_out.columns}, d_in, {.transpose_right = true});
  if (cuts_outputs_) work.tp.sum(d_in);
  work.weights.write(work.pass.grad_to_overwrite(weight_), [&](float* d_weight) {
    multiply(in, d_out, {d_weight, in.columns, d_out.columns}, {.transpose_left = true});
  });
  work.biases.write(work.pass.grad_to_overwrite(bias_),
                    [&](float* d_bias) { sum_rows(d_out, d_bias); });
}

LayerNorm::LayerNorm(const meshard::Unit& unit, const std::string& name, int tokens, int width,
                     float epsilon)
    : weight_(unit.add(name + ".weight", {width}, {.precision = kUnquantized})),
      bias_(unit.add(name + ".bias", {width}, {.precision = kUnquantized})),
      epsilon_(epsilon),
      normalized_(tokens, width),
      inverse_deviations_(tokens) {}

void LayerNorm::forward(const Work& work, ConstMatrix in, Matrix out) {
  const float* weight = work.weights.read(work.pass.value(weight_));
  const float* bias = work.biases.read(work.pass.value(bias_));
  for (int token = 0; token < in.rows; ++token) {
    const std::span<float> normalized = normalized_.row(token);
    inverse_deviations_[token] = normalize(in.row(token), epsilon_, normalized);
    const std::span<float> result = out.row(token);
    for (int i = 0; i < in.columns; ++i) result[i] = (normalized[i] * weight[i]) + bias[i];
  }
}

void LayerNorm::backward(const Work& work, ConstMatrix d_out, Matrix d_in) const {
  const float* weight = work.weights.read(work.pass.value(weight_));
  for (int token = 0; token < d_out.rows; ++token) {
    add_normalize_gradient(normalized_.row(token), inverse_deviations_[token], d_out.row(token),
                           weight, d_in.row(token));
  }
  work.weights.update(work.pass.grad(weight_), [&](float* d_weight) {
    for (int token = 0; token < d_out.rows; ++token) {
      const std::span<const float> normalized = normalized_.row(token);
      const std::span<const float> d_row = d_out.row(token);
      for (int i = 0; i < d_out.columns; ++i) d_weight[i] += d_row[i] * normalized[i];
    }
  });
  work.biases.write(work.pass.grad_to_overwrite(bias_),
                    [&](float* d_bias) { sum_rows(d_out, d_bias); });
}

Embedding::Embedding(const meshard::Unit& unit, int vocabulary, int positions, int width,
                     BatchShape shape)
    : tokens_(unit.add("wte.weight", {vocabulary, width})),
      positions_(unit.add("wpe.weight", {positions, width})),
      seq_(shape.seq),
      by_word_(shape.tokens()) {}

void Embedding::forward(const Work& work, const Batch& batch, Matrix out) const {
  const meshard::ConstView tokens = work.pass.value(tokens_);
  const meshard::ConstView positions = work.pass.value(positions_);
  for (int token = 0; token < out.rows; ++token) {
    const std::span<float> row = out.row(token);
    std::copy_n(work.weights.read(rows_of(tokens, batch.inputs[token], 1, out.columns)), row.size(),
                row.begin());
    add({work.weights.read(rows_of(positions, token % seq_, 1, out.columns)), row.size()},
        row.data());
  }
}

// grad() starts as zero and is added to. For a tied table, it already holds the head's part.
// All of a row's terms are added at once: rounding to 16 bits after each would lose the later ones.
void Embedding::backward(const Work& work, const Batch& batch, ConstMatrix d_out) {
  const int width = d_out.columns;
  work.weights.update(rows_of(work.pass.grad(positions_), 0, seq_, width), [&](float* d_rows) {
    for (int first = 0; first < d_out.rows; first += seq_) {
      add(d_out.block(first, seq_, 0, width), {d_rows, seq_, width});
    }
  });

  const meshard::View d_tokens = work.pass.grad(tokens_);
  for (int token = 0; token < d_out.rows; ++token) by_word_[token] = {batch.inputs[token], token};
  std::sort(by_word_.begin(), by_word_.end());
  for (auto use = by_word_.begin(); use != by_word_.end();) {
    const int word = use->first;
    work.weights.update(rows_of(d_tokens, word, 1, width), [&](float* d_row) {
      for (; use != by_word_.end() && use->first == word; ++use) add(d_out.row(use->second), d_row);
    });
  }
}

void Unembedding::forward(const Work& work, ConstMatrix in, Matrix logits) const {
  const meshard::ConstView table = work.pass.value(table_);
  for (int word = 0; word < logits.rows; word += kWordsPerBlock) {
    const int words = std::min(kWordsPerBlock, logits.rows - word);
    const float* block = work.weights.read(rows_of(table, word, words, in.columns));
    multiply({block, words, in.columns}, in, logits.block(word, words, 0, in.rows),
             {.transpose_right = true});
  }
}

void Unembedding::backward(const Work& work, ConstMatrix in, ConstMatrix d_logits,
                           Matrix d_in) const {
  const meshard::ConstView table = work.pass.value(table_);
  const meshard::View d_table = work.pass.grad_to_overwrite(table_);
  for (int word = 0; word < d_logits.rows; word += kWordsPerBlock) {
    const int words = std::min(kWordsPerBlock, d_logits.rows - word);
    const ConstMatrix d_scores = d_logits.block(word, words, 0, in.rows);
    const float* block = work.weights.read(rows_of(table, word, words, in.columns));
    multiply(d_scores, {block, words, in.columns}, d_in,
             {.transpose_left = true, .old_scale = word > 0 ? 1.0F : 0.0F});
    work.weights.write(rows_of(d_table, word, words, in.columns), [&](float* d_block) {
      multiply(d_scores, in, {d_block, words, in.columns});
    });
  }
}

}  // namespace gpt2
