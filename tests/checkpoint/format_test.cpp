// The files themselves: what version 1 looks like for good, and what damage to them does.

#include <complex>

#include "checkpoint/helpers.hpp"

namespace meshard::test {
namespace {

/// What tests/data/checkpoint-v1 holds, which three ranks saved. Neither may ever change.
struct Sampler {
  explicit Sampler(const Context& context)
      : grid(Mesh(context, {{"dp", kRest}}), {5, 7}, DType::bf16, {Shard(1)}),
        empty(grid.mesh(), {0, 3}, DType::f32, {Shard(0)}),
        state(context.world()) {
    state.add("model", "grille à \"trous\"", grid);
    state.add("model", "empty", empty);
    state.add("model", tied);
    state.add_values("run", "counts", counts);
    state.add_values("run", "flags", flags);
    state.add_values("run", "bytes", bytes);
    state.add_value("run", "wave", wave);
    state.add_extra("model", "fp8", extra_in(common));
    state.add_extra("run", "rng",
                    {.get = [&, rank = context.rank()] { return by_rank[rank]; },
                     .set = {},
                     .per_rank = true,
                     .set_all = [&](const auto& all) { by_rank = all; }});
  }

  void fill() {
    grid.fill([](Index at) { return (10 * at[0]) + at[1]; });
    scalar = 2.5;
    counts = {-1, 0, std::int64_t{1} << 40};
    flags = {true, false, true};
    bytes = {1, 2, 3, 254, 255};
    wave = {0.1, -0.2};
    common = bytes_of("scales");
    by_rank = {{0, bytes_of("zero")}, {1, {}}, {2, bytes_of("two")}};
  }

  [[nodiscard]] auto values() const {
    return std::tuple(read(grid.local()), scalar, counts, flags, bytes, wave, common, by_rank);
  }

  DistTensor grid;
  DistTensor empty;
  float scalar = 0;
  Entries tied{{{.name = "scalar",
                 .shape = {},
                 .boxes = {Box()},
                 .data = {&scalar, 1},
                 .aliases = {"twin"}}}};
  std::array<std::int64_t, 3> counts{};
  std::array<bool, 3> flags{};
  std::array<std::uint8_t, 5> bytes{};
  std::complex<double> wave;
  Bytes common;
  std::map<int, Bytes> by_rank;
  StateDict state;
};

class Format : public WithContext {
 protected:
  /// Of a copy of the fixture in which one file is changed, or else missing.
  std::string error_after(const std::string& name, const std::optional<std::string>& bytes,
                          const LoadOptions& options = {}) {
    folder.change([&](Scratch& own) {
      remove_all(own.path() / "c");
      copy(fixture, own.path() / "c");
      remove(own.path() / "c" / name);
      if (bytes) own.put("c/" + name, *bytes);
    });
    std::string message;
    try {
      load(sampler.state, folder / "c", options);
    } catch (const Error& error) {
      message = error.what();
    }
    EXPECT_EQ(shared_text(message), message);
    return message;
  }

  std::filesystem::path fixture = test_data() / "checkpoint-v1";
  SharedFolder folder;
  Sampler sampler{context};
};

TEST_F(Format, VersionOneLoadsWhole) {
  Sampler expected(context);
  expected.fill();
  load(sampler.state, fixture, {.verify_first = true});
  EXPECT_EQ(sampler.values(), expected.values());
}

TEST_F(Format, ASaveStillWritesVersionOneByteForByte) {
  NEEDS_RANKS(size == 3);
  sampler.fill();
  save(sampler.state, folder / "c",
       {.files = {{"config.json", "{}\n"}}, .file_bytes = 72, .block_bytes = 64});
  ASSERT_EQ(folder.list("c"), detail::list_folder(fixture));
  for (const std::string& name : folder.list("c")) {
    EXPECT_EQ(read_file(folder / "c" / name), read_file(fixture / name)) << name;
  }
}

TEST_F(Format, DamageToAnyFileIsTheSameErrorOnAllRanksAndNamesIt) {
  for (const std::string name : {"model-00001-of-00002.safetensors", "run.safetensors",
                                 "extra_state.safetensors", "meshard.json"}) {
    const std::string good = read_file(fixture / name);
    EXPECT_TRUE(mentions(error_after(name, std::nullopt), {name, "not touched"}));
    EXPECT_TRUE(
        mentions(error_after(name, good.substr(0, good.size() - 3)), {name, "not touched"}));
    for (const std::size_t place : {std::size_t{3}, std::size_t{70}, good.size() - 2}) {
      std::string flipped = good;
      flipped[place] ^= 1;
      EXPECT_TRUE(
          mentions(error_after(name, flipped, {.verify_first = true}), {name, "not touched"}));
      EXPECT_EQ(sampler.scalar, 0);
    }
  }
  std::string flipped = read_file(fixture / "run.safetensors");
  flipped.back() ^= 1;
  EXPECT_TRUE(mentions(error_after("run.safetensors", flipped),
                       {"run.safetensors is damaged", "checksum", "partly overwritten"}));
  StateDict part(world);
  part.add_values("any", "flags", sampler.flags);
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"checksum"},
                    [&] { load(part, folder / "c/run.safetensors", {.strict = false}); }));
}

TEST_F(Format, TheManifestMayPassThroughAnEditorButNotBeNewer) {
  std::string text = "\xEF\xBB\xBF";
  for (const char letter : read_file(fixture / "meshard.json")) {
    text += letter == '\n' ? "\r\n" : std::string(1, letter);
  }
  EXPECT_EQ(error_after("meshard.json", text), "");
  EXPECT_EQ(error_after("config.json", "edited"), "");
  EXPECT_TRUE(mentions(error_after("meshard.json", R"({"format": "meshard", "version": 2})"),
                       {"format version 2", "newer meshard"}));
}

TEST_F(Format, LoadsThroughLinksAsInTheHuggingFaceCache) {
  folder.change([&](Scratch& own) {
    create_directory(own.path() / "snapshot");
    for (const std::string& name : detail::list_folder(fixture)) {
      own.put("blobs/of " + name, read_file(fixture / name));
      create_symlink("../blobs/of " + name, own.path() / "snapshot" / name);
    }
  });
  load(sampler.state, folder / "snapshot/");
  EXPECT_EQ(sampler.scalar, 2.5);
}

}  // namespace
}  // namespace meshard::test
