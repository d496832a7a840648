// The files themselves: what each version looks like for good, and what damage to them does.

#include <sys/stat.h>
#include <complex>

#include "checkpoint/files/file_plan.hpp"
#include "checkpoint/files/folder.hpp"
#include "checkpoint/helpers.hpp"

namespace meshard::test {
namespace {

/// What tests/data/checkpoint-v1 and -v2 hold, which three ranks saved. None may ever change.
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
      copy(fixture, own.path() / "c", std::filesystem::copy_options::recursive);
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

  std::filesystem::path first_version = test_data() / "checkpoint-v1";
  std::filesystem::path fixture = test_data() / "checkpoint-v2";
  SharedFolder folder;
  Sampler sampler{context};
};

TEST_F(Format, EachVersionLoadsWhole) {
  for (const std::filesystem::path& version : {first_version, fixture}) {
    Sampler expected(context);
    expected.fill();
    Sampler loaded(context);  // NOLINT(misc-const-correctness): its state points to its members.
    load(loaded.state, version, {.verify_first = true});
    EXPECT_EQ(loaded.values(), expected.values());
  }
}

TEST_F(Format, ASaveStillWritesVersionTwoByteForByte) {
  NEEDS_RANKS(size == 3);
  sampler.fill();
  save(sampler.state, folder / "c",
       {.files = {{"config.json", "{}\n"}}, .file_bytes = 72, .block_bytes = 64});
  ASSERT_EQ(files_below(folder / "c"), files_below(fixture));
  for (const std::string& name : files_below(fixture)) {
    EXPECT_EQ(read_file(folder / "c" / name), read_file(fixture / name)) << name;
  }
}

TEST_F(Format, ASeriesMayHoldBothVersions) {
  folder.change([&](Scratch& own) {
    create_directory(own.path() / "run");
    for (const char* step : {"run/step-1", "run/step-2", "run/step-3"})
      copy(first_version, own.path() / step);
  });
  const Series series(folder / "run", {.keep = 2});
  EXPECT_EQ(series.resume(sampler.state), 3);
  sampler.scalar = 7;
  series.save(sampler.state, 3);
  EXPECT_EQ(folder.list("run"), (Names{"step-2", "step-3"}));
  EXPECT_EQ(folder.list("run/step-3"),
            (Names{"extra_state", "meshard.json", "model.safetensors", "run"}));
  folder.change([](Scratch& own) { remove_all(own.path() / "run/step-3/run"); });
  EXPECT_EQ(series.resume(sampler.state), 2);
  EXPECT_EQ(sampler.scalar, 2.5);
}

// transformers, vLLM and PyTorch's reader take some or all of the safetensors files at the top.
TEST_F(Format, OnlyTheModelLiesAtTheTopAndEachOtherSectionIsAFolderOfWeights) {
  Versioned model(context);
  const Versioned ema(context);
  ema.set(2);
  model.state.add("ema", "v", ema.tensor);
  save(model.at(1), folder / "c");
  EXPECT_EQ(files_below(folder / "c"),
            (Names{"ema/model.safetensors", "meshard.json", "model.safetensors"}));
  const Versioned reader(context);
  for (const char* part : {"c/ema", "c/ema/", "c/ema/model.safetensors"}) {
    load(reader.at(-1), folder / part, {.verify_first = true});
    EXPECT_EQ(reader.value(), 2);
  }
  EXPECT_EQ(reader.load_from(folder / "c"), 1);
}

TEST_F(Format, TheDefaultBlockIsAMultipleOfTheFileSystems) {
  constexpr std::uint64_t kMiB = 1 << 20;
  for (const auto& [of_file_system, chosen] : {std::pair<std::uint64_t, std::uint64_t>{1, 2 * kMiB},
                                               {4096, 2 * kMiB},
                                               {4 * kMiB, 4 * kMiB},
                                               {16 * kMiB, 16 * kMiB},
                                               {3 * kMiB / 2, 3 * kMiB},
                                               {1024 * kMiB, 2 * kMiB}}) {
    EXPECT_EQ(detail::default_block_bytes(of_file_system), chosen);
  }
  const Versioned model(context);
  save(model.at(3), folder / "new/c");
  struct stat status{};
  ASSERT_EQ(stat((folder / "new/c/model.safetensors").c_str(), &status), 0);
  EXPECT_EQ(detail::file_system_block(folder / "new/other/c"), status.st_blksize);
  EXPECT_EQ(detail::read_manifest(folder / "new/c").block_bytes,
            detail::default_block_bytes(status.st_blksize));
  save(model.at(4), folder / "new/c", {.block_bytes = 192});
  EXPECT_EQ(model.load_from(folder / "new/c"), 4);
}

TEST_F(Format, AnEmptyTensorThatCouldNotBeLoadedIsNotSaved) {
  const auto round_trip = [&](std::int64_t rows) {
    Entries empty({{"empty", {rows, 0}, {}, {nullptr, 0, DType::c128}}});
    StateDict state(world);
    state.add("model", empty);
    save(state, folder / "c");
    load(state, folder / "c");
  };
  round_trip(std::int64_t{1} << 53);
  EXPECT_TRUE(
      refused({"the save to", "too many elements"}, [&] { round_trip(std::int64_t{1} << 54); }));
}

TEST_F(Format, DamageToAnyFileIsTheSameErrorOnAllRanksAndNamesIt) {
  for (const std::string name : {"model-00001-of-00002.safetensors", "run/model.safetensors",
                                 "extra_state/model.safetensors", "meshard.json"}) {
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
  std::string flipped = read_file(fixture / "run/model.safetensors");
  flipped.back() ^= 1;
  EXPECT_TRUE(mentions(error_after("run/model.safetensors", flipped),
                       {"run/model.safetensors is damaged", "checksum", "partly overwritten"}));
  StateDict part(world);
  part.add_values("any", "flags", sampler.flags);
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"checksum"},
                    [&] { load(part, folder / "c/run/model.safetensors", {.strict = false}); }));
}

TEST_F(Format, TheManifestMayPassThroughAnEditorButNotBeNewer) {
  std::string text = "\xEF\xBB\xBF";
  for (const char letter : read_file(fixture / "meshard.json")) {
    text += letter == '\n' ? "\r\n" : std::string(1, letter);
  }
  EXPECT_EQ(error_after("meshard.json", text), "");
  EXPECT_EQ(error_after("config.json", "edited"), "");
  EXPECT_TRUE(mentions(error_after("meshard.json", R"({"format": "meshard", "version": 3})"),
                       {"format version 3", "newer meshard"}));
}

TEST_F(Format, LoadsThroughLinksAsInTheHuggingFaceCache) {
  folder.change([&](Scratch& own) {
    for (const std::string& name : files_below(fixture)) {
      const std::filesystem::path link = own.path() / "snapshot" / name;
      create_directories(link.parent_path());
      create_symlink(
          relative(own.put("blobs/of " + name, read_file(fixture / name)), link.parent_path()),
          link);
    }
  });
  load(sampler.state, folder / "snapshot/");
  EXPECT_EQ(sampler.scalar, 2.5);
}

}  // namespace
}  // namespace meshard::test
