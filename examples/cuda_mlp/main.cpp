// Trains a small network to give back its input: FSDP in bf16, on the program's own CUDA stream,
// with cuBLAS. Start one rank for each GPU:
//   mpirun -np 8 --bind-to none build/bin/meshard-cuda-mlp

#include <cublas_v2.h>

#include <meshard/cuda.hpp>
#include <meshard/meshard.hpp>

#include <cstdio>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "relu.hpp"

namespace ms = meshard;

namespace {

using Bf16 = __nv_bfloat16;

constexpr int kLayers = 3;
constexpr int kWidth = 64;
constexpr int kBatch = 32;  // For each rank.
constexpr int kCount = kWidth * kBatch;
constexpr int kSteps = 100;

/// CUDA and cuBLAS both give 0 for success.
void check(int status, const std::string& call) {
  if (status != 0) throw std::runtime_error(call + " failed with status " + std::to_string(status));
}

struct Product {
  cublasOperation_t left = CUBLAS_OP_N;
  cublasOperation_t right = CUBLAS_OP_N;
  int columns = kBatch;
  int depth = kWidth;
  float old_share = 0;
};

/// out = left x right + old_share x out. All matrices have kWidth rows, and are column-major.
void multiply(cublasHandle_t blas, ms::ConstView left, ms::ConstView right, ms::View out,
              Product product = {}) {
  const float one = 1;
  check(
      cublasGemmEx(blas, product.left, product.right, kWidth, product.columns, product.depth, &one,
                   ms::cuda::data<Bf16>(left), CUDA_R_16BF, kWidth, ms::cuda::data<Bf16>(right),
                   CUDA_R_16BF, kWidth, &product.old_share, ms::cuda::data<Bf16>(out), CUDA_R_16BF,
                   kWidth, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
      "cublasGemmEx");
}

/// Values from -range to range. `skip` lets a rank draw its piece of a longer run.
std::vector<float> uniform(std::size_t count, float range, unsigned seed, std::int64_t skip = 0) {
  std::mt19937 random(seed);
  random.discard(skip);
  std::vector<float> values(count);
  for (float& value : values) value = range * ((static_cast<float>(random()) * 0x1p-31F) - 1);
  return values;
}

/// Host memory works in the same calls. Reading it waits for the GPU, so a run does it seldom.
double mean_square(const ms::Group& group, ms::ConstView errors, const ms::Stream& stream) {
  std::vector<ms::BFloat16> copy(errors.count());
  std::vector<double> values(errors.count());
  ms::cast(errors, copy, {.stream = stream});
  stream.synchronize();
  ms::cast(copy, values);
  double mean = 0;
  for (const double value : values) mean += value * value / kCount;
  group.all_reduce({&mean, 1}, {&mean, 1}, {.op = ms::Op::avg});
  return mean;
}

/// Nothing in a pass waits for the GPU: gathers and reductions run on the model's side streams, and
/// events order them against the program's.
struct Network {
  void forward() const {
    ms::cast(activations[0], activations[kLayers], {.stream = stream});
    for (int layer = 0; layer < kLayers; ++layer) {
      units[layer].forward([&](const ms::Pass& pass) {
        const bool last = layer == kLayers - 1;
        const ms::View out = activations[layer + 1];
        multiply(blas, pass.value(weights[layer]), activations[layer], out,
                 {.old_share = last ? -1.0F : 0.0F});
        if (!last) gate_with(out, out);
      });
    }
  }

  void backward() const {
    for (int layer = kLayers - 1; layer >= 0; --layer) {
      units[layer].backward([&](const ms::Pass& pass) {
        const ms::View d_out = layer == kLayers - 1 ? activations[kLayers] : gradients[layer + 1];
        multiply(blas, d_out, activations[layer], pass.grad_to_overwrite(weights[layer]),
                 {.right = CUBLAS_OP_T, .columns = kWidth, .depth = kBatch});
        if (layer == 0) return;
        multiply(blas, pass.value(weights[layer]), d_out, gradients[layer], {.left = CUBLAS_OP_T});
        gate_with(gradients[layer], activations[layer]);
      });
    }
  }

  void gate_with(ms::View values, ms::ConstView gates) const {
    check(gate(ms::cuda::native(stream), ms::cuda::data<Bf16>(values), ms::cuda::data<Bf16>(gates),
               kCount),
          "gate");
  }

  ms::Stream stream;
  cublasHandle_t blas;
  std::vector<ms::Unit> units{};
  std::vector<ms::Param> weights{};
  /// Layer l reads activations[l]. The last of them holds the errors, which are also a gradient.
  std::vector<ms::Buffer> activations = std::vector<ms::Buffer>(kLayers + 1);
  std::vector<ms::Buffer> gradients = std::vector<ms::Buffer>(kLayers);
};

void train(const ms::Context& context, cudaStream_t own_stream, cublasHandle_t blas) {
  Network network{.stream = ms::cuda::wrap(context, own_stream, "compute"), .blas = blas};
  ms::Fsdp model(ms::Mesh(context, {{"dp", ms::kRest}}),
                 {.precision = {.param = ms::DType::bf16}, .stream = network.stream});
  for (int layer = 0; layer < kLayers; ++layer) {
    network.units.push_back(model.add_unit("layer" + std::to_string(layer)));
    network.weights.push_back(network.units.back().add("weight", {kWidth, kWidth}));
  }
  model.build();
  ms::AdamW optimizer(model, {.learning_rate = 1e-2});
  for (ms::Buffer& each : network.activations) each = context.allocate(kCount, ms::DType::bf16);
  for (ms::Buffer& each : network.gradients) each = context.allocate(kCount, ms::DType::bf16);

  for (int layer = 0; layer < kLayers; ++layer) {
    const ms::Param& weight = network.weights[layer];
    const std::vector values = uniform(weight.shard().count(), 0.2F, layer, weight.shard_offset());
    ms::cast(values, weight.shard());
  }
  const std::vector batch = uniform(kCount, 1, kLayers + context.rank());
  std::vector<ms::BFloat16> rounded(kCount);
  ms::cast(batch, rounded);
  ms::cast(rounded, network.activations[0]);

  std::vector<double> losses;
  for (int step = 1; step <= kSteps; ++step) {
    network.forward();
    network.backward();
    model.finish_backward();
    const ms::GradNorm norm = model.clip_grad_norm(1.0);
    optimizer.step();

    if (step != 1 && step % 20 != 0) continue;
    losses.push_back(mean_square(context.world(), network.activations[kLayers], network.stream));
    if (context.rank() == 0) {
      std::printf("step %d loss %.6f grad_norm %.6f\n", step, losses.back(), norm.get());
    }
  }
  if (!(losses.back() < losses.front() / 2)) throw std::runtime_error("the loss did not fall");
}

// The context has made this rank's GPU the current one.
void start(const ms::Context& context) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  cublasHandle_t blas = nullptr;
  check(cublasCreate(&blas), "cublasCreate");
  check(cublasSetStream(blas, stream), "cublasSetStream");
  // An error ends the job, and skips the rest: cublasDestroy would wait for a stuck GPU.
  train(context, stream, blas);
  check(cublasDestroy(blas), "cublasDestroy");
  check(cudaStreamDestroy(stream), "cudaStreamDestroy");
}

}  // namespace

int main(int argc, char** argv) { return ms::run(argc, argv, start, {.device = ms::Device::cuda}); }
