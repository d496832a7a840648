// Calls that are easy to get wrong either work as they read, or do not compile.

#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace meshard::test {
namespace {

template <class Tensor>
concept LendsItsPart = requires { std::declval<Tensor>().local(); };
static_assert(LendsItsPart<DistTensor&> && !LendsItsPart<DistTensor> &&
              !LendsItsPart<const DistTensor>);
static_assert(std::is_convertible_v<Buffer&, View> && !std::is_convertible_v<const Buffer, View>);

template <class... Numbers>
concept FillsWith =
    requires(DistTensor tensor, Numbers... numbers) { tensor.fill_normal(numbers...); };
static_assert(FillsWith<int> && FillsWith<int, int, double> && !FillsWith<int, double>);

template <class Result>
concept CanBeRun =
    requires(int argc, char** argv, Result (*program)(Context&)) { run(argc, argv, program); };
static_assert(CanBeRun<void> && !CanBeRun<int>);
static_assert(!std::is_constructible_v<Cut, std::nullptr_t> &&
              !std::is_move_assignable_v<Optimizer>);

class Api : public WithContext {
 protected:
  StateDict state{world};
};

TEST_F(Api, NamesOfAxesMeanTheSameInAnyBraces) {
  const Mesh mesh(context, {{"dp", kRest}, {"tp", 1}});
  EXPECT_EQ(mesh.group("dp"), mesh.group({std::string("dp")}));
  EXPECT_EQ(mesh.group({{"dp", "tp"}}), mesh.group(std::vector<std::string>{"dp", "tp"}));
  EXPECT_NE(mesh.group("dp"), mesh.group("tp"));
  EXPECT_EQ(mesh.submesh("tp").size(), 1);
}

TEST_F(Api, CountsMayBeAListInBraces) {
  NEEDS_RANKS(size == 2);
  const std::vector<int> own(rank + 1, rank);
  std::vector<int> all(3);
  world.all_gather_v(own, all, {1, 2});
  EXPECT_EQ(all, (std::vector{0, 1, 1}));
}

TEST_F(Api, AnEmptyHandleIsFalseAndThrows) {
  EXPECT_TRUE(world);
  EXPECT_FALSE(Group() || Mesh() || Stream() || Event() || Buffer() || DistTensor() || Param() ||
               Unit());
  EXPECT_TRUE(fails(ErrorCode::misuse, {"empty handle"}, [] { Group().barrier(); }));
  EXPECT_TRUE(
      fails(ErrorCode::misuse, {"empty handle"}, [] { DistTensor(Mesh(), {1}, DType::f32); }));
  EXPECT_TRUE(fails(ErrorCode::misuse, {"empty handle"}, [] { const StateDict none{Group()}; }));
}

TEST_F(Api, AStateCanFollowHandlesThatAreSwapped) {
  const Mesh mesh(context, {{"x", kRest}});
  DistTensor now(mesh, {1}, DType::f32);
  DistTensor next(mesh, {1}, DType::f32);
  next.fill([](Index) { return 7; });
  state.add("run", "followed", std::ref(now));
  state.add("run", "fixed", now);
  std::swap(now, next);
  const StateCopy copy = get_shards(state);
  EXPECT_EQ(copy.at("run").at("followed").view().as<float>()[0], 7);
  EXPECT_EQ(copy.at("run").at("fixed").view().as<float>()[0], 0);
}

TEST_F(Api, PassesReturnResultsAndEditsKeepOtherOptions) {
  Fsdp model(Mesh(context, {{"dp", kRest}}));
  const Unit unit = model.add_unit("u");
  const Param bias = unit.add("bias", {5});
  model.build();
  EXPECT_EQ(unit.forward([&](const Pass& pass) { return pass.value(bias).count(); }), 5U);
  AdamW adamw(model, {.beta1 = 0.5});
  adamw.edit_options(bias, [](AdamWOptions& own) { own.weight_decay = 0; });
  EXPECT_TRUE(refused({"beta of 2"},
                      [&] { adamw.edit_options(bias, [](AdamWOptions& own) { own.beta1 = 2; }); }));
  EXPECT_EQ(adamw.options(bias).beta1, 0.5);
  EXPECT_EQ(adamw.options(bias).weight_decay, 0);
}

}  // namespace
}  // namespace meshard::test
