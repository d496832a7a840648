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

extern MPI_Comm member_comm;
extern ms::Context context;
extern ms::Mesh mesh;
extern ms::Group dp, row;
extern ms::Stream side;
extern ms::DistTensor rows, columns, density, velocity;
extern ms::Shape shape;
extern ms::Layout layout;
extern ms::Fsdp model, encoder, decoder, stage;
extern ms::Param bias;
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
void backward(double loss);
void update(ms::View weights, ms::View grads);

}  // namespace manual
