#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "meshard/optimizer.hpp"

namespace meshard {

/// output = alpha x left x right + beta x output, as BLAS's gemm computes it. The three are dense,
/// row-major and apart, have one dtype, and lie on the model's device.
struct MatrixProduct {
  ConstView left;   ///< [rows, depth], or [depth, rows] if it is transposed.
  ConstView right;  ///< [depth, columns], or [columns, depth] if it is transposed.
  View output;      ///< [rows, columns]. With a beta of 0, it may hold anything.
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t depth = 0;
  bool transposes_left = false;
  bool transposes_right = false;
  float alpha = 1;
  float beta = 0;
};

/// How the application multiplies matrices for Muon.
struct MatrixMultiplier {
  /// On a GPU, it enqueues the product on the model's stream. It must not communicate.
  std::function<void(const MatrixProduct&)> multiply;

  /// Of the products, and of what the ranks exchange: f32, or bf16 as in PyTorch. In bf16, a last
  /// bit of a gradient can move an update by a percent, so results depend more on the mesh.
  DType dtype = DType::f32;
};

/// What multiplies the learning rate of a matrix of r rows and c columns.
enum class MuonScaling : std::uint8_t {
  original,         ///< sqrt(max(1, r / c))
  match_rms_adamw,  ///< 0.2 sqrt(max(r, c)), so that AdamW's learning rate and decay carry over.
};

/// The defaults and the formulas are those of torch.optim.Muon.
struct MuonOptions {
  double learning_rate = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  MuonScaling scaling = MuonScaling::original;
  int iterations = 5;  ///< Of Newton and Schulz's method.
  std::array<double, 3> coefficients = {3.4445, -4.7750, 2.0315};
  double epsilon = 1e-7;
  double rate_factor = 1;           ///< As in AdamWOptions.
  bool stochastic_rounding = true;  ///< As in AdamWOptions.
};

/// Updates each matrix along its momentum, made nearly orthogonal. That needs the whole matrix, so
/// each has one owner among the model's ranks. A step sends the pieces to their owners in one
/// exchange, and the results back in another. It has the same calls as AdamW.
class MESHARD_API Muon final : public Optimizer {
 public:
  /// Collective. Each parameter is a matrix, or a stack of them such as [experts, rows, columns].
  /// Give embeddings, the head and all vectors to an AdamW.
  Muon(const std::vector<Param>& params, const MatrixMultiplier& multiplier,
       const MuonOptions& options = {});

  [[nodiscard]] MuonOptions options(const Param& param) const;
  void edit_options(const Param& param, const std::function<void(MuonOptions&)>& edit);
};

}  // namespace meshard
