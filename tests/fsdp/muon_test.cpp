#include <cmath>
#include <numeric>

#include "checkpoint/helpers.hpp"
#include "fsdp/helpers.hpp"
#include "fsdp/products.hpp"
#include "support/errors.hpp"

namespace meshard::test {
namespace {

using Grid = std::vector<std::vector<double>>;

Grid transposed(const Grid& matrix) {
  Grid result(matrix[0].size(), std::vector<double>(matrix.size()));
  for (std::size_t row = 0; row < matrix.size(); ++row) {
    for (std::size_t column = 0; column < result.size(); ++column)
      result[column][row] = matrix[row][column];
  }
  return result;
}

/// alpha x left x right + beta x right
Grid blended(double alpha, const Grid& left, const Grid& right, double beta) {
  Grid result(left.size(), std::vector<double>(right[0].size()));
  for (std::size_t row = 0; row < left.size(); ++row) {
    for (std::size_t column = 0; column < right[0].size(); ++column) {
      for (std::size_t inner = 0; inner < right.size(); ++inner)
        result[row][column] += alpha * left[row][inner] * right[inner][column];
      if (beta != 0) result[row][column] += beta * right[row][column];
    }
  }
  return result;
}

/// One process's Muon, in f64, with a tall matrix transposed as in PyTorch.
struct PlainMuon {
  void step(const Shape& shape, const std::vector<double>& grad, const MuonOptions& options) {
    const auto rows = static_cast<std::size_t>(shape[shape.size() - 2]);
    const auto columns = static_cast<std::size_t>(shape.back());
    momentum.resize(value.size());
    for (std::size_t first = 0; first < value.size(); first += rows * columns) {
      Grid x(rows, std::vector<double>(columns));
      double squares = 0;
      for (std::size_t index = 0; index < rows * columns; ++index) {
        double& mean = momentum[first + index];
        mean = std::lerp(grad[first + index], mean, options.momentum);
        const double direction =
            options.nesterov ? std::lerp(grad[first + index], mean, options.momentum) : mean;
        x[index / columns][index % columns] = direction;
        squares += direction * direction;
      }
      x = orthogonal(rows > columns ? transposed(x) : x, std::sqrt(squares), options);
      if (rows > columns) x = transposed(x);
      const double scale =
          options.scaling == MuonScaling::original
              ? std::sqrt(std::max(1.0, static_cast<double>(rows) / static_cast<double>(columns)))
              : 0.2 * std::sqrt(std::max(rows, columns));
      for (std::size_t index = 0; index < rows * columns; ++index) {
        value[first + index] *= 1 - (options.learning_rate * options.weight_decay);
        value[first + index] -= options.learning_rate * scale * x[index / columns][index % columns];
      }
    }
  }

  static Grid orthogonal(Grid x, double norm, const MuonOptions& options) {
    for (std::vector<double>& row : x) {
      for (double& each : row) each /= std::max(norm, options.epsilon);
    }
    const auto [a, b, c] = options.coefficients;
    for (int iteration = 0; iteration < options.iterations; ++iteration) {
      const Grid gram = blended(1, x, transposed(x), 0);
      x = blended(1, blended(c, gram, gram, b), x, a);
    }
    return x;
  }

  std::vector<double> value;
  std::vector<double> momentum{};
};

/// Matrices that are wide, tall, split, stacked and unsharded, on a mesh with "tp" and perhaps
/// "rep".
struct Matrices {
  Matrices(const Mesh& mesh, FsdpOptions options, DType dtype = DType::f32)
      : model(mesh, with_roles(std::move(options))),
        dense(model.add_unit("dense")),
        whole(model.add_unit("whole", {.sharded = false})) {
    params = {dense.add("wide", {5, 14}, {.split = {{}, {"tp"}}}),
              dense.add("tall", {13, 6}, {.split = {{"tp"}, {}}}),
              dense.add("square", {9, 9}),
              dense.add("experts", {3, 4, 7}, {.split = {{"tp"}, {}, {}}}),
              dense.add("empty", {0, 4}),
              whole.add("router", {2, 6})};
    model.build();
    for (const Param& param : params) {
      plain.push_back({ramp(param, -0.5, 0x1p-6)});
      set_value(param, plain.back().value);
    }
    const auto multiply = [this](const MatrixProduct& product) {
      ++products;
      multiply_plainly(product);
    };
    muon = std::make_unique<Muon>(params, MatrixMultiplier{multiply, dtype},
                                  MuonOptions{.learning_rate = 0.1});
    muon->edit_options(params[1], [](MuonOptions& own) { own.nesterov = false; });
    muon->edit_options(params[2], [](MuonOptions& own) {
      own.scaling = MuonScaling::match_rms_adamw;
      own.iterations = 3;
    });
  }

  static FsdpOptions with_roles(FsdpOptions options) {
    options.replicate = {"rep"};
    return options;
  }

  /// All ranks write the same small whole numbers, so that their mean is exact.
  void backward(int seed) {
    std::mt19937 random(seed);
    grads.clear();
    for (const Param& param : params) {
      grads.emplace_back(element_count(param.shape()));
      for (double& each : grads.back()) each = static_cast<double>(random() % 17) - 8;
      if (!param.trainable()) continue;
      (param == params.back() ? whole : dense).backward([&](const Pass& pass) {
        write(elements_in(param.shape(), {param.box()}, grads.back()), pass.grad(param));
      });
    }
    model.finish_backward();
  }

  void step(int seed) {
    backward(seed);
    muon->step();
    for (std::size_t index = 0; index < params.size(); ++index) {
      if (params[index].trainable())
        plain[index].step(params[index].shape(), grads[index], muon->options(params[index]));
    }
  }

  void expect_plain_values(double tolerance) const {
    for (std::size_t index = 0; index < params.size(); ++index) {
      const std::vector<double> expected = piece_of(params[index], plain[index].value);
      const std::vector<double> piece = read(params[index].shard());
      for (std::size_t at = 0; at < piece.size(); ++at)
        ASSERT_NEAR(piece[at], expected[at], tolerance) << params[index].name() << " at " << at;
    }
  }

  void expect_bits_of(const Matrices& alone) const {
    for (std::size_t index = 0; index < params.size(); ++index)
      EXPECT_TRUE(
          holds(params[index].shard(), piece_of(params[index], read(alone.params[index].shard()))))
          << params[index].name();
  }

  Fsdp model;
  Unit dense;
  Unit whole;
  std::vector<Param> params;
  std::vector<PlainMuon> plain;
  std::vector<std::vector<double>> grads;
  std::unique_ptr<Muon> muon;
  int products = 0;
};

class MuonSteps : public WithContext {
 protected:
  MuonSteps() : WithContext({.timeout = kTimeout, .pretend_nodes = {0, 0, 1, 1, 1, 2}}) {}

  [[nodiscard]] Mesh mesh_of(int replicas, int tp) const {
    replicas = std::gcd(size, replicas);
    return {context, {{"tp", std::gcd(size / replicas, tp)}, {"rep", replicas}, {"dp", kRest}}};
  }

  [[nodiscard]] Mesh own_mesh() const {
    return Mesh(context, {{"ranks", kRest}, {"tp", 1}, {"rep", 1}, {"dp", 1}})
        .submesh({"tp", "rep", "dp"});
  }
};

TEST_F(MuonSteps, MatchOneProcessAndHaveItsBitsOnAnyMesh) {
  for (const auto& [dtype, stored] :
       {std::pair{DType::f32, DType::f32}, {DType::bf16, DType::bf16}}) {
    const Precision precision = {.param = DType::f32, .stored = stored};
    Matrices alone(own_mesh(), {.precision = precision}, dtype);
    for (const int seed : {1, 2}) alone.step(seed);
    alone.expect_plain_values(dtype == DType::f32 ? 2e-6 : 0.03);
    for (const auto& [replicas, tp] : {std::pair{1, 2}, {2, 3}}) {
      Matrices spread(mesh_of(replicas, tp), {.precision = precision, .offload = replicas == 2},
                      dtype);
      for (const int seed : {1, 2}) spread.step(seed);
      spread.expect_bits_of(alone);
      // Each matrix has one owner in the whole mesh.
      world.all_reduce({&spread.products, 1}, {&spread.products, 1});
      EXPECT_EQ(spread.products, alone.products);
    }
  }
}

TEST_F(MuonSteps, FollowFreezingAndResumeOnAnotherMesh) {
  const SharedFolder folder;
  const auto state_of = [&](Matrices& matrices) {
    StateDict state(world);
    state.add("model", matrices.model);
    state.add("optimizer", *matrices.muon);
    return state;
  };
  Matrices first(mesh_of(1, 1), {});
  first.params[0].set_trainable(false);
  first.step(1);
  first.params[0].set_trainable(true);
  first.step(2);
  save(state_of(first), folder / "muon");

  Matrices second(mesh_of(3, 2), {});
  load(state_of(second), folder / "muon");
  second.plain = first.plain;
  second.step(3);
  second.expect_plain_values(3e-6);
}

TEST_F(MuonSteps, LeaveWeightsAloneWithoutAFiniteGradient) {
  Matrices matrices(mesh_of(1, 1), {});
  matrices.muon->step();
  matrices.whole.backward([&](const Pass& pass) {
    write(ramp(matrices.params[5], kInfinity, 0), pass.grad(matrices.params[5]));
  });
  matrices.model.finish_backward();
  EXPECT_TRUE(fails(ErrorCode::not_finite, {"\"whole.router\""}, [&] {
    matrices.muon->step();
    std::ignore = matrices.model.clip_grad_norm(1).get();
  }));
  matrices.model.zero_grad();
  matrices.expect_plain_values(0);
  matrices.step(1);
  matrices.expect_plain_values(2e-6);
}

TEST_F(MuonSteps, RefuseWhatIsNoMatrixAndBadOptions) {
  Fsdp model(flat_mesh(context));
  const Unit unit = model.add_unit("u");
  const Param bias = unit.add("bias", {4});
  const Param w = unit.add("w", {4, 4});
  model.build();
  EXPECT_TRUE(refused({"\"u.bias\" of shape [4]", "give it to an AdamW"},
                      [&] { Muon({w, bias}, {multiply_plainly}); }));
  EXPECT_TRUE(refused({"a function that multiplies"}, [&] { Muon({w}, {}); }));
  EXPECT_TRUE(refused({"in f16, but must be in f32 or bf16"},
                      [&] { Muon({w}, {multiply_plainly, DType::f16}); }));
  Muon failing({w},
               {[](const MatrixProduct& /*product*/) { throw Error(ErrorCode::cuda, "no BLAS"); }});
  if (size == 1) {
    EXPECT_TRUE(fails(ErrorCode::cuda, {"no BLAS"}, [&] { failing.step(); }));
    EXPECT_TRUE(
        fails(ErrorCode::misuse, {"an earlier step threw", "resume"}, [&] { failing.step(); }));
  }
  EXPECT_TRUE(refused({"momentum is 1"}, [&] { Muon({w}, {multiply_plainly}, {.momentum = 1}); }));
  EXPECT_TRUE(refused({"epsilon is 0"}, [&] { Muon({w}, {multiply_plainly}, {.epsilon = 0}); }));
}

}  // namespace
}  // namespace meshard::test
