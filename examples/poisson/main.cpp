// Solves Poisson's equation in a cube whose walls are held at 0, by conjugate gradients. The dot
// products are exact, so it prints the same digits on any number of ranks, also after a restart.
//
//   mpirun -np 8 meshard-poisson --cells 100 --steps 50 --save run
//   mpirun -np 5 meshard-poisson --cells 100 --steps 100 --resume run

#include <CLI/CLI.hpp>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <meshard/meshard.hpp>
#include <stdexcept>
#include <string>
#include <utility>

namespace ms = meshard;

namespace {

struct Options {
  std::int64_t cells = 64;
  std::int64_t steps = 100;
  std::string save;
  std::string resume;
};

template <class Body>
void for_each_cell(const ms::Cells<double, 3>& cells, Body body) {
  for (std::int64_t i = cells.begin[0]; i < cells.end[0]; ++i) {
    for (std::int64_t j = cells.begin[1]; j < cells.end[1]; ++j) {
      for (std::int64_t k = cells.begin[2]; k < cells.end[2]; ++k) body(i, j, k);
    }
  }
}

void solve(const ms::Context& context, const Options& options) {
  const ms::Shape shape(3, options.cells);
  const ms::Mesh mesh(context, ms::choose_grid({{"x"}, {"y"}, {"z"}}, shape, context.size()));
  const ms::Layout layout = ms::Layout::balanced({"x", "y", "z"});
  const ms::DistTensor solution(mesh, shape, ms::DType::f64, layout);
  const ms::DistTensor residual(mesh, shape, ms::DType::f64, layout);
  const ms::DistTensor product(mesh, shape, ms::DType::f64, layout);
  // Its ghost cells outside the cube stay 0, which is the boundary condition.
  const ms::DistTensor direction(mesh, shape, ms::DType::f64, layout, {.ghosts = {.width = {1}}});

  std::int64_t step = 0;
  ms::StateDict state(context.world());
  state.add("cg", "solution", solution);
  state.add("cg", "residual", residual);
  state.add("cg", "direction", direction);
  state.add_value("cg", "step", step);
  if (options.resume.empty()) {
    residual.fill_uniform(/*seed=*/1);  // The right-hand side.
    direction.copy_from(residual);
  } else if (!ms::Series(options.resume).resume(state)) {
    throw std::runtime_error(options.resume + " has no step to resume from");
  }

  const auto u = solution.cells<double, 3>();
  const auto r = residual.cells<double, 3>();
  const auto p = direction.cells<double, 3>();
  const auto q = product.cells<double, 3>();
  for (double squared = residual.dot(residual); step < options.steps && squared > 0;) {
    direction.fill_ghosts();
    for_each_cell(p, [&](auto i, auto j, auto k) {
      q(i, j, k) = (6 * p(i, j, k)) - p(i - 1, j, k) - p(i + 1, j, k) - p(i, j - 1, k) -
                   p(i, j + 1, k) - p(i, j, k - 1) - p(i, j, k + 1);
    });
    const double alpha = squared / direction.dot(product);
    if (!std::isfinite(alpha)) break;  // The residual is so small that its square underflows.
    for_each_cell(p, [&](auto i, auto j, auto k) {
      u(i, j, k) += alpha * p(i, j, k);
      r(i, j, k) -= alpha * q(i, j, k);
    });
    const double before = std::exchange(squared, residual.dot(residual));
    const double beta = squared / before;
    for_each_cell(p,
                  [&](auto i, auto j, auto k) { p(i, j, k) = r(i, j, k) + (beta * p(i, j, k)); });
    ++step;
    if (context.rank() == 0)
      std::printf("step %" PRId64 " residual %.16e\n", step, std::sqrt(squared));
  }
  if (!options.save.empty()) ms::Series(options.save).save(state, step);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): ms::run catches what its body throws.
int main(int argc, char** argv) {
  return ms::run(argc, argv, [&](const ms::Context& context) {
    Options options;
    CLI::App app("Solves Poisson's equation in a cube, by conjugate gradients.", "meshard-poisson");
    app.add_option("--cells", options.cells, "The cells on a side [64]")
        ->check(CLI::Range(1, 1 << 17));
    app.add_option("--steps", options.steps, "The last step [100]")->check(CLI::Range(0, 1 << 30));
    app.add_option("--save", options.save, "Save the last step into this series");
    app.add_option("--resume", options.resume, "Go on from the newest step of this series");
    try {
      app.parse(argc, argv);
    } catch (const CLI::CallForHelp&) {
      if (context.rank() == 0) std::fputs(app.help().c_str(), stdout);
      return;
    }
    solve(context, options);
  });
}
