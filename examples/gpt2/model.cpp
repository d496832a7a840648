// GPT-2 as FSDP units. A unit is a set of parameters that meshard gathers together for a pass, and
// whose gradients it reduces together: here the embeddings, each block, and the head.

#include "model.hpp"

#include <algorithm>
#include <cmath>
#include <string>

namespace gpt2 {
namespace {

// The head scores tokens against the embeddings' own table. Such a tied parameter has one owner,
// and other units declare that they use it.
meshard::Param head_table(const meshard::Unit& head, const Embedding& embedding,
                          const Config& config) {
  if (!config.tied_head) return head.add("lm_head.weight", {config.vocabulary, config.width});
  head.uses(embedding.token_table(), "lm_head.weight");
  return embedding.token_table();
}

float attention_scale(const Config& config, int layer) {
  const int head_width = config.width / config.heads;
  const float scale = config.scale_attention ? 1 / std::sqrt(static_cast<float>(head_width)) : 1;
  return config.scale_attention_by_layer ? scale / static_cast<float>(layer + 1) : scale;
}

}  // namespace

// Units are added in the order of forward, which is the order that meshard prefetches in.
Model::Model(meshard::Fsdp& fsdp, const meshard::Mesh& mesh, const Config& config, BatchShape shape)
    : tp_(mesh),
      embedding_unit_(fsdp.add_unit("embedding", {.prefix = "transformer."})),
      embedding_(embedding_unit_, config.vocabulary, config.positions, config.width, shape),
      layers_(add_layers(fsdp, config, shape)),
      head_unit_(fsdp.add_unit("head", {.prefix = ""})),
      final_norm_(head_unit_, "transformer.ln_f", shape.tokens(), config.width,
                  config.norm_epsilon),
      unembedding_(head_table(head_unit_, embedding_, config)),
      loss_(shape.tokens()),
      stream_(shape.tokens(), config.width),
      head_input_(shape.tokens(), config.width),
      logits_(config.vocabulary, shape.tokens()),
      scratch_(config, shape.tokens(), layers_.empty() ? 0 : layers_[0].block.hidden()) {}

std::vector<Model::Layer> Model::add_layers(meshard::Fsdp& fsdp, const Config& config,
                                            BatchShape shape) const {
  std::vector<Layer> layers;
  for (int layer = 0; layer < config.layers; ++layer) {
    // A unit's name is the prefix of its parameters' names, as in "transformer.h.0.ln_1.bias".
    const meshard::Unit unit = fsdp.add_unit("transformer.h." + std::to_string(layer));
    layers.push_back({.unit = unit, .block = Block(unit, config, shape, layer, tp_)});
  }
  return layers;
}

// A unit's parameters are whole only inside the function that its pass calls.
double Model::forward(const Batch& batch) {
  embedding_unit_.forward(
      [&](const meshard::Pass& pass) { embedding_.forward(work(pass), batch, stream_); });
  for (Layer& layer : layers_) {
    layer.unit.forward(
        [&](const meshard::Pass& pass) { layer.block.forward(work(pass), stream_, scratch_); });
  }
  head_unit_.forward([&](const meshard::Pass& pass) {
    final_norm_.forward(work(pass), stream_, head_input_);
    unembedding_.forward(work(pass), head_input_, logits_);
  });
  return loss_.evaluate(logits_, batch.targets);
}

// meshard has no autograd: the application runs the units backwards, and writes the gradients.
// They are for this rank's mean loss, so their average over the ranks is for the whole batch's.
void Model::backward(const Batch& batch, double scale) {
  for (int word = 0; scale != 1 && word < logits_.rows; ++word) {
    for (float& slope : logits_.row(word)) slope *= static_cast<float>(scale);
  }
  const ConstMatrix d_logits = logits_;
  const Matrix d_stream = stream_;
  std::fill_n(d_stream.data, static_cast<std::size_t>(d_stream.rows) * d_stream.columns, 0.0F);

  head_unit_.backward([&](const meshard::Pass& pass) {
    unembedding_.backward(work(pass), head_input_, d_logits, scratch_.narrow);
    final_norm_.backward(work(pass), scratch_.narrow, d_stream);
  });
  for (auto layer = layers_.rbegin(); layer != layers_.rend(); ++layer) {
    layer->unit.backward(
        [&](const meshard::Pass& pass) { layer->block.backward(work(pass), d_stream, scratch_); });
  }
  embedding_unit_.backward(
      [&](const meshard::Pass& pass) { embedding_.backward(work(pass), batch, d_stream); });
}

BlockScratch::BlockScratch(const Config& config, int tokens, int hidden)
    : narrow(tokens, config.width), d_qkv(tokens, 3 * config.width), d_hidden(tokens, hidden) {}

// The MLP is cut by columns and then by rows, so its ranks add up once in each direction.
Block::Block(const meshard::Unit& unit, const Config& config, BatchShape shape, int layer,
             const TensorParallel& tp)
    : attention_norm_(unit, "ln_1", shape.tokens(), config.width, config.norm_epsilon),
      to_qkv_(unit, "attn.c_attn", config.width, 3 * config.width),
      attention_(shape, config.heads, attention_scale(config, layer)),
      from_attention_(unit, "attn.c_proj", config.width, config.width),
      mlp_norm_(unit, "ln_2", shape.tokens(), config.width, config.norm_epsilon),
      to_hidden_(unit, "mlp.c_fc", config.width, config.hidden, {}, tp.cut()),
      from_hidden_(unit, "mlp.c_proj", config.hidden, config.width, tp.cut(), {}),
      attention_input_(shape.tokens(), config.width),
      qkv_(shape.tokens(), 3 * config.width),
      attended_(shape.tokens(), config.width),
      mlp_input_(shape.tokens(), config.width),
      hidden_(shape.tokens(), to_hidden_.outputs()),
      slopes_(shape.tokens(), to_hidden_.outputs()) {}

void Block::forward(const Work& work, Matrix stream, BlockScratch& scratch) {
  attention_norm_.forward(work, stream, attention_input_);
  to_qkv_.forward(work, attention_input_, qkv_);
  attention_.forward(qkv_, attended_);
  from_attention_.forward(work, attended_, scratch.narrow);
  add(scratch.narrow, stream);

  mlp_norm_.forward(work, stream, mlp_input_);
  to_hidden_.forward(work, mlp_input_, hidden_);
  gelu(hidden_, slopes_);
  from_hidden_.forward(work, hidden_, scratch.narrow);
  add(scratch.narrow, stream);
}

void Block::backward(const Work& work, Matrix d_stream, BlockScratch& scratch) {
  from_hidden_.backward(work, hidden_, d_stream, scratch.d_hidden);
  gelu_backward(slopes_, scratch.d_hidden);
  to_hidden_.backward(work, mlp_input_, scratch.d_hidden, scratch.narrow);
  mlp_norm_.backward(work, scratch.narrow, d_stream);

  from_attention_.backward(work, attended_, d_stream, scratch.narrow);
  attention_.backward(qkv_, scratch.narrow, scratch.d_qkv);
  to_qkv_.backward(work, attention_input_, scratch.d_qkv, scratch.narrow);
  attention_norm_.backward(work, scratch.narrow, d_stream);
}

}  // namespace gpt2
