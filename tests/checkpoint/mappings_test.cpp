// Mappings with real owners, with the other options, and where they do not fit.

#include "checkpoint/model_files.hpp"

namespace meshard::test {
namespace {

const Mapping kFused = {.state = {"h.{i}.qkv"}, .stored = {"h.{i}.q", "h.{i}.kv"}, .sizes = {2, 1}};
const Mapping kSplit = {.state = {"h.{i}.q", "h.{i}.kv"}, .stored = {"h.{i}.qkv"}};

/// A unit "h.0" of parameters that count upwards across their names, and its AdamW.
struct TrainedUnit {
  TrainedUnit(const Mesh& mesh, const Group& group, const std::vector<TensorValues>& tensors)
      : model(mesh), unit(model.add_unit("h.0")), state(group) {
    for (const TensorValues& each : tensors) std::ignore = unit.add(each.name, each.shape);
    model.build();
    adamw = std::make_unique<AdamW>(model);
    state.add("model", model);
    state.add("optimizer", *adamw);
    for (const TensorValues& each : tensors) gradients.push_back(each.values);
  }

  /// Only the first `used` parameters get a gradient.
  void step(std::size_t used = SIZE_MAX) {
    unit.backward([&](const Pass& pass) {
      for (std::size_t index = 0; index < std::min(used, gradients.size()); ++index)
        write(gradients[index], pass.grad_to_overwrite(model.params()[index]));
    });
    model.finish_backward();
    adamw->step();
  }

  Fsdp model;
  Unit unit;
  std::unique_ptr<AdamW> adamw;
  StateDict state;
  std::vector<Values> gradients;
};

class Mappings : public WithModelFiles {
 protected:
  TrainedUnit fused() { return {mesh, world, {counting("qkv", {6, 5})}}; }
  TrainedUnit separate() {
    return {mesh, world, {counting("q", {4, 5}), counting("kv", {2, 5}, 21)}};
  }

  void expect_same_tensors(const std::string& first, const std::string& second) {
    for (const char* file : {"/model.safetensors", "/optimizer/model.safetensors"})
      EXPECT_EQ(read_file(folder / (first + file)), read_file(folder / (second + file))) << file;
  }

  testing::AssertionResult misfits(const std::vector<TensorValues>& files, const Mapping& mapping,
                                   std::initializer_list<std::string> parts) {
    const std::filesystem::path path = file_of(files);
    return fails(ErrorCode::bad_file, parts, [&] { load(state, path, {.mappings = {mapping}}); });
  }

  testing::AssertionResult is_refused(const std::vector<Mapping>& mappings,
                                      std::initializer_list<std::string> parts) {
    return refused(parts, [&] { save(state, folder / "refused", {.mappings = mappings}); });
  }
};

TEST_F(Mappings, FusedAndSeparateProgramsShareCheckpointsWithTheirOptimizers) {
  TrainedUnit one = fused();
  TrainedUnit two = separate();
  one.step();
  two.step();
  save(one.state, folder / "fused");
  save(two.state, folder / "separate");
  save(one.state, folder / "c", {.mappings = {kFused}});
  expect_same_tensors("c", "separate");
  save(two.state, folder / "c", {.mappings = {kSplit}});
  expect_same_tensors("c", "fused");

  one.step();
  two.step();
  load(one.state, folder / "separate", {.mappings = {kFused}});
  load(two.state, folder / "fused", {.mappings = {kSplit}});
  save(one.state, folder / "c");
  expect_same_tensors("c", "fused");
  save(two.state, folder / "c");
  expect_same_tensors("c", "separate");
}

TEST_F(Mappings, PartsThatTookDifferentStepsResumeButCannotBeJoined) {
  TrainedUnit two = separate();
  two.step();
  two.step(/*used=*/1);
  save(two.state, folder / "separate");
  const Series series(folder / "run", {.mappings = {kSplit}});
  series.save(two.state, 2);
  const detail::StoredTensors stored = detail::read_section(series.path_of(2), "optimizer");
  EXPECT_TRUE(stored.contains("h.0.qkv.exp_avg") && stored.contains("h.0.kv.step"));
  two.step();
  series.resume(two.state);
  save(two.state, folder / "c");
  expect_same_tensors("c", "separate");

  const TrainedUnit one = fused();
  EXPECT_TRUE(fails(ErrorCode::bad_file,
                    {R"("h.0.kv.step" that differs from "h.0.q.step")", "filter", "not touched"},
                    [&] { load(one.state, folder / "separate", {.mappings = {kFused}}); }));
}

TEST_F(Mappings, TheMomentsOfASplitWithAFrozenPartStayUnmapped) {
  const auto state_of = [&](Fsdp& model, AdamW& adamw) {
    StateDict both(world);
    both.add("model", model);
    both.add("optimizer", adamw);
    return both;
  };
  TrainedUnit two = separate();
  two.step();
  two.model.params()[1].set_trainable(false);
  AdamW of_q(two.model);
  for (const std::vector<std::int64_t>& sizes : {Shape(), Shape{2, 1}}) {
    Mapping mapping = kSplit;
    mapping.sizes = sizes;
    save(state_of(two.model, of_q), folder / "c", {.mappings = {mapping}});
    EXPECT_TRUE(saved().contains("h.0.qkv"));
    EXPECT_EQ(saved("optimizer").size(), 3U);
    EXPECT_TRUE(saved("optimizer").contains("h.0.q.exp_avg"));
    EXPECT_EQ(
        log_of([&] { load(state_of(two.model, of_q), folder / "c", {.mappings = {mapping}}); }),
        "");
  }
}

TEST_F(Mappings, EveryExpertGetsTheStacksStepAndASectionLimitsAMapping) {
  TrainedUnit stacked(mesh, world, {counting("experts", {3, 4, 2})});
  stacked.step();
  Mapping mapping = {.state = {"h.{i}.experts"}, .stored = {"h.{i}.{e}.w1", "h.{i}.{e}.w3"}};
  save(stacked.state, folder / "c", {.mappings = {mapping}});
  EXPECT_EQ(saved("optimizer").size(), 3U * 2 * 3);
  EXPECT_EQ(saved("optimizer").at("h.0.2.w3.step").shape, Shape());
  EXPECT_EQ(saved("optimizer").at("h.0.2.w3.exp_avg_sq").shape, (Shape{2, 2}));
  load(stacked.state, folder / "c", {.mappings = {mapping}});

  mapping.section = "model";
  save(stacked.state, folder / "c", {.mappings = {mapping}});
  EXPECT_EQ(saved().size(), 6U);
  EXPECT_EQ(saved("optimizer").at("h.0.experts.exp_avg").shape, (Shape{3, 4, 2}));
}

TEST_F(Mappings, StagesHoldDifferentLayersAndDifferentParts) {
  Values q(4, -1);
  Values kv(2, -1);
  const auto entry = [](const std::string& name, Values& values) {
    const Shape shape = {std::ssize(values)};
    return StateEntry{name, shape, {{{0}, shape}}, values};
  };
  const int next = (rank + 1) % size;
  Entries stage({entry("h." + std::to_string(rank) + ".q", q),
                 entry("h." + std::to_string(next) + ".kv", kv)});
  state.add("model", stage);
  std::vector<TensorValues> layers;
  layers.reserve(size);
  for (int layer = 0; layer < size; ++layer)
    layers.push_back(counting("h." + std::to_string(layer) + ".qkv", {6}, 10 * layer));
  load(state, file_of(layers), {.mappings = {kSplit}});
  EXPECT_EQ(q, counting("", {4}, 10 * rank).values);
  EXPECT_EQ(kv, counting("", {2}, (10 * next) + 4).values);
  save(state, folder / "c", {.mappings = {kSplit}});
  for (const TensorValues& layer : layers)
    EXPECT_EQ(values_of(saved().at(layer.name)), layer.values);
}

TEST_F(Mappings, RenameComesFirstAndFilterSeesTheStatesNames) {
  const DistTensor& first = add("h.0.qkv", {3});
  const DistTensor& second = add("h.1.qkv", {3});
  const DistTensor& third = add("h.2.qkv", {3});
  const std::filesystem::path path =
      file_of({counting("old.h.0.q", {2}), counting("old.h.0.kv", {1}, 3),
               counting("old.h.1.q", {2}), counting("old.h.1.kv", {1}), counting("old.junk", {1})});
  LoadOptions options = {
      .rename = [](std::string_view name) { return std::string(name.substr(4)); },
      .filter = [](std::string_view name) { return name == "h.0.qkv" || name == "h.2.qkv"; },
      .mappings = {kFused}};
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"it lacks h.2.q (for h.2.qkv); the state was not"},
                    [&] { load(state, path, options); }));
  options.strict = false;
  const LoadReport report = load(state, path, options);
  EXPECT_EQ(report.missing, Names{"h.2.qkv"});
  EXPECT_EQ(report.unexpected, Names{});
  EXPECT_EQ(values_of(first), (Values{1, 2, 3}));
  EXPECT_EQ(values_of(second), Values(3, -1));
  EXPECT_EQ(values_of(third), Values(3, -1));
}

TEST_F(Mappings, ATiedTensorIsPaddedUnderEachOfItsNames) {
  Values table(8, -1);
  Entries tied({{.name = "wte",
                 .shape = {4, 2},
                 .boxes = {{{0, 0}, {4, 2}}},
                 .data = table,
                 .aliases = {"head"}}});
  state.add("model", tied);
  const Mapping pad = {.state = {"wte"}, .unpadded_size = 3};
  load(state, file_of({counting("head", {3, 2})}), {.mappings = {pad}});
  EXPECT_EQ(table, (Values{1, 2, 3, 4, 5, 6, 0, 0}));
  EXPECT_TRUE(misfits({counting("wte", {3, 2}), counting("head", {3, 2}, 2)}, pad,
                      {"differs", "ties them", "not touched"}));

  const Mapping head = {.state = {"head"}, .stored = {"lm_head"}, .unpadded_size = 3};
  save(state, folder / "c", {.mappings = {pad, head}});
  EXPECT_TRUE(saved().at("lm_head").is_alias);
  EXPECT_EQ(values_of(saved().at("wte")), counting("", {6}).values);
  EXPECT_TRUE(is_refused({pad, {.state = {"head"}, .transpose = true}},
                         {R"("head" is not mapped like "wte")", "differ only in their names"}));
  EXPECT_TRUE(is_refused({{.state = {"wte"}, .stored = {"a", "b"}}}, {"tied names wte, head"}));
}

TEST_F(Mappings, OnePartOfASplitLoadsAloneButCannotBeSaved) {
  const DistTensor& kv = add("h.0.kv", {2});
  const std::filesystem::path path = file_of({counting("h.0.qkv", {6})});
  Mapping mapping = kSplit;
  EXPECT_TRUE(refused({R"(lacks the part "h.0.q")", "Mapping::sizes", "not touched"},
                      [&] { load(state, path, {.mappings = {mapping}}); }));
  mapping.sizes = {2, 1};
  load(state, path, {.mappings = {mapping}});
  EXPECT_EQ(values_of(kv), (Values{5, 6}));
  EXPECT_TRUE(is_refused({mapping}, {R"("h.0.qkv" cannot be saved)", R"(its part "h.0.q")"}));
  add("h.0.q", {4}, DType::bf16);
  EXPECT_TRUE(is_refused({mapping}, {R"("h.0.kv" is f32)", "one dtype"}));
  mapping.sizes = {3, 1};
  EXPECT_TRUE(is_refused({mapping}, {"h.0.q", "not in the ratio 3:1"}));
}

TEST_F(Mappings, ScalarsStackAndUnstackButPartsShareOne) {
  const DistTensor& first = add("e.0.scale", {});
  const DistTensor& second = add("e.1.scale", {});
  const DistTensor& both = add("scales", {2});
  const std::vector<Mapping> mappings = {{.state = {"e.{e}.scale"}, .stored = {"all"}},
                                         {.state = {"scales"}, .stored = {"s{e}"}}};
  const StateCopy copy = {{"model",
                           {{"all", {{2}, DType::f16, bytes_of({"\0\x3C\0\x40", 4})}},
                            {"s0", {{}, DType::f16, bytes_of({"\0\x42", 2})}},
                            {"s1", {{}, DType::f16, bytes_of({"\0\x44", 2})}}}}};
  set_whole(state, copy, 0, {.mappings = mappings});
  EXPECT_EQ(values_of(first), Values{1});
  EXPECT_EQ(values_of(second), Values{2});
  EXPECT_EQ(values_of(both), (Values{3, 4}));
  EXPECT_TRUE(is_refused({{.state = {"e.0.scale", "e.1.scale"}, .stored = {"one"}}},
                         {R"("one" is one number)", "those differ"}));
}

TEST_F(Mappings, FilesThatDoNotFitGetTheFix) {
  const DistTensor& qkv = add("qkv", {6, 4});
  const Mapping join = {.state = {"qkv"}, .stored = {"q", "kv"}};
  const auto parts = [](const Shape& q, const Shape& kv) {
    return std::vector{counting("q", q), counting("kv", kv)};
  };
  EXPECT_TRUE(misfits(parts({4, 4}, {2, 4}), join,
                      {R"("q" with the shape [4, 4], but the mapping of the state's "qkv" [6, 4] )"
                       "needs [3, 4]; the files would fit if the mapping had sizes = {4, 2}; the "
                       "state was not touched"}));
  EXPECT_TRUE(misfits(parts({4, 3}, {4, 3}), join, {"had transpose = true;"}));
  EXPECT_TRUE(misfits(parts({6, 1}, {6, 3}), join, {"had dim = 1 and sizes = {1, 3};"}));
  EXPECT_TRUE(misfits(parts({3, 4}, {2, 4}), join, {"sizes = {3, 2} and unpadded_size = 5;"}));
  EXPECT_TRUE(misfits(parts({3, 4}, {9, 9}), join, {"\"kv\"", "the size that the files have"}));
  EXPECT_TRUE(misfits({counting("qkv", {6, 4})}, {.state = {"qkv"}, .unpadded_size = 5},
                      {"had no unpadded_size"}));
  EXPECT_TRUE(misfits({counting("all", {1, 4, 6})}, {.state = {"qkv"}, .stored = {"all"}},
                      {"[1, 4, 6]", "needs [6, 4]"}));
  const std::filesystem::path half = file_of({counting("q", {3, 4})});
  EXPECT_TRUE(fails(ErrorCode::bad_file,
                    {R"(only some parts of the state's "qkv")", R"(lacks "kv")"},
                    [&] { load(state, half, {.strict = false, .mappings = {join}}); }));
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"[4, 6]", "add a Mapping with transpose = true"},
                    [&] { load(state, file_of({counting("qkv", {4, 6})})); }));
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"add a Mapping with unpadded_size = 5"},
                    [&] { load(state, file_of({counting("qkv", {5, 4})})); }));
  EXPECT_EQ(values_of(qkv), Values(24, -1));
}

TEST_F(Mappings, MappingsThatCannotBeRightAreRefused) {
  add("a", {5, 4});
  add("b", {5, 3});
  std::vector<float> particles;
  state.add_rows("model", "rows", particles);
  const Names two = {"x", "y"};
  const std::vector<std::pair<Mapping, std::string>> cases = {
      {{}, "no name in `state`"},
      {{.state = {"a{i"}}, "malformed placeholder"},
      {{.state = {"{i}{j}"}}, "put a dot between"},
      {{.state = {"a"}, .stored = {"x.{e}", "y"}}, "other placeholders in one name of `stored`"},
      {{.state = {"{i}"}, .stored = {"{l}"}}, "{i} and {l} on one side only"},
      {{.state = {"a", "b"}, .stored = two}, "one side must be a single tensor"},
      {{.state = {"a"}, .stored = two, .sizes = {5}}, "2 parts, but 1 size"},
      {{.state = {"a"}, .stored = two, .sizes = {5, 0}}, "sizes [5, 0]"},
      {{.state = {"a"}, .groups = 0}, "0 groups"},
      {{.state = {"a"}, .unpadded_size = 0}, "unpadded_size 0"},
      {{.state = {"a", "b"}, .stored = {"x"}, .unpadded_size = 3}, "both splits and pads"},
      {{.state = {"c"}}, R"("c" applies to no tensor)"},
      {{.state = {"a"}, .section = "ema"}, "whose sections are model"},
      {{.state = {"rows"}}, "added as rows"},
      {{.state = {"a"}, .stored = {"b"}}, R"("b" twice, for the state's "a" and "b")"},
      {{.state = {"a"}, .stored = {"__metadata__"}}, "cannot be a name"},
      {{.state = {"a"}, .dim = 2}, R"("a" [5, 4] does not fit its mapping: dim is 2)"},
      {{.state = {"a"}, .stored = two}, "cannot be cut in the ratio 1:1; set Mapping::sizes"},
      {{.state = {"a"}, .stored = two, .dim = 1, .groups = 4}, "[2, 2] cannot be shared among 4"},
      {{.state = {"a"}, .unpadded_size = 6}, "less than the unpadded_size 6"},
      {{.state = {"a", "b"}, .stored = {"x"}},
       R"(the same stored tensor as "a" [5, 4] along dim 0)"}};
  for (const auto& [mapping, message] : cases) EXPECT_TRUE(is_refused({mapping}, {message}));
  EXPECT_EQ(folder.list(), Names{});

  save(state, folder / "c",
       {.mappings = {{.state = {"c"}, .is_optional = true},
                     {.state = {"b"}},
                     {.state = {"rows"}, .section = "ema", .is_optional = true},
                     {.state = {"a"}, .stored = {"z"}}}});
  EXPECT_EQ(saved().at("z").shape, (Shape{5, 4}));
}

TEST_F(Mappings, RanksMustAgreeOnMappingsAndReplicasOnValues) {
  NEEDS_RANKS(size >= 2);
  Values square = {1, 2, 3, rank == 0 ? 4.0 : 5.0};
  Entries replica({{"w", {2, 2}, {{{0, 0}, {2, 2}}}, square}});
  state.add("model", replica);
  const Mapping uneven = {.state = {"w"}, .transpose = rank == 0};
  const std::filesystem::path path = file_of({counting("w", {2, 2})});
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"mapping of [w]", "not touched"},
                    [&] { load(state, path, {.mappings = {uneven}}); }));
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"mapping of [w]"},
                    [&] { save(state, folder / "c", {.mappings = {uneven}}); }));
  const Mapping rows = {.state = {"w"}, .stored = {"row{e}"}};
  EXPECT_TRUE(fails(ErrorCode::mismatch, {R"(different values of "w")"},
                    [&] { save(state, folder / "c", {.mappings = {rows}}); }));
  save(state, folder / "c", {.replicas = Replicas::take_first, .mappings = {rows}});
  EXPECT_EQ(values_of(saved().at("row1")), (Values{3, 4}));
}

TEST_F(Mappings, PyTorchsShardsAreTransposedToo) {
  const std::string name = "transformer.h.0.attn.c_attn.weight";
  const detail::StoredTensors stored = detail::read_section(kTinyGpt2, "model");
  const Shape& shape = stored.at(name).shape;
  const DistTensor& weight = add(name, {shape[1], shape[0]});
  load(state, test_data() / "tiny-gpt2-dcp",
       {.strict = false, .mappings = {{.state = {name}, .transpose = true}}});
  const Values original = values_of(stored.at(name));
  Values expected;
  for (std::int64_t at = 0; at < std::ssize(original); ++at)
    expected.push_back(original[(at % shape[0] * shape[1]) + (at / shape[0])]);
  EXPECT_EQ(values_of(weight), expected);
}

}  // namespace
}  // namespace meshard::test
