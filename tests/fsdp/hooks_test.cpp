// Passes that begin and end by calls, used as an autograd system uses them.

#include <numeric>

#include "fsdp/helpers.hpp"
#include "support/errors.hpp"

namespace meshard::test {
namespace {

/// Keeps each unit's view from forward, and in backward reads it as the unit's gradient.
struct Autograd {
  Autograd(const Context& context, FsdpOptions options, int length,
           const UnitOptions& of_first = {})
      : model(flat_mesh(context), with_cast(std::move(options))), saved(length) {
    for (int index = 0; index < length; ++index) {
      units.push_back(
          model.add_unit("u" + std::to_string(index), index == 0 ? of_first : UnitOptions()));
      params.push_back(units.back().add("w", {200}));
    }
    model.build();
    for (int index = 0; index < length; ++index) set_value(params[index], values(index));
  }

  /// Or one rank would read its shards in place.
  static FsdpOptions with_cast(FsdpOptions options) {
    options.precision = {DType::f16};
    return options;
  }

  [[nodiscard]] std::vector<double> values(int index) const {
    return ramp(params[index], 50 * index, 0.5);
  }

  void forward(int index) {
    saved[index] = units[index].begin_forward().value(params[index]);
    units[index].end_forward();
  }

  void write_grad(const Pass& pass, int index) const {
    EXPECT_EQ(pass.value(params[index]).data(), saved[index].data()) << index;
    cast(saved[index], pass.grad_to_overwrite(params[index]));
  }

  void finish_and_check() {
    model.finish_backward();
    for (int index = 0; index < std::ssize(units); ++index)
      EXPECT_TRUE(has_grad(params[index], values(index)));
    model.zero_grad();
  }

  Fsdp model;
  std::vector<Unit> units;
  std::vector<Param> params;
  std::vector<ConstView> saved;
};

class Hooks : public WithContext {
 protected:
  static testing::AssertionResult misused(std::initializer_list<std::string> parts,
                                          const std::function<void()>& action) {
    return fails(ErrorCode::misuse, parts, action);
  }
};

TEST_F(Hooks, UnitsOfAnotherLevelLeaveTheSlotsAlone) {
  Autograd net(context, {.prefetch = 0}, 3, {.level = 1});
  for (int index = 0; index < 3; ++index) net.forward(index);
  const Pass outer = net.units[0].begin_backward();
  for (const int index : {2, 1}) {
    net.write_grad(net.units[index].begin_backward(), index);
    net.units[index].end_backward();
  }
  net.write_grad(outer, 0);
  net.units[0].end_backward();
  net.finish_and_check();
}

TEST_F(Hooks, PiecesAreKnownBeforeTheBuild) {
  const Mesh mesh(context, {{"a", size % 2 == 0 ? 2 : 1}, {"b", kRest}});
  Fsdp model(mesh, {.shard = {"b", "a"}});
  const Unit unit = model.add_unit("u");
  const std::array params = {unit.add("w", {7, 31}), unit.add("b", {5})};
  const std::vector<PieceRange> planned = model.pieces();
  std::ignore = model.add_unit("later").add("w", {300});
  model.build();
  for (std::size_t index = 0; index < params.size(); ++index) {
    EXPECT_EQ(planned[index].offset, params[index].shard_offset());
    EXPECT_EQ(planned[index].count, params[index].shard().count());
  }
}

TEST_F(Hooks, AccumulationCanBeEnabledLateAndOneGradientZeroed) {
  Autograd net(context, {}, 2);
  const auto run = [&](GradSync sync) {
    net.model.set_grad_sync(sync);
    for (const int index : {0, 1}) net.forward(index);
    for (const int index : {1, 0}) {
      net.write_grad(net.units[index].begin_backward(), index);
      net.units[index].end_backward();
    }
    net.model.finish_backward();
  };
  net.model.enable_local_accumulation();
  run(GradSync::none);
  run(GradSync::all);
  net.params[0].zero_grad();
  run(GradSync::all);
  EXPECT_TRUE(has_grad(net.params[0], net.values(0)));
  EXPECT_TRUE(has_grad(net.params[1], ramp(net.params[1], 150, 1.5)));
}

TEST_F(Hooks, AUnitHasOneAddressInAnyOrder) {
  std::mt19937_64 random(test_seed());
  for (int prefetch = 0; prefetch < 3; ++prefetch) {
    Autograd net(context, {.prefetch = prefetch}, 6);
    std::vector<int> order(6);
    std::iota(order.begin(), order.end(), 0);
    for (int step = 0; step < 2; ++step) {
      for (const int index : order) net.forward(index);
      std::ranges::shuffle(order, random);
      for (const int index : order) {
        const std::size_t again = random() % 6;
        net.units[again].forward([&](const Pass& pass) {
          EXPECT_EQ(pass.value(net.params[again]).data(), net.saved[again].data());
        });
        net.write_grad(net.units[index].begin_backward(), index);
        net.units[index].end_backward();
      }
      net.finish_and_check();
    }
  }
}

TEST_F(Hooks, GatherAndReleaseBringAUnitBackToItsAddress) {
  Autograd net(context, {}, 4);
  for (int index = 0; index < 4; ++index) {
    net.units[index].gather();
    net.saved[index] = net.params[index].gathered().local();
    net.units[index].release();
  }
  for (int index = 3; index >= 0; --index) {
    if (rank == 0) fall_behind();
    net.units[index].gather();
    EXPECT_TRUE(holds(net.saved[index], net.values(index)));
    net.units[index].backward([&](const Pass& pass) { net.write_grad(pass, index); });
    net.units[index].release();
  }
  net.finish_and_check();

  net.units[0].gather();
  EXPECT_TRUE(misused({"unit \"u2\" must come back to its earlier address", "unit \"u0\""},
                      [&] { net.units[2].gather(); }));
  // A step ends the promise, also for units that it does not change.
  Sgd({net.params[3]}).step();
  net.units[0].gather();
  net.units[2].gather();
  EXPECT_TRUE(holds(net.params[2].gathered().local(), net.values(2)));
}

// Autograd enters a layer's backward before it has stored the gradients of the layer above.
TEST_F(Hooks, OverlappingPassesInsideARootStillPrefetch) {
  Autograd net(context, {}, 6, {.encloses = true});
  const Group shards = flat_mesh(context).group("dp");
  net.saved[0] = net.units[0].begin_forward().value(net.params[0]);
  for (int index = 1; index < 6; ++index) net.forward(index);
  net.units[0].end_forward();

  const Pass root = net.units[0].begin_backward();
  net.write_grad(net.units[5].begin_backward(), 5);
  for (int index = 4; index > 0; --index) {
    const std::uint64_t calls = shards.counters().calls;
    const Pass pass = net.units[index].begin_backward();
    EXPECT_EQ(shards.counters().calls, calls) << "unit " << index << " was not prefetched";
    net.units[index + 1].end_backward();
    net.write_grad(pass, index);
  }
  net.units[1].end_backward();
  net.write_grad(root, 0);
  net.units[0].end_backward();
  net.finish_and_check();
}

TEST_F(Hooks, UnitsThatFollowEachOtherMayOverlapInWhateverOrderTheyWereAdded) {
  Autograd net(context, {}, 5);
  const std::array order = {0, 2, 4, 1, 3};
  for (int step = 0; step < 2; ++step) {
    for (const int index : order) net.forward(index);
    for (int place = 4; place >= 0; --place) {
      net.write_grad(net.units[order[place]].begin_backward(), order[place]);
      if (place < 4) net.units[order[place + 1]].end_backward();
    }
    net.units[0].end_backward();
    net.finish_and_check();
  }
}

TEST_F(Hooks, FunctionsTooSeeTheAddressOfForwardIfItIsFree) {
  Autograd net(context, {}, 5);
  for (const int index : {3, 0, 4, 1, 2})
    net.saved[index] =
        net.units[index].forward([&](const Pass& pass) { return pass.value(net.params[index]); });
  for (const int index : {4, 3, 0, 2, 1})
    net.units[index].backward([&](const Pass& pass) { net.write_grad(pass, index); });
  net.finish_and_check();
}

TEST_F(Hooks, AnAddressThatIsTakenIsAnErrorAndChangesNothing) {
  Autograd net(context, {}, 3);
  for (int index = 0; index < 3; ++index) net.forward(index);
  net.write_grad(net.units[2].begin_backward(), 2);
  EXPECT_TRUE(misused({"unit \"u0\" must come back", "unit \"u2\"", "end or release that first"},
                      [&] { net.units[0].begin_backward(); }));
  EXPECT_TRUE(misused({"unit \"u0\" must come back"},
                      [&] { net.units[0].forward([](const Pass& /*pass*/) {}); }));
  net.units[2].end_backward();
  for (const int index : {0, 1}) {
    net.write_grad(net.units[index].begin_backward(), index);
    net.units[index].end_backward();
  }
  net.finish_and_check();
}

TEST_F(Hooks, MisuseNamesTheUnitAndTheFix) {
  Autograd net(context, {}, 2);
  const Unit& unit = net.units[0];
  EXPECT_TRUE(misused({"unit \"u0\", which has no open forward pass", "Unit::begin_forward first"},
                      [&] { unit.end_forward(); }));
  unit.forward([&](const Pass& /*pass*/) {
    EXPECT_TRUE(misused({"inside Unit::forward of unit \"u0\"", "function returns"},
                        [&] { unit.end_forward(); }));
  });
  const Pass pass = unit.begin_forward();
  EXPECT_TRUE(
      misused({"unit \"u0\", whose last forward pass is still open", "Unit::end_forward first"},
              [&] { unit.begin_forward(); }));
  EXPECT_TRUE(misused({"unit \"u0\", whose open pass is a forward pass", "call Unit::end_forward"},
                      [&] { unit.end_backward(); }));
  EXPECT_TRUE(misused({"inside a pass of unit \"u0\"", "Unit::end_forward first"},
                      [&] { net.model.finish_backward(); }));
  unit.end_forward();
  EXPECT_TRUE(misused({"unit \"u0\" was used after its forward pass had ended"},
                      [&] { std::ignore = pass.value(net.params[0]); }));
}

TEST_F(Hooks, CancelledPassesLeaveNoHalfGradient) {
  Autograd net(context, {}, 2);
  net.units[1].begin_forward();
  net.model.cancel_passes();
  for (const int index : {0, 1}) net.forward(index);
  write(net.values(0), net.units[1].begin_backward().grad(net.params[1]));
  net.model.cancel_passes();
  EXPECT_TRUE(misused({"unit \"u1\"", "Fsdp::zero_grad"}, [&] { net.model.finish_backward(); }));
  net.model.zero_grad();
  for (const int index : {1, 0}) {
    net.write_grad(net.units[index].begin_backward(), index);
    net.units[index].end_backward();
  }
  net.finish_and_check();
}

}  // namespace
}  // namespace meshard::test
