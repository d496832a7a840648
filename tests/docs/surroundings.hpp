#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <meshard/meshard.hpp>

// What the manual's code takes as given.

struct CUstream_st;

namespace manual {

namespace ms = meshard;

struct Loader {
  ms::Bytes to_bytes();
  void restore(const ms::Bytes& saved);
};

struct Token {
  int expert;
};

extern MPI_Comm member_comm;
extern ms::Context context;
extern ms::Mesh mesh;
extern ms::Group dp, row;
extern ms::Stream side;
extern ms::DistTensor rows, columns, density, velocity;
extern ms::Shape shape;
extern ms::Layout layout;
extern ms::Fsdp model, encoder, decoder, stage;
extern ms::Unit block, shared, sparse;
extern ms::Param bias, w;
extern std::vector<ms::Param> matrices, other_params;
extern std::vector<Token> tokens;
extern std::vector<std::size_t> sent;
extern ms::AdamW adamw;
extern ms::StateDict state;
extern std::vector<float> x, cells, left_edge, right_edge, left_ghosts, right_ghosts;
extern std::int64_t nx, ny, step;
extern std::size_t count;
extern int r, n;
extern double loss;
extern std::string config;
extern Loader loader;
extern CUstream_st* my_stream;
extern ms::BFloat16* my_bf16_grads;

void compute_something_else();
void enqueue_passes();
void load_batch(std::int64_t step, const ms::Stream& stream);
void simulate(ms::Context& member);
void mlp(ms::ConstView weights);
void mlp_backward(ms::ConstView weights, ms::View grads);
void layer_3(const ms::Pass& pass);
void layer_7(const ms::Pass& pass);
void layer_3_backward(const ms::Pass& pass);
void layer_7_backward(const ms::Pass& pass);
void apply_experts(const ms::Pass& pass, std::vector<Token>& guests);
void gemm(const ms::MatrixProduct& product);
void backward(double loss);
void update(ms::View weights, ms::View grads);

}  // namespace manual
