// Random models on random meshes, against sums that one process works out.

#include <cmath>

#include "fsdp/helpers.hpp"
#include "fsdp/model.hpp"
#include "support/errors.hpp"

namespace meshard::test {
namespace {

using Names = std::vector<std::string>;

bool lists(const Names& names, const std::string& name) {
  return std::ranges::count(names, name) > 0;
}

/// A parameter, and what one process would hold of it.
struct Twin {
  Param param;
  Names differing;  ///< The axes along which ranks write different gradients.
  std::vector<double> value;
  std::vector<double> grad;
};

class RandomModel {
 public:
  RandomModel(const Mesh& mesh, std::mt19937_64& random)
      : mesh_(mesh), random_(random), model_(mesh, draw_options()) {
    for (int index = 0; index < 4; ++index) add_unit(index);
    if (one_in(2)) {
      units_[3].uses(twins_[0].param);
      used_[3].push_back(0);
    }
    model_.build();
    EXPECT_EQ(model_.memory(), detail::Access::state(model_).built("").shards.plan.memory);
    model_.set_grad_divisor(kDivisor);
    for (Twin& twin : twins_) {
      twin.param.fill([&](Index at) { return twin.value[flat_index(twin.param.shape(), at)]; });
    }
  }

  void check_steps() {
    Sgd optimizer(model_, {.learning_rate = 1, .stochastic_rounding = false});
    for (int step = 0; step < 2; ++step) {
      for (auto left = 1 + (random_() % 3); left-- > 0;) {
        model_.set_grad_sync(left == 0 ? GradSync::all : static_cast<GradSync>(random_() % 3));
        run_microbatch();
      }
      check_grads();
      optimizer.step();
      for (Twin& twin : twins_) {
        for (std::size_t i = 0; i < twin.value.size(); ++i) {
          twin.value[i] = round_to(twin.param.precision().stored,
                                   twin.value[i] - std::exchange(twin.grad[i], 0));
        }
        EXPECT_TRUE(holds(twin.param.shard(), piece_of(twin.param, twin.value)))
            << twin.param.name();
        if (one_in(4)) twin.param.set_trainable(!twin.param.trainable());
      }
    }
  }

 private:
  // With small whole numbers, every sum is exact in every dtype.
  static constexpr double kDivisor = 4;
  static constexpr int kBlock = 32;

  bool one_in(unsigned chances) { return random_() % chances == 0; }

  Precision draw_precision() {
    const auto dtype = [&] {
      return one_in(4)
                 ? std::optional(std::array{DType::f32, DType::bf16, DType::f16}[random_() % 3])
                 : std::nullopt;
    };
    return {dtype(), dtype(), dtype(), dtype()};
  }

  FsdpOptions draw_options() {
    for (const Axis& axis : mesh_.axes()) {
      std::array{&options_.shard, &options_.shard, &options_.replicate,
                 &options_.tensor_parallel}[random_() % 4]
          ->push_back(axis.name);
    }
    if (one_in(2)) std::ranges::reverse(options_.shard);
    options_.precision = draw_precision();
    options_.prefetch = static_cast<int>(random_() % 3);
    options_.local_accumulation = true;
    options_.order = static_cast<SumOrder>(random_() % 3);
    options_.reshard_within_node = one_in(2);
    options_.offload = one_in(2);
    options_.block_size = kBlock;
    return options_;
  }

  void add_unit(int index) {
    UnitOptions options{
        .precision = draw_precision(), .reshard_after_forward = !one_in(6), .encloses = one_in(8)};
    Names shard = options_.shard;
    if (one_in(2)) {
      shard.clear();
      for (const Axis& axis : mesh_.axes()) {
        if (one_in(2)) shard.push_back(axis.name);
      }
      options.shard = shard;
      options.sharded = !shard.empty();
    }
    units_.push_back(model_.add_unit(std::to_string(index), options));
    used_.emplace_back();
    for (auto left = 1 + (random_() % 3); left > 0; --left) add_param(std::to_string(left), shard);
  }

  void add_param(const std::string& name, const Names& shard) {
    Shape shape(random_() % 3);
    for (std::int64_t& size : shape) size = static_cast<std::int64_t>(random_() % 24);
    ParamOptions options{
        .split = Split(shape.size()), .precision = draw_precision(), .trainable = !one_in(5)};
    Twin twin;
    for (const Axis& axis : mesh_.axes()) {
      if (!lists(shard, axis.name) && !shape.empty() && one_in(2)) {
        options.split[random_() % shape.size()].emplace_back(axis.name);
      } else if (!lists(options_.tensor_parallel, axis.name)) {
        twin.differing.push_back(axis.name);
      } else if (one_in(2)) {
        twin.differing.push_back(axis.name);
        options.partial_grad.push_back(axis.name);
      }
    }
    // A split of these small shapes would cut a block.
    if (std::ranges::all_of(options.split, &std::vector<Cut>::empty) && one_in(2)) {
      options.precision.quantize = true;
      if (one_in(2)) options.precision.param = DType::f8_e4m3;
    }
    twin.param = units_.back().add(name, shape, options);
    twin.value.resize(element_count(shape));
    for (double& value : twin.value) value = static_cast<double>(random_() % 100);
    twin.grad.resize(twin.value.size());
    used_.back().push_back(twins_.size());
    twins_.push_back(twin);
  }

  void check_values(const Pass& pass, int unit) const {
    for (const std::size_t index : used_[unit]) {
      const Twin& twin = twins_[index];
      const ResolvedPrecision& precision = twin.param.precision();
      std::vector<double> expected =
          elements_in(twin.param.shape(), {twin.param.box()},
                      precision.quantize ? quantized(twin.value, kBlock) : twin.value);
      const ConstView value = pass.value(twin.param);
      EXPECT_EQ(value.dtype(), precision.param);
      if (precision.param == DType::f8_e4m3) {
        EXPECT_EQ(dequantized(value, pass.scales(twin.param), kBlock), expected)
            << twin.param.name();
        continue;
      }
      for (double& each : expected) each = round_to(precision.param, each);
      EXPECT_TRUE(holds(value, expected)) << twin.param.name();
    }
  }

  void write_grad(const Pass& pass, Twin& twin) {
    int terms = 1;
    int own = 0;
    for (const std::string& axis : twin.differing) {
      terms *= mesh_.size(axis);
      own = (own * mesh_.size(axis)) + mesh_.coordinate(axis);
    }
    for (int term = 0; term < terms; ++term) {
      std::vector<double> whole(twin.grad.size());
      for (std::size_t i = 0; i < whole.size(); ++i) {
        whole[i] = static_cast<double>(random_() % 5) - 1;
        twin.grad[i] += whole[i] / kDivisor;
      }
      if (term == own)
        add_to(pass.grad(twin.param), elements_in(twin.param.shape(), {twin.param.box()}, whole));
    }
  }

  void run_microbatch() {
    for (int unit = 0; unit < 4; ++unit) {
      if (one_in(2)) {
        units_[unit].forward([&](const Pass& pass) { check_values(pass, unit); });
      } else {
        check_values(units_[unit].begin_forward(), unit);
        units_[unit].end_forward();
      }
    }
    for (int unit = 3; unit >= 0; --unit) {
      for (int uses = std::array{1, 1, 1, 1, 0, 2}[random_() % 6]; uses > 0; --uses) {
        units_[unit].backward([&](const Pass& pass) {
          check_values(pass, unit);
          for (const std::size_t index : used_[unit]) {
            if (twins_[index].param.trainable() && !one_in(5)) write_grad(pass, twins_[index]);
          }
        });
      }
    }
    model_.finish_backward();
  }

  void check_grads() {
    double squares = 0;
    double largest = 0;
    for (const Twin& twin : twins_) {
      if (!twin.param.trainable()) continue;
      EXPECT_EQ(read(twin.param.shard_grad()), piece_of(twin.param, twin.grad))
          << twin.param.name();
      for (const double slope : twin.grad) {
        squares += slope * slope;
        largest = std::max(largest, std::abs(slope));
      }
    }
    EXPECT_EQ(model_.clip_grad_norm(kInfinity).get(), std::sqrt(squares));
    EXPECT_EQ(model_.clip_grad_norm(kInfinity, {.norm = Norm::max}).get(), largest);
  }

  const Mesh& mesh_;
  std::mt19937_64& random_;
  FsdpOptions options_;
  Fsdp model_;
  std::vector<Unit> units_;
  std::vector<std::vector<std::size_t>> used_;  ///< By unit.
  std::vector<Twin> twins_;
};

using RandomModels = Placed;

TEST_P(RandomModels, MatchOneProcess) {
  std::mt19937_64 random((test_seed() * 100) + std::hash<std::string>()(GetParam().name) + size);
  std::vector<Axis> axes = {
      {"a", size % 2 == 0 ? 2 : 1}, {"b", size % 4 == 0 ? 2 : 1}, {"c", kRest}};
  std::ranges::shuffle(axes, random);
  const Mesh mesh(context, axes);
  for (int trial = 0; trial < (on_gpu() ? 2 : 6); ++trial) RandomModel(mesh, random).check_steps();
}

RUN_IN_ALL_PLACEMENTS(RandomModels);

class ModelMeshes : public WithContext {
 protected:
  static double only_grad(Fsdp& model, const std::function<void()>& set_up, double own) {
    const Unit unit = model.add_unit("u");
    const Param w = unit.add("w", {1});
    model.build();
    set_up();
    unit.backward([&](const Pass& pass) { write(std::vector{own}, pass.grad(w)); });
    model.finish_backward();
    return model.clip_grad_norm(kInfinity, {.norm = Norm::max}).get();
  }

  [[nodiscard]] Mesh dp_by_tp() const { return {context, {{"dp", kRest}, {"tp", 2}}}; }
};

TEST_F(ModelMeshes, FlatAndHybridOnesDivideOnceAndLast) {
  for (int replicas = 1; replicas <= size; ++replicas) {
    if (size % replicas != 0) continue;
    const Mesh mesh(context, {{"rep", replicas}, {"dp", kRest}});
    Fsdp custom(mesh, {.replicate = {"rep"}});
    EXPECT_EQ(only_grad(
                  custom, [&] { custom.set_grad_divisor(300); }, 1),
              static_cast<float>(size) / 300);
    Fsdp averaging(mesh, {.replicate = {"rep"}});
    EXPECT_EQ(only_grad(averaging, [] {}, 3), 3);
  }
}

TEST_F(ModelMeshes, ANormCountsCopiesOnceAndSplitParametersWhole) {
  NEEDS_RANKS(size % 2 == 0);
  const Mesh mesh = dp_by_tp();
  Fsdp model(mesh);
  const Unit unit = model.add_unit("u");
  const Param a = unit.add("a", {1});
  const Param b = unit.add("b", {2}, {.split = {{"tp"}}});
  model.build();
  unit.backward([&](const Pass& pass) {
    write(std::vector{3.0}, pass.grad(a));
    write(std::vector{mesh.coordinate("tp") == 0 ? 4.0 : 0.0}, pass.grad(b));
  });
  model.finish_backward();
  EXPECT_EQ(model.clip_grad_norm(9).get(), 5);
  EXPECT_EQ(model.clip_grad_norm(2, {.norm = Norm::max}).get(), 4);
  EXPECT_NEAR(model.clip_grad_norm(9).get(), 2.5, 1e-5);
}

TEST_F(ModelMeshes, ANormCanSpanModelsAndTheStagesOfAPipeline) {
  NEEDS_RANKS(size % 2 == 0);
  const Mesh mesh(context, {{"pp", 2}, {"dp", kRest}});
  Fsdp shared(mesh);
  Fsdp stage(mesh.submesh({"dp"}));
  only_grad(shared, [] {}, 12);
  const double own = 3 + mesh.coordinate("pp");
  EXPECT_EQ(only_grad(stage, [] {}, own), own);
  EXPECT_EQ(stage.clip_grad_norm(kInfinity, {.across = world}).get(), 5);
  EXPECT_TRUE(refused({"ClipOptions::across"}, [&] { clip_grad_norm({&shared, &stage}, 1); }));
  EXPECT_TRUE(refused({"one model twice"}, [&] { clip_grad_norm({&stage, &stage}, 1); }));
  EXPECT_EQ(clip_grad_norm({&stage, &shared}, 6.5, {.across = world}).get(), 13);
  EXPECT_NEAR(shared.clip_grad_norm(kInfinity).get(), 6, 1e-5);
  EXPECT_NEAR(stage.clip_grad_norm(kInfinity).get(), own / 2, 1e-5);
}

TEST_F(ModelMeshes, AllStagesSkipAStepThatOverflowsOnOne) {
  Fsdp stage(Mesh(context, {{"pp", kRest}, {"dp", 1}}).submesh({"dp"}));
  const Unit unit = stage.add_unit("layer");
  const Param weights = unit.add("w", {4});
  stage.build();
  LossScaler scaler(stage);
  unit.backward([&](const Pass& pass) {
    write(ramp(weights, rank == 0 ? HUGE_VALF : 1, 0), pass.grad(weights));
  });
  stage.finish_backward();
  stage.clip_grad_norm(1, {.across = world});
  EXPECT_FALSE(scaler.update());
  EXPECT_EQ(scaler.scale(), 32768);
}

TEST_F(ModelMeshes, ExpertsAreAveragedOverAllDataRanks) {
  NEEDS_RANKS(size % 2 == 0);
  const Mesh mesh(context, {{"dp", kRest}, {"ep", 2}});
  Fsdp model(mesh, {.shard = {"dp", "ep"}});
  const Unit unit = model.add_unit("experts", {.shard = {"dp"}});
  const Param experts = unit.add("w", {2, 40}, {.split = {{"ep"}, {}}});
  const Param router = unit.add("router", {40});
  model.build();
  unit.backward([&](const Pass& pass) {
    for (const Param& param : {experts, router}) write(ramp(router, 8, 0), pass.grad(param));
  });
  model.finish_backward();
  EXPECT_TRUE(has_grad(experts, ramp(experts, 4, 0)));
  EXPECT_TRUE(has_grad(router, ramp(router, 8, 0)));
}

TEST_F(ModelMeshes, ASplitParameterIsATensorInBothPasses) {
  NEEDS_RANKS(size % 2 == 0);
  Fsdp model(dp_by_tp(), {.precision = {DType::bf16}});
  const Unit unit = model.add_unit("u");
  const Param w = unit.add("w", {4, 5}, {.split = {{}, {"tp"}}});
  const Param gain = unit.add("gain", {3}, {.partial_grad = {"tp"}});
  model.build();
  set_value(w, ramp(w, 1));
  DistTensor escaped;
  const auto check = [&](const Pass& pass) {
    escaped = pass.tensor(w);
    EXPECT_EQ(to_string(escaped.layout()), "[-,tp]");
    EXPECT_EQ(escaped.box(), w.box());
    EXPECT_EQ(escaped.local().data(), pass.value(w).data());
    std::vector<double> whole(20);
    escaped.all_gather(whole);
    EXPECT_EQ(whole, ramp(w, 1));
    EXPECT_TRUE(
        fails(ErrorCode::misuse, {"\"u.w\" is read-only"}, [&] { escaped.fill_normal(1); }));
  };
  unit.forward(check);
  EXPECT_TRUE(fails(ErrorCode::misuse, {"outside a pass of unit \"u\"", "Unit::gather"},
                    [&] { std::ignore = escaped.local(); }));
  unit.backward([&](const Pass& pass) {
    check(pass);
    pass.grad_tensor(w).copy_from(pass.tensor(w));
    escaped = pass.grad_tensor(gain);
    escaped.fill([](Index at) { return at[0]; });
  });
  EXPECT_TRUE(fails(ErrorCode::misuse,
                    {"outside a backward pass of unit \"u\"", "Param::shard_grad"},
                    [&] { std::ignore = escaped.local(); }));
  model.finish_backward();
  EXPECT_TRUE(has_grad(w, ramp(w, 1)));
  EXPECT_TRUE(has_grad(gain, ramp(gain, 0)));
}

TEST_F(ModelMeshes, RandomFillsHaveTheBitsOfAWholeTensor) {
  const Mesh mesh(context, {{"dp", kRest}, {"tp", size % 2 == 0 ? 2 : 1}});
  Fsdp model(mesh);
  const Param w = model.add_unit("u").add("w", {7, 9, 5}, {.split = {{}, {"tp"}, {}}});
  model.build();
  const DistTensor whole(mesh, w.shape(), DType::f32);
  whole.fill_normal(4, 1, 2);
  w.fill_normal(4, 1, 2);
  EXPECT_TRUE(holds(w.shard(), piece_of(w, read(whole.local()))));
  whole.fill_uniform(5, -1, 1);
  w.fill_uniform(5, -1, 1);
  EXPECT_TRUE(holds(w.shard(), piece_of(w, read(whole.local()))));
}

TEST_F(ModelMeshes, AnAxisNeedsOneRole) {
  NEEDS_RANKS(size % 2 == 0);
  const auto build = [&](const FsdpOptions& options, const ParamOptions& of_param) {
    Fsdp model(dp_by_tp(), options);
    std::ignore = model.add_unit("u").add("w", {4}, of_param);
    model.build();
  };
  EXPECT_TRUE(refused({"\"tp\" has no role", "sub-mesh"}, [&] { build({.shard = {"dp"}}, {}); }));
  EXPECT_TRUE(refused({"\"dp\" is named twice"},
                      [&] { build({.shard = {"dp"}, .replicate = {"dp"}}, {}); }));
  EXPECT_TRUE(refused({"unit \"u\" shards over \"tp\", which also splits \"u.w\""},
                      [&] { build({.shard = {"dp", "tp"}}, {.split = {{"tp"}}}); }));
  EXPECT_TRUE(refused({"\"u.w\"", "cannot be partial along \"tp\""},
                      [&] { build({}, {.split = {{"tp"}}, .partial_grad = {"tp"}}); }));
  EXPECT_TRUE(
      refused({"unit \"u\"", "unknown axis \"ep\""}, [&] { build({}, {.split = {{"ep"}}}); }));
}

}  // namespace
}  // namespace meshard::test
