#include "halo.hpp"

#include "../flags.hpp"
#include "../table.hpp"
#include "meshard/meshard.hpp"
#include "peers.hpp"

namespace meshard::bench {
namespace {

struct HaloOptions {
  std::vector<int> sides = {32, 64, 128, 256};
  std::string periodic = "cut";
  std::string buffers = "library";
  std::vector<std::string> compare;
  Race race;
  std::string json;

  [[nodiscard]] bool compares(std::string_view peer) const {
    return std::ranges::count(compare, peer) > 0;
  }
};

/// A cube that all contestants share. Each turn gives every cell a new value, as a solver's step
/// would.
class Cube {
 public:
  Cube(const Context& context, int side, int cut, const HaloOptions& options) {
    const Mesh mesh(context, {{"x", kRest}});
    std::vector<std::string> axes(3, "-");
    axes[cut] = "x";
    const Shape shape(3, side);
    const Layout layout = Layout::balanced(axes);
    const Shape part = box_of(mesh, shape, layout, context.rank()).shape;
    slab = {.side = side, .cut = cut};
    Ghosts ghosts{.width = {1}};
    for (int dim = 0; dim < 3; ++dim) {
      ghosts.periodic.push_back(options.periodic == "all" ||
                                (options.periodic == "cut" && dim == cut));
      slab.periodic.at(dim) = ghosts.periodic.back();
      slab.extent.at(dim) = static_cast<int>(part[dim]);
    }
    if (options.buffers == "library" || context.gpu())
      tensor = DistTensor(mesh, shape, DType::f64, layout, {.ghosts = ghosts});
    on_host_ = tensor;
    if (!tensor || context.gpu()) {
      memory_.resize(element_count({part[0] + 2, part[1] + 2, part[2] + 2}));
      on_host_ =
          DistTensor::wrap(mesh, shape, layout, {.data = memory_, .shape = part, .ghosts = ghosts});
    }
    if (!tensor) tensor = on_host_;
    cells_ = on_host_.cells<double, 3>();
    slab.cells = on_host_.storage_with_ghosts().as<double>().data();
  }

  void write() {
    ++turn_;
    for (std::int64_t i = cells_.begin[0]; i < cells_.end[0]; ++i) {
      for (std::int64_t j = cells_.begin[1]; j < cells_.end[1]; ++j) {
        double* const row = &cells_(i, j, cells_.begin[2]);
        const double first = value_at({i, j, cells_.begin[2]});
        for (int k = 0; k < slab.extent[2]; ++k) row[k] = first + k;
      }
    }
    if (tensor.device() != Device::host) cast(memory_, tensor.storage_with_ghosts());
  }

  std::uint64_t count_wrong() {
    if (tensor.device() != Device::host) cast(tensor.storage_with_ghosts(), memory_);
    std::uint64_t wrong = 0;
    for (int dim = 0; dim < 3; ++dim) {
      for (const std::int64_t layer : {cells_.begin[dim] - 1, cells_.end[dim]}) {
        if (slab.periodic.at(dim) || (layer >= 0 && layer < slab.side))
          wrong += count_wrong_in(dim, layer);
      }
    }
    return wrong;
  }

  Slab slab;
  DistTensor tensor;

 private:
  using Place = std::array<std::int64_t, 3>;

  [[nodiscard]] double value_at(Place place) const {
    std::int64_t index = turn_;
    for (const std::int64_t along : place)
      index = (index * slab.side) + ((along + slab.side) % slab.side);
    return static_cast<double>(index);
  }

  [[nodiscard]] std::uint64_t count_wrong_in(int dim, std::int64_t layer) const {
    const int outer = dim == 0 ? 1 : 0;
    const int inner = dim == 2 ? 1 : 2;
    std::uint64_t wrong = 0;
    Place at{};
    at.at(dim) = layer;
    for (at.at(outer) = cells_.begin[outer]; at.at(outer) < cells_.end[outer]; ++at.at(outer)) {
      for (at.at(inner) = cells_.begin[inner]; at.at(inner) < cells_.end[inner]; ++at.at(inner))
        wrong += cells_(at[0], at[1], at[2]) != value_at(at) ? 1 : 0;
    }
    return wrong;
  }

  std::vector<double> memory_;
  DistTensor on_host_;  ///< The tensor itself, or a copy of one on a GPU.
  Cells<double, 3> cells_{};
  std::int64_t turn_ = 0;
};

Json measure(const Context& context, const HaloOptions& options, int side, int cut) {
  Cube cube(context, side, cut, options);
  const HaloExchange plan(cube.tensor);
  std::vector<Runner> runners = {{"meshard", [&] { plan.fill(cube.tensor); }}};
  if (options.compares("mpi")) std::ranges::move(mpi_halos(cube.slab), std::back_inserter(runners));
  if (options.compares("petsc"))
    std::ranges::move(petsc_halos(cube.slab), std::back_inserter(runners));
  Race race = options.race;
  race.prepare = [&] { cube.write(); };
  race.count_wrong = [&] { return cube.count_wrong(); };
  race.run(runners);
  Json row = {{"side", side}, {"cut", cut}, {"bytes", plan.bytes_sent()}};
  for (const Runner& each : runners) row[each.name + "_us"] = each.microseconds;
  const double ours = runners[0].microseconds;
  if (options.compares("mpi"))
    row["vs_mpi"] = std::min(runners[1].microseconds, runners[2].microseconds) / ours;
  if (options.compares("petsc")) row["vs_petsc"] = runners.back().microseconds / ours;
  return row;
}

}  // namespace

void run_halo_bench(const Context& context, int argc, char** argv) {
  HaloOptions options;
  CLI::App app(
      "Times filling one layer of ghost cells of a cube of f64, cut along each dimension in turn.",
      "meshard-bench halo");
  app.add_option("--sides", options.sides, "The cells on a side of each cube [32,64,128,256]")
      ->delimiter(',')
      ->check(CLI::Range(1, 4096));
  app.add_option("--periodic", options.periodic, "The dimensions that wrap around [cut]")
      ->check(CLI::IsMember({"none", "cut", "all"}));
  app.add_option("--compare", options.compare, "Also time these, in turn")
      ->delimiter(',')
      ->check(CLI::IsMember({"mpi", "petsc"}));
  app.add_option("--buffers", options.buffers,
                 "On the host: a tensor's own memory, or ordinary memory that it wraps [library]")
      ->check(CLI::IsMember({"user", "library"}));
  app.add_option("--device", "Where the cube lies [host]")->check(CLI::IsMember({"host", "cuda"}));
  add_race_flags(app, options.race, options.json);
  if (!parse_flags(app, argc, argv, context)) return;
  if (context.gpu() && !options.compare.empty()) detail::refuse("--compare needs --device host");
  if (std::ranges::min(options.sides) < context.size())
    detail::refuse("a side of {} cells is too short for {} ranks; raise --sides",
                   std::ranges::min(options.sides), context.size());
  if (context.rank() == 0) check_writable(options.json);

  Json report = {{"operation", "halo"},
                 {"device", name_of(context.device())},
                 {"periodic", options.periodic},
                 {"buffers", options.buffers}};
  for (const int side : options.sides) {
    for (int cut = 0; cut < 3; ++cut)
      report["results"].push_back(measure(context, options, side, cut));
  }
  finish_table(context, report, options.json);
}

}  // namespace meshard::bench
