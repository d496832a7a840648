// Saves that store a section in a narrower dtype.

#include "checkpoint/model_files.hpp"

namespace meshard::test {
namespace {

class Narrowed : public WithModelFiles {
 protected:
  std::mt19937_64 random{test_seed() + 5};
};

TEST_F(Narrowed, FloatsAreRoundedOnceAndTheRestStays) {
  // On the host it is longer than one step of the cast.
  const Shape shape = {3, on_gpu() ? 101 : 30'001};
  Values values = random_values(random, DType::f64, element_count(shape));
  values[0] = kInfinity;
  const DistTensor wide(mesh, shape, DType::f64);
  assign(wide, values);
  state.add("model", "wide", wide);
  add("half", {4}, DType::f16);
  add("h.3.router", {4});
  add("ids", {4}, DType::i64);
  add("scalar", {});
  add("other", {4}, DType::f32, "ema");
  Values times = {0.1, 0.2};
  state.add_values("model", "times", times);
  save(state, folder / "c", {.narrow = {{.except = {"h.{i}.router"}}}});

  for (double& value : values) value = round_to(DType::bf16, value);
  const detail::StoredTensors stored = saved();
  EXPECT_EQ(values_of(stored.at("wide")), values);
  std::map<std::string, std::string> dtypes;
  for (const auto& [name, tensor] : stored) dtypes[name] = tensor.dtype_name;
  EXPECT_EQ(dtypes, (decltype(dtypes){{"h.3.router", "F32"},
                                      {"half", "F16"},
                                      {"ids", "I64"},
                                      {"scalar", "F32"},
                                      {"times", "F64"},
                                      {"wide", "BF16"}}));
  EXPECT_EQ(saved("ema").at("other").dtype, DType::f32);
  load(state, folder / "c", {.verify_first = true});
  EXPECT_EQ(values_of(wide), values);
}

TEST_F(Narrowed, AValueThatWouldOverflowKeepsTheOldCheckpoint) {
  const DistTensor& weight = add("w", {2, 5});
  Values values(10, 1);
  values.back() = -65519;
  assign(weight, values);
  const SaveOptions options = {.narrow = {{.dtype = DType::f16}}};
  save(state, folder / "c", options);
  values.back() = -65520;
  assign(weight, values);
  const auto parts = {std::string(R"("w" has the value -65520)"), std::string("too large for f16"),
                      std::string("Narrowing::except")};
  EXPECT_TRUE(refused(parts, [&] { save(state, folder / "c", options); }));
  EXPECT_TRUE(refused(parts, [&] { save_async(state, folder / "c", options); }));
  EXPECT_EQ(values_of(saved().at("w")).back(), -65504);
  EXPECT_EQ(folder.list(), Names{"c"});
}

TEST_F(Narrowed, TheConfigurationNamesTheNewDType) {
  add("w", {4});
  add("w", {4}, DType::f32, "ema");
  const auto config = [](const std::string& dtype) {
    return R"({"a": "dtype", "eps": 1e-05, "torch_dtype" :  ")" + dtype +
           R"(", "text": {"dtype":")" + dtype +
           R"("}, "compute_dtype": "float32", "q": {"dtype": "int8"}})";
  };
  SaveOptions options = {.files = {{"config.json", config("float32")}}, .narrow = {{"ema"}}};
  save(state, folder / "c", options);
  EXPECT_EQ(read_file(folder / "c/config.json"), config("float32"));
  options.narrow = {{"model"}};
  save(state, folder / "c", options);
  EXPECT_EQ(read_file(folder / "c/config.json"), config("bfloat16"));
}

TEST_F(Narrowed, ASeriesTakesRoundedStepsOnlyIfAllowed) {
  const DistTensor& weight = add("w", {2});
  assign(weight, {1, 257});
  const SaveOptions options = {.narrow = {{"model"}}};
  const Series careful(folder / "run");
  const Series lenient(folder / "run", {.allow_narrowing = true});
  careful.save(state, 1);
  EXPECT_TRUE(refused({"step-2 cannot be narrowed", "allow_narrowing"},
                      [&] { careful.save(state, 2, options); }));
  EXPECT_TRUE(refused({"cannot be narrowed"}, [&] { careful.save_async(state, 2, options); }));
  lenient.save(state, 2, options);
  EXPECT_TRUE(refused({"step-2", R"("model" narrowed to bf16)", "allow_narrowing", "not touched"},
                      [&] { careful.resume(state); }));
  EXPECT_EQ(values_of(weight), (Values{1, 257}));
  EXPECT_EQ(lenient.resume(state), 2);
  EXPECT_EQ(values_of(weight), (Values{1, 256}));
}

TEST_F(Narrowed, RequestsThatCannotBeRightAreRefused) {
  add("w", {4});
  const std::vector<std::pair<std::vector<Narrowing>, std::string>> cases = {
      {{{"modle"}}, R"("modle" cannot be narrowed, since the state has only model)"},
      {{{"model"}, {"model", DType::f16}}, "narrowed twice"},
      {{{"model", DType::i8}}, "narrowed to i8; choose bf16"},
      {{{.except = {"v"}}}, R"(Narrowing::except has "v")"}};
  for (const auto& each : cases)
    EXPECT_TRUE(refused({each.second}, [&] { save(state, folder / "c", {.narrow = each.first}); }));
  if (size == 1) return;
  const Narrowing uneven = {.dtype = rank == 0 ? DType::f16 : DType::bf16};
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"model narrowed to f16"},
                    [&] { save(state, folder / "c", {.narrow = {uneven}}); }));
}

}  // namespace
}  // namespace meshard::test
