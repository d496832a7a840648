#include <algorithm>
#include <cstdio>
#include <sstream>

#include "fsdp/helpers.hpp"
#include "support/array.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"

namespace meshard::test {
namespace {

/// Units of different sizes with one parameter each. Unit u's values start at 1000 u.
struct Chain {
  Chain(const Context& context, const FsdpOptions& options, int length)
      : model(flat_mesh(context), options) {
    for (int index = 0; index < length; ++index) {
      units.push_back(model.add_unit("u" + std::to_string(index)));
      params.push_back(units.back().add("w", {7, 100 + (37 * (index % 3))}));
    }
    model.build();
    for (int index = 0; index < length; ++index) set_value(params[index], values(index));
  }

  [[nodiscard]] std::vector<double> values(int index) const {
    return ramp(params[index], 1000 * index);
  }

  void expect_own_values(const Pass& pass, int index) const {
    std::vector<double> expected = values(index);
    for (double& value : expected) value = round_to(pass.value(params[index]).dtype(), value);
    EXPECT_TRUE(holds(pass.value(params[index]), expected)) << "unit " << index;
  }

  Fsdp model;
  std::vector<Unit> units;
  std::vector<Param> params;
};

class Scheduler : public Placed {
 protected:
  /// What rank r adds so that the average over the ranks is `mean`.
  [[nodiscard]] double share_of(double mean) const { return mean + (2 * rank) - (size - 1); }
};

TEST_P(Scheduler, ASlowRankKeepsItsWeightsAndEachUnitItsGradient) {
  Chain chain(context, {}, 5);
  for (int index = 0; index < 5; ++index) {
    chain.units[index].forward([&](const Pass& pass) {
      if (index == 1 && rank == size - 1) fall_behind();
      chain.expect_own_values(pass, index);
    });
  }
  for (int index = 4; index >= 0; --index) {
    chain.units[index].backward([&](const Pass& pass) {
      if (index % 2 == 1 && rank == index % size) fall_behind();
      chain.expect_own_values(pass, index);
      write(ramp(chain.params[index], share_of(50 * index)),
            pass.grad_to_overwrite(chain.params[index]));
    });
  }
  chain.model.finish_backward();
  for (int index = 0; index < 5; ++index) {
    EXPECT_TRUE(has_grad(chain.params[index], ramp(chain.params[index], 50 * index)));
  }
}

TEST_P(Scheduler, AnyOrderOfPassesIsRightUnderAnyPolicy) {
  std::mt19937_64 random(5 + test_seed());
  const std::array policies = {Precision{}, Precision{DType::bf16}, Precision{DType::f16},
                               Precision{DType::bf16, DType::f32}};
  for (int trial = 0; trial < 4; ++trial) {
    const auto order = static_cast<SumOrder>(random() % 3);
    Chain chain(context,
                {.precision = policies[trial],
                 .prefetch = trial % 3,
                 .reshard_after_forward = trial < 3,
                 .order = order},
                5);
    std::array<double, 5> sums{};
    for (int turn = 0; turn < 25; ++turn) {
      const auto index = static_cast<int>(random() % 5);
      const Param& param = chain.params[index];
      if (random() % 2 == 0) {
        chain.units[index].forward([&](const Pass& pass) { chain.expect_own_values(pass, index); });
        continue;
      }
      chain.units[index].backward([&](const Pass& pass) {
        chain.expect_own_values(pass, index);
        EXPECT_EQ(pass.grad(param).dtype(),
                  policies[trial].grad.value_or(policies[trial].param.value_or(DType::f32)));
        add_to(pass.grad(param), ramp(param, share_of(turn), 0));
      });
      sums[index] += turn;
      if (random() % 5 == 0) chain.model.finish_backward();
    }
    chain.model.finish_backward();
    for (int index = 0; index < 5; ++index) {
      EXPECT_TRUE(has_grad(chain.params[index], ramp(chain.params[index], sums[index], 0)));
    }
  }
}

TEST_P(Scheduler, UntouchedGradientsAreZeroAndShardsAccumulate) {
  Fsdp model(flat_mesh(context));
  const Unit unit = model.add_unit("u");
  const Param a = unit.add("a", {50});
  const Param b = unit.add("b", {3, 50});
  model.build();
  // Leaves values in the slot, which must not show later.
  unit.backward([&](const Pass& pass) {
    for (const Param& param : {a, b}) write(ramp(param, 99), pass.grad(param));
  });
  model.finish_backward();
  model.zero_grad();

  for (int phase = 1; phase <= 2; ++phase) {
    unit.backward([&](const Pass& pass) {
      if (rank == 0) add_to(pass.grad(a), ramp(a, phase * size, 0));
      if (rank == size - 1) add_to(pass.grad(b), ramp(b, 2 * phase * size, 0));
    });
    model.finish_backward();
  }
  EXPECT_TRUE(has_grad(a, ramp(a, 3, 0)));
  EXPECT_TRUE(has_grad(b, ramp(b, 6, 0)));
}

TEST_P(Scheduler, ATiedWeightGetsAllItsUsersGradients) {
  Fsdp model(flat_mesh(context));
  const std::array units = {model.add_unit("owner"), model.add_unit("middle"),
                            model.add_unit("user")};
  const Param tied = units[0].add("w", {5, 4});
  const Param other = units[1].add("w", {300});
  units[2].uses(tied);
  model.build();
  set_value(tied, ramp(tied, 1));

  // In the usual order, with the owner first, without the owner, and with a user twice.
  for (const std::vector<int>& order : {std::vector{2, 1, 0}, {0, 1, 2}, {2, 1}, {2, 2, 1, 0}}) {
    model.zero_grad();
    for (const int index : order) {
      units[index].backward([&](const Pass& pass) {
        if (index != 1) {
          EXPECT_TRUE(holds(pass.value(tied), ramp(tied, 1)));
        }
        const Param& param = index == 1 ? other : tied;
        add_to(pass.grad(param), ramp(param, share_of(10)));
      });
    }
    model.finish_backward();
    const auto uses = static_cast<double>(order.size() - 1);
    EXPECT_TRUE(has_grad(tied, ramp(tied, 10 * uses, uses)));
    EXPECT_TRUE(has_grad(other, ramp(other, 10)));
  }
}

TEST_P(Scheduler, ScalarsAndEmptyThingsWork) {
  Fsdp model(flat_mesh(context));
  const Unit unit = model.add_unit("u");
  const Unit hollow = model.add_unit("hollow");
  const Param scalar = unit.add("scalar", {});
  const Param empty = hollow.add("empty", {0, 3});
  model.build();
  hollow.backward([&](const Pass& pass) {
    EXPECT_EQ(pass.value(empty).count() + pass.grad(empty).count(), 0U);
  });
  unit.backward([&](const Pass& pass) { write(std::vector{rank + 1.0}, pass.grad(scalar)); });
  model.finish_backward();
  EXPECT_TRUE(scalar.shape().empty());
  EXPECT_EQ(scalar.shard().count(), rank == 0 ? 1U : 0U);
  EXPECT_TRUE(has_grad(scalar, {(size + 1) / 2.0}));
  EXPECT_EQ(model.clip_grad_norm(100).get(), (size + 1) / 2.0);
}

TEST_P(Scheduler, NoStaleCopySurvivesALoadAWriteOrAStep) {
  Chain chain(context, {}, 2);
  AdamW optimizer(chain.model, {.learning_rate = 1, .weight_decay = 0.5});
  // The second unit's copy comes from a prefetch, before the change.
  const auto expect_after = [&](const std::function<void()>& change, double value) {
    chain.units[0].forward([](const Pass& /*pass*/) {});
    change();
    for (const int index : {1, 0}) {
      const Param& param = chain.params[index];
      chain.units[index].forward(
          [&](const Pass& pass) { EXPECT_TRUE(holds(pass.value(param), ramp(param, value, 0))); });
    }
  };
  Scratch folder;
  std::vector<TensorValues> twos;
  twos.reserve(chain.params.size());
  for (const Param& param : chain.params) {
    twos.push_back({param.name(), param.shape(), DType::bf16, ramp(param, 2, 0)});
  }
  StateDict state(world);
  state.add("model", chain.model);
  expect_after([&] { load(state, folder.put("twos", safetensors(twos))); }, 2);
  expect_after(
      [&] {
        chain.model.invalidate();
        for (const Param& param : chain.params) set_value(param, ramp(param, 6, 0));
      },
      6);
  for (const int index : {1, 0}) {
    chain.units[index].backward(
        [&](const Pass& pass) { std::ignore = pass.grad(chain.params[index]); });
  }
  chain.model.finish_backward();
  expect_after([&] { optimizer.step(); }, 3);
}

TEST_P(Scheduler, AWriteBetweenStepsWithoutBackwardIsSeen) {
  Chain chain(context, {.reshard_after_forward = false}, 2);
  for (const double value : {1, 2}) {
    for (const Param& param : chain.params) set_value(param, ramp(param, value));
    for (const int index : {0, 1}) {
      const Param& param = chain.params[index];
      chain.units[index].forward(
          [&](const Pass& pass) { EXPECT_TRUE(holds(pass.value(param), ramp(param, value))); });
    }
  }
}

TEST_P(Scheduler, AnyUnitThatRunsForwardAgainSeesAWrite) {
  for (const bool reshards : {true, false}) {
    Chain chain(context, {.reshard_after_forward = reshards}, 3);
    double value = 9;
    for (const std::vector<int>& order :
         {std::vector{0, 1, 2}, {2}, {1, 2}, {0, 1, 2}, {1, 0}, {1, 0}, {1, 0}, {1, 0}}) {
      for (const int index : order)
        set_value(chain.params[index], ramp(chain.params[index], value));
      for (const int index : order) {
        const Param& param = chain.params[index];
        chain.units[index].forward(
            [&](const Pass& pass) { EXPECT_TRUE(holds(pass.value(param), ramp(param, value))); });
      }
      ++value;
    }
  }
}

TEST_P(Scheduler, AUnitThatRunsAgainSeesAWriteToAWeightThatItOnlyUses) {
  Fsdp model(flat_mesh(context));
  const Param table = model.add_unit("embedding").add("w", {64});
  const Unit block = model.add_unit("block");
  std::ignore = block.add("w", {64});
  const Unit head = model.add_unit("head");
  head.uses(table);
  model.build();
  for (const double value : {1, 2, 3}) {
    set_value(table, ramp(table, value));
    block.forward([](const Pass& /*pass*/) {});
    head.forward(
        [&](const Pass& pass) { EXPECT_TRUE(holds(pass.value(table), ramp(table, value))); });
  }
}

TEST_P(Scheduler, PassesNestAndUnitsCanBeHeld) {
  Chain chain(context, {.precision = {DType::bf16, DType::f32}, .prefetch = 2}, 5);
  chain.units[4].gather();
  chain.units[0].backward([&](const Pass& outer) {
    for (int index = 3; index > 0; --index) {
      chain.units[index].backward([&](const Pass& pass) {
        chain.units[index].forward(
            [&](const Pass& again) { chain.expect_own_values(again, index); });
        write(ramp(chain.params[index], share_of(index)), pass.grad(chain.params[index]));
        EXPECT_TRUE(fails(ErrorCode::misuse, {"cannot be gathered", "raise prefetch"}, [&] {
          chain.units[(index % 3) + 1].forward([](const Pass& /*pass*/) {});
        }));
        EXPECT_TRUE(fails(ErrorCode::misuse, {"unit \"u4\" runs inside 2 others"},
                          [&] { chain.units[4].backward([](const Pass& /*pass*/) {}); }));
      });
    }
    chain.expect_own_values(outer, 0);
    write(ramp(chain.params[0], share_of(0.5)), outer.grad(chain.params[0]));
    EXPECT_TRUE(fails(ErrorCode::misuse, {"unit \"u0\" was released inside"},
                      [&] { chain.units[0].release(); }));
  });
  EXPECT_EQ(read(chain.params[4].gathered().local())[0], 4000);
  chain.units[4].release();
  EXPECT_TRUE(fails(ErrorCode::misuse, {"outside a pass of unit \"u4\""},
                    [&] { std::ignore = chain.params[4].gathered(); }));
  chain.model.finish_backward();
  for (int index = 0; index < 4; ++index) {
    EXPECT_TRUE(has_grad(chain.params[index], ramp(chain.params[index], index == 0 ? 0.5 : index)));
  }
}

TEST_P(Scheduler, ModelsOnSubMeshesAreIndependent) {
  NEEDS_RANKS(size % 2 == 0);
  const Mesh mesh(context, {{"dp", kRest}, {"copy", 2}});
  Fsdp model(mesh.submesh({"dp"}));
  const Unit unit = model.add_unit("u");
  const Param w = unit.add("w", {500});
  model.build();
  const double own = mesh.coordinate("copy");
  set_value(w, ramp(w, own));
  unit.backward([&](const Pass& pass) {
    EXPECT_TRUE(holds(pass.value(w), ramp(w, own)));
    add_to(pass.grad(w), ramp(w, 7 * own));
  });
  model.finish_backward();
  EXPECT_TRUE(has_grad(w, ramp(w, 7 * own)));
}

TEST_P(Scheduler, RanksInDifferentUnitsGetAnErrorAndNoWrongWeights) {
  NEEDS_RANKS(size > 1);
  let_mismatches_hang();
  const Array<float> result(context, 1);
  Chain chain(context, {.prefetch = 0}, 4);
  // Units 0 and 3 have the same size.
  const int index = rank == 0 ? 0 : 3;
  EXPECT_TRUE(fails(
      ErrorCode::mismatch,
      {"unit \"u" + std::to_string(index), "stream \"fsdp.gather\"", "passes in one order"}, [&] {
        chain.units[index].forward([](const Pass& /*pass*/) {});
        std::ignore = result.get();
      }));
}

RUN_IN_ALL_PLACEMENTS(Scheduler);

/// Reads the schedule from the debug log.
class Schedule : public WithContext {
 protected:
  Schedule() : WithContext({.timeout = kTimeout, .log = LogLevel::debug}) {}

  /// G and R are gathers and reductions, f and b are passes, and a dot finishes backward.
  std::string of_step(FsdpOptions options, const std::string& passes = "f0f1f2f3b3b2b1b0..",
                      int frozen = -1) {
    // Or one rank would need no gathers.
    options.precision = {DType::bf16};
    Chain chain(context, options, 4);
    if (frozen >= 0) chain.params[frozen].set_trainable(false);
    testing::internal::CaptureStderr();
    for (std::size_t next = 0; next < passes.size(); next += 2) {
      const auto body = [&](const Pass& /*pass*/) {
        std::fprintf(stderr, "%.2s\n", &passes[next]);
      };
      if (passes[next] == 'f') chain.units[passes[next + 1] - '0'].forward(body);
      if (passes[next] == 'b') chain.units[passes[next + 1] - '0'].backward(body);
      if (passes[next] == '.') chain.model.finish_backward();
    }
    std::istringstream log(testing::internal::GetCapturedStderr());
    std::string steps;
    for (std::string line; std::getline(log, line);) {
      if (mentions(line, {"stream \"fsdp.gather\""})) line = {'G', line[line.size() - 2]};
      if (mentions(line, {"stream \"fsdp.reduce\""})) line = {'R', line[line.size() - 2]};
      steps += (steps.empty() ? "" : " ") + line;
    }
    return steps;
  }
};

TEST_F(Schedule, PrefetchesAndReshardsAsAsked) {
  EXPECT_EQ(of_step({}), "G0 G1 f0 G2 f1 G3 f2 f3 b3 R3 G1 b2 R2 G0 b1 R1 b0 R0");
  EXPECT_EQ(of_step({.prefetch = 0}), "G0 f0 G1 f1 G2 f2 G3 f3 b3 R3 G2 b2 R2 G1 b1 R1 G0 b0 R0");
  EXPECT_EQ(of_step({.prefetch = 2}), "G0 G1 G2 f0 G3 f1 f2 f3 b3 R3 G0 b2 R2 b1 R1 b0 R0");
  EXPECT_EQ(of_step({.reshard_after_forward = false}),
            "G0 G1 f0 G2 f1 G3 f2 f3 b3 R3 b2 R2 b1 R1 b0 R0");
}

TEST_F(Schedule, FollowsRecomputationAndSkipsWhatIsFrozen) {
  EXPECT_EQ(of_step({}, "f0f1f2f3b3f2b2f1b1f0b0.."),
            "G0 G1 f0 G2 f1 G3 f2 f3 b3 R3 G1 f2 b2 R2 G0 f1 b1 R1 f0 b0 R0");
  EXPECT_EQ(of_step({}, "b3f0f1f2b2.."), "G3 G2 b3 R3 G0 G1 f0 G2 f1 f2 b2 R2");
  EXPECT_EQ(of_step({.reshard_after_forward = false}, "f0f1b1b0f0f1b1b0..", 1),
            "G0 G1 f0 G2 f1 b1 b0 R0 f0 f1 b1 b0 R0");
}

using NodeCopies = WithContext;

TEST_F(NodeCopies, RanksOfANodeReadOneCopyAndLaterModelsReuseIt) {
  NEEDS_HOST("each GPU has a copy of its own");
  NEEDS_RANKS(size > 1);
  std::array<const void*, 2> places{};
  for (const void*& place : places) {
    Chain chain(context, {}, 1);
    chain.units[0].forward([&](const Pass& pass) {
      const std::span<const float> values = pass.value(chain.params[0]).as<float>();
      place = values.data();
      // Against the rules, to show that the memory is one.
      if (rank == 0) const_cast<float&>(values.back()) = -1;
      MPI_Barrier(MPI_COMM_WORLD);
      EXPECT_EQ(values.back(), -1);
    });
  }
  EXPECT_EQ(places[0], places[1]);
}

}  // namespace
}  // namespace meshard::test
