#include <cmath>
#include <fstream>
#include <numeric>

#include "checkpoint/helpers.hpp"

namespace meshard::test {
namespace {

// Each rank writes its own copy of the files, so that a test can spoil one rank's.
std::size_t bytes_this_process_has_read() {
  std::ifstream counters("/proc/thread-self/io");
  std::string label;
  std::size_t bytes = 0;
  counters >> label >> bytes;
  return bytes;
}

class Load : public WithContext {
 protected:
  LoadReport load_into(Stateful& owner, const LoadOptions& options = {}) {
    StateDict state(world);
    state.add("model", owner);
    return load(state, folder.path(), options);
  }

  TensorValues tensor(const std::string& name, const Shape& shape, DType dtype) {
    return {name, shape, dtype, random_values(random, dtype, element_count(shape))};
  }

  std::mt19937_64 random{3};
  Scratch folder;
  std::vector<float> pair = {-1, -1};
  Entries whole_pair{{{"pair", {2}, {{{0}, {2}}}, pair}}};
};

TEST_F(Load, EachRankReadsOnlyItsShardsFromAnIndexAndCasts) {
  const std::vector tensors = {
      tensor("u.f32", {301, 299}, DType::f32), tensor("u.f16", {5, 3, 7}, DType::f16),
      tensor("u.bf16", {300'007}, DType::bf16), tensor("u.scalar", {}, DType::f64),
      tensor("u.empty", {0, 3}, DType::f32)};
  folder.put("one.safetensors", safetensors({tensors[0], tensors[1]}));
  folder.put("two.safetensors", safetensors({tensors[2], tensors[3], tensors[4]}));
  folder.put("model.safetensors.index.json", R"({"weight_map": {
      "u.f32": "one.safetensors", "u.f16": "one.safetensors", "u.bf16": "two.safetensors",
      "u.scalar": "two.safetensors", "u.empty": "two.safetensors"}})");
  Fsdp model(Mesh(context, {{"dp", kRest}}));
  const Unit unit = model.add_unit("u");
  for (const TensorValues& each : tensors) std::ignore = unit.add(each.name.substr(2), each.shape);
  model.build();

  const std::size_t before = bytes_this_process_has_read();
  const LoadReport report = load_into(model);
  const std::size_t read_in_all = bytes_this_process_has_read() - before;

  std::size_t own_bytes = 0;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const Param param = model.params()[index];
    const auto piece =
        std::span(tensors[index].values).subspan(param.shard_offset(), param.shard().count());
    std::vector<double> expected(piece.begin(), piece.end());
    for (double& value : expected) value = round_to(DType::f32, value);
    EXPECT_TRUE(holds(param.shard(), expected)) << param.name();
    own_bytes += piece.size() * size_of(tensors[index].dtype);
  }
  EXPECT_EQ(report.bytes_read, own_bytes);
  // Between hosts, the kernel also counts what MPI reads from its sockets.
  const std::size_t other_reads = context.node_count() > 1 ? 16'384 : 4096;
  EXPECT_LT(read_in_all, own_bytes + other_reads);
}

TEST(Headers, AreReadOnceByAllNodesTogether) {
  const std::shared_ptr context =
      context_for_test(on_tested_device({.timeout = kTimeout, .pretend_nodes = {0, 1, 1}}));
  constexpr std::size_t kHeaderBytes = 1'000'000;
  std::string header = R"({"pair": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}})";
  header.resize(kHeaderBytes, ' ');
  SharedFolder shared;
  shared.change([&](Scratch& own) {
    own.put("model.safetensors", safetensors(header, std::string(8, '\0')));
  });
  std::vector<float> pair = {1, 2};
  Entries owner({{"pair", {2}, {{{0}, {2}}}, pair}});
  StateDict state(context->world());
  state.add("model", owner);

  const std::size_t before = bytes_this_process_has_read();
  load(state, shared / "model.safetensors");
  const std::size_t headers = (bytes_this_process_has_read() - before) / kHeaderBytes;
  EXPECT_EQ(headers, world_rank() == 0 ? 1U : 0U);
  EXPECT_EQ(pair, std::vector<float>(2));
}

// As when each node or container has copied a model to its own disk.
TEST(LocalFiles, OfOnePathAreEachReadByTheirOwnHeader) {
  const int rank = world_rank();
  const std::shared_ptr context =
      context_for_test(on_tested_device({.timeout = kTimeout, .pretend_nodes = {0, 0, 1}}));
  Scratch folder;
  const std::vector<double> padding(rank + 1);
  folder.put("model.safetensors", safetensors({{"before", {rank + 1}, DType::f32, padding},
                                               {"pair", {2}, DType::f32, {3, 4}}}));
  std::vector<float> pair(2);
  Entries owner({{"pair", {2}, {{{0}, {2}}}, pair}});
  StateDict state(context->world());
  state.add("model", owner);
  const std::filesystem::path before = std::filesystem::current_path();
  current_path(folder.path());
  EXPECT_NO_THROW(load(state, "/proc/self/cwd/model.safetensors", {.strict = false}));
  current_path(before);
  EXPECT_EQ(pair, (std::vector<float>{3, 4}));
}

TEST_F(Load, AnyOwnerCanAskForAnyBoxes) {
  std::vector<double> grid(48);
  std::iota(grid.begin(), grid.end(), 0);
  folder.put("model.safetensors", safetensors({{"grid", {4, 12}, DType::f32, grid}}));
  const Buffer own = context.allocate(5, DType::bf16);
  const std::int64_t column = 2 * std::int64_t{rank % 6};
  Entries owner({{"grid", {4, 12}, {{{2, column}, {2, 2}}, {{0, 11}, {1, 1}}}, own}});
  load_into(owner);
  const auto first = static_cast<double>(column);
  EXPECT_TRUE(holds(own, {24 + first, 25 + first, 36 + first, 37 + first, 11}));
}

TEST_F(Load, SectionsAreFilesOfOneFolder) {
  folder.put("model.safetensors", safetensors({{"pair", {2}, DType::f16, {1, 2}}}));
  const std::string extra =
      folder.put("ema.safetensors", safetensors({{"pair", {2}, DType::f32, {3, 4}}}));
  std::vector<float> averaged(2);
  Entries ema({{"pair", {2}, {{{0}, {2}}}, averaged}});
  StateDict state(world);
  EXPECT_TRUE(refused({"no sections"}, [&] { load(state, folder.path()); }));
  state.add("model", whole_pair);
  state.add("ema", ema);
  load(state, folder.path());
  EXPECT_TRUE(holds(pair, {1, 2}));
  EXPECT_TRUE(holds(averaged, {3, 4}));
  EXPECT_TRUE(refused({"needs a folder"}, [&] { load(state, extra); }));
  EXPECT_TRUE(refused({"cannot name a section"}, [&] { state.add("../x", ema); }));
}

TEST_F(Load, StrayNamesAreListedOrRenamed) {
  folder.put("model.safetensors",
             safetensors({{"old.pair", {2}, DType::f32, {1, 2}}, {"mask", {1}, DType::f32, {0}}}));
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"it lacks pair", "the unexpected mask, old.pair"},
                    [&] { load_into(whole_pair); }));
  const LoadReport report = load_into(whole_pair, {.strict = false});
  EXPECT_EQ(report.missing, std::vector<std::string>{"pair"});
  EXPECT_EQ(report.unexpected, (std::vector<std::string>{"mask", "old.pair"}));
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"both stand for \"pair\""}, [&] {
    load_into(whole_pair, {.rename = [](std::string_view /*name*/) { return "pair"; }});
  }));
  EXPECT_TRUE(holds(pair, {-1, -1}));

  load_into(whole_pair, {.rename = [](std::string_view name) -> std::optional<std::string> {
              if (name == "mask") return std::nullopt;
              return std::string(name.substr(4));
            }});
  EXPECT_TRUE(holds(pair, {1, 2}));
}

TEST_F(Load, OneRanksBadFileFailsAllBeforeAnyWrite) {
  const std::string good = safetensors({{"pair", {2}, DType::f32, {1, 2}}});
  const std::vector<std::pair<std::string, std::string>> cases = {
      {good.substr(0, good.size() - 1), "is cut short"},
      {std::string(kLfsPointer), "Git LFS pointer"},
      {safetensors({{"pair", {1, 2}, DType::f32, {1, 2}}}), "shape [1, 2], but [2] is needed"},
      {safetensors(R"({"pair":{"dtype":"I32","shape":[2],"data_offsets":[0,8]}})", "12345678"),
       "as I32, which cannot be read as f32"}};
  for (const auto& [bytes, cause] : cases) {
    folder.put("model.safetensors", rank == size - 1 ? bytes : good);
    EXPECT_TRUE(
        fails(ErrorCode::bad_file, {"model.safetensors", cause}, [&] { load_into(whole_pair); }));
    EXPECT_TRUE(holds(pair, {-1, -1}));
  }
}

TEST_F(Load, AFileCutWhileLoadingSaysThatTheStateWasTouched) {
  const std::string good = safetensors({{"pair", {2}, DType::f32, {1, 2}}});
  folder.put("model.safetensors", good);
  if (rank == size - 1) {
    whole_pair.on_load = [&] { folder.put("model.safetensors", good.substr(0, good.size() - 3)); };
  }
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"cut short", "partly overwritten"},
                    [&] { load_into(whole_pair); }));
}

TEST_F(Load, AnOwnersMistakesAreRefused) {
  folder.put("model.safetensors", safetensors({{"pair", {2}, DType::f32, {1, 2}}}));
  const StateEntry entry = whole_pair.state_entries()[0];
  Entries outside({{"pair", {2}, {{{1}, {2}}}, pair}});
  Entries short_data({{"pair", {2}, {{{0}, {2}}}, View(pair).slice(0, 1)}});
  Entries twice({entry, entry});
  EXPECT_TRUE(refused({"\"pair\"", "not inside"}, [&] { load_into(outside); }));
  EXPECT_TRUE(refused({"boxes of 2 elements, but data of 1"}, [&] { load_into(short_data); }));
  EXPECT_TRUE(refused({"two entries \"pair\""}, [&] { load_into(twice); }));
  Entries far({{"pair", {2}, {{{0}, {2}}}, pair, {2}}});
  EXPECT_TRUE(refused({"strides [2]", "pass the end"}, [&] { load_into(far); }));
  if (size > 1) {
    Entries uneven({{"pair", {rank == 0 ? 2 : 3}, {}, {}}});
    EXPECT_TRUE(fails(ErrorCode::mismatch, {"ranks 0 and 1", "f32 [2], and the other f32 [3]"},
                      [&] { load_into(uneven); }));
  }
  EXPECT_TRUE(refused({"no checksums"}, [&] { load_into(whole_pair, {.verify_first = true}); }));
}

TEST_F(Load, AValueThatOverflowsItsTargetIsAnError) {
  const auto load_as = [&](DType stored, DType target, double value) {
    folder.put("model.safetensors",
               safetensors({{"wide", {3}, stored, {std::nan(""), -kInfinity, value}}}));
    const DistTensor tensor(Mesh(context, {{"dp", kRest}}), {3}, target, {{"dp"}});
    StateDict state(world);
    state.add("model", "wide", tensor);
    load(state, folder.path());
    std::vector<double> whole(3);
    tensor.all_gather(whole);
    EXPECT_TRUE(holds(whole, {std::nan(""), -kInfinity, round_to(target, value)}));
  };
  for (const auto& [stored, target, fits, overflows] :
       {std::tuple{DType::f32, DType::f16, 65519.0, 1e5},
        {DType::f32, DType::f16, -65519.0, -65520.0},
        {DType::bf16, DType::f16, 65280.0, 65536.0},
        {DType::f32, DType::bf16, 0x1.FEFFFEp127, 0x1.FFp127},
        {DType::f64, DType::f32, 0x1.FFFFFEFp127, 0x1.FFFFFFp127}}) {
    load_as(stored, target, fits);
    EXPECT_TRUE(fails(ErrorCode::bad_file,
                      {"\"wide\"", "too large for " + std::string(name_of(target))},
                      [&] { load_as(stored, target, overflows); }));
  }
}

TEST_F(Load, DTypesWithoutArithmeticComeAsTheirBytes) {
  for (const auto& [dtype, shape, as_bytes] : {std::tuple{"F8_E8M0", "2,3", Shape{2, 3}},
                                               {"F8_E4M3FNUZ", "6", {6}},
                                               {"F8_E5M2FNUZ", "6,1", {6, 1}},
                                               {"F4", "3,4", {3, 2}},
                                               {"F4", "4,3", {6}},
                                               {"F6_E2M3", "2,4", {2, 3}},
                                               {"F6_E3M2", "8", {6}}}) {
    folder.put("model.safetensors",
               safetensors(std::string(R"({"raw":{"dtype":")") + dtype + R"(","shape":[)" + shape +
                               R"(],"data_offsets":[0,6]}})",
                           "abcdef"));
    std::vector<std::uint8_t> bytes(6);
    Entries raw({{"raw", as_bytes, {{Shape(as_bytes.size(), 0), as_bytes}}, bytes}});
    load_into(raw);
    EXPECT_EQ(std::string(bytes.begin(), bytes.end()), "abcdef") << dtype;
  }
}

TEST_F(Load, NamesInErrorsAreEscapedAndShortened) {
  using namespace std::string_literals;
  const auto error_of = [&](const std::string& json_name) {
    folder.put(
        "model.safetensors",
        safetensors("{\"" + json_name + R"(":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}})",
                    ""));
    try {
      load_into(whole_pair);
    } catch (const Error& error) {
      return std::string(error.what());
    }
    return ""s;
  };
  EXPECT_TRUE(mentions(error_of(R"(é\u001b[2J\n\u009b\u0000end)"),
                       {R"(é\x1b[2J\x0a\xc2\x9b\x00end)", "not touched"}));
  const std::string of_long_name = error_of("start" + std::string(1'000'000, 'x') + "end");
  EXPECT_TRUE(mentions(of_long_name, {"startxxx", "more bytes]", "xxxend", "not touched"}));
  EXPECT_LT(of_long_name.size(), 2000U);

  Fsdp model(Mesh(context, {{"dp", kRest}}));
  std::ignore = model.add_unit("a\n\x9b");
  EXPECT_TRUE(refused({R"(unit "a\x0a\x9b")"}, [&] { std::ignore = model.add_unit("a\n\x9b"); }));
}

}  // namespace
}  // namespace meshard::test
