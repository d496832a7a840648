// What is saved on one mesh comes back on any other.

#include <numeric>

#include "checkpoint/drawn_tensor.hpp"
#include "checkpoint/files/catalog.hpp"
#include "checkpoint/helpers.hpp"

namespace meshard::test {
namespace {

double value_at(const Shape& shape, Index at, int salt) {
  std::int64_t flat = salt;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) flat = (flat * shape[dim]) + at[dim];
  return static_cast<double>(flat % 251);
}

std::vector<double> all_values(const Shape& shape, int salt) {
  std::vector<double> values(element_count(shape));
  for (std::int64_t flat = 0; flat < std::ssize(values); ++flat) {
    values[flat] = static_cast<double>(((salt * std::ssize(values)) + flat) % 251);
  }
  return values;
}

class Reshard : public Placed {
 protected:
  void expect_values(const std::vector<Drawn>& tensors) const {
    for (int salt = 0; salt < std::ssize(tensors); ++salt) {
      const Drawn& each = tensors[salt];
      std::vector<double> whole(element_count(each.spread.shape));
      each.tensor.all_gather(whole);
      if (each.spread.coordinate(rank, each.spread.grid.axes[0].name) < 0) continue;
      EXPECT_EQ(whole, all_values(each.spread.shape, salt)) << each.spread;
    }
  }

  /// The files are read without meshard's loader.
  void expect_files(const std::vector<Drawn>& tensors) const {
    const detail::StoredTensors stored = detail::read_section(folder / "c", "model");
    for (int salt = 0; salt < std::ssize(tensors); ++salt) {
      const detail::StoredTensor& each = stored.at(std::to_string(salt));
      const std::string bytes = read_file(each.file).substr(each.begin, each.bytes);
      EXPECT_EQ(each.shape, tensors[salt].tensor.shape());
      const ConstView data(bytes.data(), element_count(each.shape), tensors[salt].tensor.dtype());
      EXPECT_TRUE(holds(data, all_values(each.shape, salt))) << tensors[salt].spread;
    }
  }

  StateDict state_of(std::vector<Drawn>& tensors, const std::vector<Shape>& shapes, bool fills) {
    StateDict state(world);
    tensors.clear();
    for (const Shape& shape : shapes) {
      const int salt = static_cast<int>(tensors.size());
      const Drawn& drawn = tensors.emplace_back(context, random, shape, kFloatDTypes[random() % 4]);
      if (fills) drawn.tensor.fill([&](Index at) { return value_at(shape, at, salt); });
      state.add("model", std::to_string(salt), drawn.tensor);
    }
    return state;
  }

  std::mt19937_64 random{test_seed() + std::hash<std::string>()(GetParam().name)};
  SharedFolder folder;
};

TEST_P(Reshard, RandomLayoutsAndDTypesComeBackFromFilesAndCopies) {
  for (int trial = 0; trial < 2; ++trial) {
    const std::vector shapes = {draw_shape(random, 3000), draw_shape(random, 40),
                                trial == 0 ? Shape{200, 301} : draw_shape(random, 300)};
    std::vector<Drawn> saved;
    const StateDict from = state_of(saved, shapes, /*fills=*/true);
    const SaveOptions options = {
        .file_bytes = random() % 2 == 0 ? 1000U : 1U << 30,
        .block_bytes = std::size_t{trial == 0 ? 16384U : 64U} << random() % 5};
    random() % 2 == 0 ? save(from, folder / "c", options)
                      : save_async(from, folder / "c", options).wait();
    expect_files(saved);

    std::vector<Drawn> loaded;
    load(state_of(loaded, shapes, /*fills=*/false), folder / "c", {.verify_first = trial == 1});
    expect_values(loaded);
    // Without the manifest, each rank reads its own boxes.
    folder.change([](Scratch& own) {
      remove_all(own.path() / "plain");
      copy(own.path() / "c", own.path() / "plain");
      remove(own.path() / "plain/meshard.json");
    });
    load(state_of(loaded, shapes, /*fills=*/false), folder / "plain");
    expect_values(loaded);

    const int root = static_cast<int>(random() % size);
    const StateCopy whole = get_whole(from, root);
    EXPECT_EQ(whole.empty(), rank != root);
    const StateDict to = state_of(loaded, shapes, /*fills=*/false);
    set_whole(to, whole, root);
    const StateCopy shards = get_shards(to);
    for (const Drawn& each : loaded) each.tensor.fill([](Index /*at*/) { return -1; });
    set_shards(to, shards);
    expect_values(loaded);
  }
}

INSTANTIATE_TEST_SUITE_P(, Reshard,
                         testing::Values(placement_named("OneNode"),
                                         placement_named(on_gpu() ? "UnevenNodes"
                                                                  : "UnevenNodesInSmallChunks")),
                         testing::PrintToStringParamName());

class Resharding : public WithContext {
 protected:
  SharedFolder folder;
};

TEST_F(Resharding, SixElementsFromFourRanksLoadOnAnyNumber) {
  NEEDS_RANKS(size >= 4);
  const auto on_first = [&](int ranks,
                            const std::function<void(const DistTensor&, const StateDict&)>& use) {
    std::vector<int> members(ranks);
    std::iota(members.begin(), members.end(), 0);
    const Mesh mesh(context, {{"dp", ranks}}, {.ranks = members});
    if (rank < ranks) {
      const DistTensor tensor(mesh, {6}, DType::f32, {{"dp"}});
      StateDict state(mesh.group("dp"));
      state.add("model", "t", tensor);
      use(tensor, state);
    }
    world.barrier();
  };
  on_first(4, [&](const DistTensor& tensor, const StateDict& state) {
    EXPECT_EQ(tensor.box().shape[0], rank < 3 ? 2 : 0);
    tensor.fill([](Index at) { return 10 + at[0]; });
    save(state, folder / "c");
  });
  for (const int ranks : {1, 3, 4, std::min(size, 5)}) {
    on_first(ranks, [&](const DistTensor& tensor, const StateDict& state) {
      load(state, folder / "c");
      std::vector<double> whole(6);
      tensor.all_gather(whole);
      EXPECT_EQ(whole, (std::vector<double>{10, 11, 12, 13, 14, 15}));
    });
  }
}

TEST_F(Resharding, EachBlockIsReadOnceAndAllRanksShareTheWork) {
  const Mesh mesh(context, {{"dp", kRest}});
  const Shape shape = {600 - (600 % size), 120 - (120 % size)};
  for (const Layout& layout : {Layout(), Layout({Shard(0)}), Layout({Shard(1)})}) {
    StateDict state(world);
    state.add("model", "huge", DistTensor(mesh, shape, DType::f32, layout));
    save(state, folder / "c", {.block_bytes = 1024});
    std::size_t bytes = load(state, folder / "c").bytes_read;
    EXPECT_GT(bytes, sizeof(float) * element_count(shape) / size / 2);
    world.all_reduce({&bytes, 1}, {&bytes, 1});
    EXPECT_EQ(bytes, file_size(folder / "c/model.safetensors"));
  }
}

TEST_F(Resharding, OverlappingBoxesAreSavedAndAGapIsRefused) {
  std::vector<float> values(12);
  std::iota(values.begin(), values.end(), 10 * rank);
  for (const std::int64_t spare : {2, 3}) {
    Entries halos(
        {{"t", {(10 * std::int64_t{size}) + spare}, {{{10 * std::int64_t{rank}}, {12}}}, values}});
    StateDict state(world);
    state.add("model", halos);
    if (spare == 3) {
      EXPECT_TRUE(refused({"no rank holds element " + std::to_string((10 * size) + 2), "\"t\""},
                          [&] { save(state, folder / "gap"); }));
      continue;
    }
    save(state, folder / "c", {.block_bytes = 64});
    std::ranges::fill(values, -1);
    load(state, folder / "c");
    EXPECT_EQ(values[0], 10 * rank);
    EXPECT_EQ(values[11], (10 * rank) + 11);
  }
  EXPECT_EQ(folder.list(), Names{"c"});
}

TEST_F(Resharding, PyTorchsShardsLoadAndMustCoverEachTensor) {
  const Mesh mesh(context, {{"dp", kRest}});
  StateDict state(world);
  for (const auto& [name, stored] : detail::read_section(kTinyGpt2, "model")) {
    state.add("model", name,
              DistTensor(mesh, stored.shape, DType::f64,
                         {Shard(static_cast<int>(stored.shape.size()) - 1)}));
  }
  const std::filesystem::path shards = test_data() / "tiny-gpt2-dcp";
  load(state, shards);
  const StateCopy from_shards = get_shards(state);
  load(state, kTinyGpt2);
  const StateCopy from_whole = get_shards(state);
  for (const auto& [name, value] : from_whole.at("model")) {
    EXPECT_EQ(from_shards.at("model").at(name).bytes, value.bytes) << name;
  }

  for (const std::string number : {"1", "2"}) {
    const std::string name = "shard-0000" + number + "-model-00001-of-00001.safetensors";
    folder.change([&](Scratch& own) {
      own.put(std::filesystem::path(number) / name, read_file(shards / name));
    });
    EXPECT_TRUE(fails(ErrorCode::bad_file, {"a shard's file", "missing", "not touched"},
                      [&] { load(state, folder / number); }));
  }
}

}  // namespace
}  // namespace meshard::test
