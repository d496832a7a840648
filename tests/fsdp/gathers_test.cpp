// Quantized gathers, frozen weights of any dtype, and resharding within the node.

#include "checkpoint/helpers.hpp"
#include "fsdp/helpers.hpp"
#include "support/errors.hpp"

namespace meshard::test {
namespace {

/// Units of one parameter each, with values that e4m3 must round.
struct Stack {
  static constexpr int kUnits = 5;
  static constexpr std::int64_t kCount = 3072;

  Stack(const Mesh& mesh, const FsdpOptions& options) : model(mesh, options) {
    for (int index = 0; index < kUnits; ++index) {
      units.push_back(model.add_unit(std::to_string(index)));
      params.push_back(units.back().add("w", {kCount}));
    }
    model.build();
    fill(0);
  }

  void fill(int step) {
    values.clear();
    for (const Param& param : params) {
      values.push_back(ramp(param, static_cast<double>(step - (700 * std::ssize(values)))));
      set_value(param, values.back());
    }
  }

  void check(const Pass& pass, int index) const {
    const Param& param = params[index];
    const ConstView value = pass.value(param);
    EXPECT_EQ(
        value.dtype() == DType::f8_e4m3 ? dequantized(value, pass.scales(param), 128) : read(value),
        param.precision().quantize ? quantized(values[index], 128) : values[index])
        << "unit " << index;
  }

  void forward() const {
    for (int index = 0; index < kUnits; ++index)
      units[index].forward([&](const Pass& pass) { check(pass, index); });
  }

  void backward() {
    for (int index = kUnits - 1; index >= 0; --index)
      units[index].backward([&](const Pass& pass) { check(pass, index); });
    model.finish_backward();
  }

  Fsdp model;
  std::vector<Unit> units;
  std::vector<Param> params;
  std::vector<std::vector<double>> values;
};

class GathersAcrossNodes : public WithContext {
 protected:
  GathersAcrossNodes() : WithContext({.timeout = kTimeout, .pretend_nodes = {0, 0, 1, 1, 1, 2}}) {}
};

TEST_F(GathersAcrossNodes, QuantizingHalvesTheBytesAndNodeShardsRemoveThoseOfBackward) {
  NEEDS_RANKS(size > 2);
  const Mesh mesh = flat_mesh(context);
  // Of the shard group. The gathers within a node are another group's.
  const auto gathered_bytes = [&](const FsdpOptions& options) {
    Stack stack(mesh, options);
    for (const Param& param : stack.params) param.set_trainable(false);
    const std::uint64_t before = mesh.group("dp").counters().bytes;
    stack.forward();
    stack.backward();
    return mesh.group("dp").counters().bytes - before;
  };
  const Precision fp8 = {.param = DType::bf16, .quantize = true};
  constexpr std::uint64_t kPayload = Stack::kCount + (Stack::kCount / 64);
  // The last two units are still gathered when backward begins.
  EXPECT_EQ(gathered_bytes({}), Stack::kCount * 4 * 8);
  EXPECT_EQ(gathered_bytes({.precision = fp8}), 8 * kPayload);
  EXPECT_EQ(gathered_bytes({.reshard_within_node = true}), Stack::kCount * 4 * 5);
  EXPECT_EQ(gathered_bytes({.precision = fp8, .reshard_within_node = true}), 5 * kPayload);
}

TEST_F(GathersAcrossNodes, ASlowRankKeepsItsValuesAndNoNodeShardOutlivesAWrite) {
  for (const Precision& precision : {Precision{DType::f8_e4m3}, {.quantize = true}}) {
    Stack stack(flat_mesh(context), {.precision = precision, .reshard_within_node = true});
    for (int index = 0; index < Stack::kUnits; ++index) {
      stack.units[index].forward([&](const Pass& pass) {
        if (index == 1 && rank == 0) fall_behind();
        stack.check(pass, index);
      });
    }
    stack.fill(100);
    stack.forward();
    for (int index = Stack::kUnits - 1; index >= 0; --index) {
      stack.units[index].backward([&](const Pass& pass) {
        if (index == 3 && rank == 0) fall_behind();
        stack.check(pass, index);
      });
    }
    stack.model.finish_backward();
    stack.fill(200);
    stack.backward();
  }
}

using Gathers = WithContext;

TEST_F(Gathers, ASplitKeepsTheBlocksOfTheWholeTensorOrIsRefused) {
  NEEDS_RANKS(size % 2 == 0);
  Fsdp model(Mesh(context, {{"dp", kRest}, {"tp", 2}}),
             {.precision = {.quantize = true}, .block_size = 32});
  const Unit unit = model.add_unit("u");
  const std::array params = {unit.add("columns", {5, 128}, {.split = {{}, {"tp"}}}),
                             unit.add("rows", {7, 24}, {.split = {{"tp"}, {}}})};
  EXPECT_TRUE(refused({"\"u.odd\"", "cuts a block of 32", "block_size"},
                      [&] { std::ignore = unit.add("odd", {4, 96}, {.split = {{}, {"tp"}}}); }));
  model.build();
  // So wide a range that a value depends on its block's scale.
  std::vector<double> whole(640);
  for (std::size_t index = 0; index < whole.size(); ++index)
    whole[index] =
        std::ldexp(1.37F, static_cast<int>(index * index % 41) - static_cast<int>(index / 8));
  for (const Param& param : params) set_value(param, whole);
  unit.forward([&](const Pass& pass) {
    for (const Param& param : params) {
      const std::vector<double> own(whole.begin(), whole.begin() + element_count(param.shape()));
      EXPECT_TRUE(
          holds(pass.value(param), elements_in(param.shape(), {param.box()}, quantized(own, 32))));
    }
  });
}

TEST_F(Gathers, FrozenWeightsOfAnyDtypeTravelAsTheyAre) {
  const SharedFolder folder;
  const auto check = [&](const Mesh& mesh, bool loads) {
    Fsdp model(mesh, {.precision = {.param = DType::bf16, .quantize = true}});
    const Unit unit = model.add_unit("u");
    std::vector<Param> params;
    for (const DType dtype : {DType::u8, DType::i32, DType::f8_e4m3, DType::c128}) {
      params.push_back(unit.add(std::string(name_of(dtype)), {3, 67},
                                {.precision = {.stored = dtype}, .trainable = false}));
    }
    model.build();
    std::vector<std::uint8_t> bytes(std::size_t{3} * 67 * 16);
    for (std::size_t index = 0; index < bytes.size(); ++index)
      bytes[index] = static_cast<std::uint8_t>(index % 251);
    StateDict state(world);
    state.add("model", model);
    for (const Param& param : params) {
      const View piece = param.shard();
      if (!loads)
        cast({&bytes[param.shard_offset() * size_of(piece.dtype())], piece.count(), piece.dtype()},
             piece);
    }
    loads ? static_cast<void>(load(state, folder / "packed")) : save(state, folder / "packed");
    unit.forward([&](const Pass& pass) {
      for (const Param& param : params) {
        const ConstView value = pass.value(param);
        std::vector<std::uint8_t> seen(value.bytes());
        cast(value, {seen.data(), value.count(), param.precision().stored});
        EXPECT_TRUE(std::equal(seen.begin(), seen.end(), bytes.begin())) << param.name();
        EXPECT_TRUE(fails(ErrorCode::misuse, {"the scales of \"" + param.name()},
                          [&] { std::ignore = pass.scales(param); }));
      }
    });
    EXPECT_TRUE(refused({"\"u.u8\" is stored in u8, and cannot be trained"},
                        [&] { params[0].set_trainable(true); }));
  };
  check(flat_mesh(context), /*loads=*/false);
  check(Mesh(context, {{"a", size % 2 == 0 ? 2 : 1}, {"b", kRest}}), /*loads=*/true);
}

TEST_F(Gathers, RefuseAPrecisionThatMakesNoSense) {
  const auto add = [&](const FsdpOptions& options, const ParamOptions& of_param) {
    std::ignore = Fsdp(flat_mesh(context), options).add_unit("u").add("w", {4}, of_param);
  };
  EXPECT_TRUE(refused({"block_size is 48", "power of two"}, [&] { add({.block_size = 48}, {}); }));
  EXPECT_TRUE(refused({"is f8_e5m2", "f8_e4m3 to quantize"},
                      [&] { add({.precision = {DType::f8_e5m2}}, {}); }));
  EXPECT_TRUE(refused({"\"u.w\"", "stored dtype is u8", "unless trainable is false"},
                      [&] { add({}, {.precision = {.stored = DType::u8}}); }));
  EXPECT_TRUE(refused({"\"u.w\"", "gathered as it is"}, [&] {
    add({}, {.precision = {.param = DType::bf16, .stored = DType::u8}, .trainable = false});
  }));
  EXPECT_TRUE(refused({"\"u.w\"", "not to be quantized"}, [&] {
    add({.precision = {DType::f8_e4m3}}, {.precision = {.quantize = false}});
  }));
}

}  // namespace
}  // namespace meshard::test
