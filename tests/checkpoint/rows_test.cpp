// Arrays of which each rank has any number of rows.

#include <fmt/core.h>

#include <numeric>
#include <random>

#include "checkpoint/files/catalog.hpp"
#include "checkpoint/helpers.hpp"

namespace meshard::test {
namespace {

using Counts = std::vector<std::int64_t>;

/// The elements of these rows, of a tensor whose elements are their row-major indices plus `base`.
template <class T = double>
std::vector<T> numbered_rows(std::int64_t first, std::int64_t count, std::int64_t width,
                             std::int64_t base = 0) {
  std::vector<T> values(count * width);
  std::iota(values.begin(), values.end(), static_cast<T>((first * width) + base));
  return values;
}

template <class T = double>
std::vector<T> rows_of_rank(const Counts& counts, int rank, std::int64_t width,
                            std::int64_t base = 0) {
  const std::int64_t first = std::reduce(counts.begin(), counts.begin() + rank);
  return numbered_rows<T>(first, counts[rank], width, base);
}

Counts even_counts(std::int64_t total, int ranks) {
  Counts counts(ranks);
  for (std::int64_t row = 0; row < total; ++row) ++counts[row % ranks];
  return counts;
}

class RowArrays : public WithContext {
 protected:
  RowArrays() {
    state.add_rows("particles", "x", x, {3});
    // 5, 0, 11, 14, ...
    for (int each = 0; each < size; ++each) uneven.push_back(each == 1 ? 0 : 5 + (3 * each));
    total = std::reduce(uneven.begin(), uneven.end());
    x = rows_of_rank(uneven, rank, 3);
  }

  /// Runs the body on the last `ranks` ranks, with their group.
  void on_last(int ranks, const std::function<void(const Group&)>& body) const {
    const bool is_among = rank >= size - ranks;
    const Group part = world.split(is_among ? 1 : 0, rank);
    if (is_among) body(part);
    MPI_Barrier(MPI_COMM_WORLD);
  }

  SharedFolder folder;
  std::filesystem::path path = folder / "saved";
  StateDict state{world};
  std::vector<double> x;
  Counts uneven;
  std::int64_t total = 0;
};

TEST_F(RowArrays, AreOneOrdinaryTensorInRankOrder) {
  save(state, path);
  const DistTensor whole(Mesh(context, {{"dp", kRest}}), {total, 3}, DType::f32, {{}, {"dp"}});
  StateDict other(world);
  other.add("particles", "x", whole);
  load(other, path);
  std::vector<double> values(total * 3);
  whole.all_gather(values);
  EXPECT_EQ(values, numbered_rows(0, total, 3));
}

TEST_F(RowArrays, LoadOnAnyNumberOfRanks) {
  std::mt19937_64 random(test_seed());
  for (int trial = 0; trial < 8; ++trial) {
    const auto savers = static_cast<int>(1 + (random() % size));
    const auto loaders = static_cast<int>(1 + (random() % size));
    const auto width = static_cast<std::int64_t>(1 + (random() % 4));
    Counts counts(savers);
    for (std::int64_t& count : counts)
      count = trial == 0 || random() % 3 == 0 ? 0 : static_cast<std::int64_t>(random() % 50);
    const Counts shares = loaders == savers
                              ? counts
                              : even_counts(std::reduce(counts.begin(), counts.end()), loaders);
    on_last(savers, [&](const Group& group) {
      std::vector speeds = rows_of_rank(counts, group.rank(), width);
      std::vector ids = rows_of_rank<std::int64_t>(counts, group.rank(), 1, 7000);
      StateDict saved(group);
      saved.add_rows("a", "speeds", speeds, {width});
      saved.add_rows("b", "ids", ids);
      save(saved, path, {.block_bytes = 128});
    });
    on_last(loaders, [&](const Group& group) {
      std::vector<float> speeds(9, -1);
      std::vector<std::int64_t> ids;
      StateDict loaded(group);
      loaded.add_rows("a", "speeds", speeds, {width});
      loaded.add_rows("b", "ids", ids);
      EXPECT_EQ(list_tensors(group, path)[1].local_rows, shares[group.rank()]);
      load(loaded, path, {.verify_first = trial % 2 == 0});
      EXPECT_EQ(speeds, rows_of_rank<float>(shares, group.rank(), width)) << trial;
      EXPECT_EQ(ids, rows_of_rank<std::int64_t>(shares, group.rank(), 1, 7000)) << trial;
    });
  }
}

TEST_F(RowArrays, EachRankReadsOnlyItsShare) {
  constexpr std::int64_t kShare = 3000;
  constexpr std::size_t kBlock = 1024;
  on_last(1, [&](const Group& alone) {
    std::vector all = numbered_rows(0, kShare * size, 3);
    StateDict saved(alone);
    saved.add_rows("particles", "x", all, {3});
    save(saved, path, {.block_bytes = kBlock});
  });
  EXPECT_LE(load(state, path).bytes_read, (kShare * 24) + (2 * kBlock));
  EXPECT_EQ(x, numbered_rows(kShare * rank, kShare, 3));

  folder.change([](Scratch& own) {
    copy(own.path() / "saved/particles/model.safetensors", own.path() / "plain.safetensors");
  });
  x.clear();
  EXPECT_EQ(load(state, folder / "plain.safetensors").bytes_read, kShare * 24);
  EXPECT_EQ(x, numbered_rows(kShare * rank, kShare, 3));
}

TEST_F(RowArrays, AnOrdinaryTensorOfTheSameLengthGetsTheSameShares) {
  const DistTensor masses(Mesh(context, {{"dp", kRest}}), {total}, DType::f64, {{"dp"}});
  masses.fill([](Index at) { return static_cast<double>(at[0] + 900); });
  state.add("particles", "mass", masses);
  save(state, path);
  std::vector<double> mass;
  StateDict other(world);
  other.add_rows("particles", "mass", mass);
  load(other, path, {.strict = false});
  EXPECT_EQ(mass, rows_of_rank(uneven, rank, 1, 900));
}

TEST_F(RowArrays, OnlyTheRanksThatAddThemGetShares) {
  NEEDS_RANKS(size > 1);
  save(state, path);
  StateDict other(world);
  if (rank > 0) other.add_rows("particles", "x", x, {3});
  load(other, path);
  if (rank > 0) {
    EXPECT_EQ(x, rows_of_rank(even_counts(total, size - 1), rank - 1, 3));
    x = rows_of_rank(uneven, rank - 1, 3);
  }
  save(other, path);
  const std::vector saved = std::exchange(x, {});
  load(other, path);
  EXPECT_EQ(x, rank > 0 ? saved : std::vector<double>());
}

TEST_F(RowArrays, StructsAreBytesOrColumns) {
  struct Tracer {
    double x;
    std::int32_t id, kind;
    bool operator==(const Tracer&) const = default;
  };
  std::vector<Tracer> tracers(uneven[rank]);
  for (int id = 0; id < uneven[rank]; ++id) tracers[id] = {id + 0.5, id, rank};
  std::vector<std::array<float, 2>> pairs(rank, {1.5F, static_cast<float>(rank)});
  StateDict structs(world);
  structs.add_rows("model", "tracers", tracers);
  structs.add_rows("model", "pairs", pairs, DType::f32);
  save(structs, path);
  const std::vector listed = list_tensors(path);
  EXPECT_EQ(listed[0].shape, (Shape{size * (size - 1) / 2, 2}));
  EXPECT_EQ(std::pair(listed[1].shape, listed[1].dtype_name),
            std::pair(Shape{total, 16}, std::string("u8")));
  const auto saved = std::pair(std::exchange(tracers, {}), std::exchange(pairs, {}));
  load(structs, path);
  EXPECT_EQ(std::pair(tracers, pairs), saved);

  std::vector<std::array<double, 3>> longer(2);
  structs.add_rows("model", "tracers", longer);
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"\"tracers\" as u8", ", 16]", "rows of u8 [24]"},
                    [&] { load(structs, path); }));
  EXPECT_TRUE(refused({"\"pairs\" has 8 bytes", "c128"},
                      [&] { structs.add_rows("model", "pairs", pairs, DType::c128); }));
}

TEST_F(RowArrays, LieOnTheContextsDevice) {
  Buffer buffer;
  View held;
  const auto resize = [&](std::int64_t count) {
    buffer = context.allocate(count * 3, DType::f32);
    held = buffer;
  };
  resize(uneven[rank]);
  const std::vector saved = rows_of_rank<float>(uneven, rank, 3);
  cast(saved, held);
  StateDict on_device(world);
  on_device.add_rows("particles", "x", Rows{DType::f32, {3}, [&] { return held; }, resize});
  save(on_device, path);
  x.clear();
  load(state, path);
  EXPECT_EQ(x, rows_of_rank(uneven, rank, 3));

  x = numbered_rows(rank * 4L, 4, 3, 50);
  save(state, path);
  load(on_device, path);
  std::vector<float> loaded(held.count());
  cast(held, loaded);
  EXPECT_EQ(loaded, numbered_rows<float>(rank * 4L, 4, 3, 50));
}

TEST_F(RowArrays, ASeriesTakesThePresentLengthAndFallsBackFromDamage) {
  const Series series(folder / "run");
  series.save_async(state, 1);
  x = numbered_rows(rank * 40L, 40, 3, 500);
  series.save_async(state, 2);
  x.clear();
  EXPECT_EQ(series.resume(state), 2);
  EXPECT_EQ(x, numbered_rows(rank * 40L, 40, 3, 500));

  folder.change([](Scratch& own) {
    std::string bytes = read_file(own.path() / "run/step-2/particles/model.safetensors");
    bytes.back() ^= 1;
    own.put("run/step-2/particles/model.safetensors", bytes);
  });
  x = {-1, -2, -3};
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"checksum", "was not touched"},
                    [&] { load(state, series.path_of(2), {.verify_first = true}); }));
  EXPECT_EQ(x, (std::vector<double>{-1, -2, -3}));
  EXPECT_EQ(series.resume(state), 1);
  EXPECT_EQ(x, rows_of_rank(uneven, rank, 3));
}

TEST_F(RowArrays, ALoadThatFailsItsChecksLeavesThemAlone) {
  std::vector<std::int32_t> ids(uneven[rank]);
  std::int64_t step = 4;
  state.add_rows("particles", "z", ids);
  state.add_value("particles", "step", step);
  save(state, path);
  x = {-1, -2, -3};
  const auto rejects = [&](ErrorCode code, const std::string& cause) {
    EXPECT_TRUE(fails(code, {cause, "was not touched"}, [&] { load(state, path); }));
    EXPECT_EQ(x, (std::vector<double>{-1, -2, -3}));
  };
  std::vector<double> other;
  state.add_rows("particles", "z", other);
  rejects(ErrorCode::bad_file, "\"z\" as I32, which cannot be read as f64");
  state.add_rows("particles", "z", ids, {2});
  rejects(ErrorCode::bad_file, "rows of i32 [2] are needed");
  std::array<std::int32_t, 4> room{};
  int count = -9;
  state.add_row_buffer("particles", "z", room, {}, count);
  rejects(ErrorCode::invalid_argument,
          fmt::format("\"z\" has room for 4 rows, but this rank's share is 5 of the {}", total));
  EXPECT_EQ(count, -9);

  StateDict scalar(world);
  scalar.add_rows("particles", "step", other);
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"\"step\" as i64 [], but rows"},
                    [&] { load(scalar, path, {.strict = false}); }));
}

TEST_F(RowArrays, BuffersMayShareACountOnlyIfTheirLengthsAgree) {
  std::vector<double> mass = rows_of_rank(uneven, rank, 1, 900);
  state.add_rows("particles", "mass", mass);
  save(state, path);
  std::vector<double> x_room(300, -1);
  std::vector<double> mass_room(100, -1);
  std::size_t count = 77;
  StateDict buffers(world);
  buffers.add_row_buffer("particles", "x", x_room, {3}, count);
  buffers.add_row_buffer("particles", "mass", mass_room, {}, count);
  load(buffers, path);
  EXPECT_EQ(count, uneven[rank]);
  std::vector expected = x;
  expected.resize(300, -1);
  EXPECT_EQ(x_room, expected);

  mass.push_back(1);
  save(state, path);
  EXPECT_TRUE(
      refused({R"("mass" and "x" share one count)", "6 and 5 rows"}, [&] { load(buffers, path); }));
}

TEST_F(RowArrays, ACountThatCannotBeRightIsNamed) {
  const bool is_last = rank == size - 1;
  if (is_last) x.resize(7);
  EXPECT_TRUE(refused({"\"x\" has 7 elements", "rows of 3"}, [&] { save(state, path); }));
  std::vector<double> room(31);
  std::vector<std::int64_t> count(1);
  state.add_row_buffer("particles", "x", room, {3}, count[0]);
  for (const std::int64_t wrong : {std::int64_t{-2}, std::int64_t{11}, INT64_MAX}) {
    count[0] = is_last ? wrong : 10;
    EXPECT_TRUE(refused({fmt::format("count of \"x\" is {},", wrong), "capacity of 10 rows"},
                        [&] { save(state, path); }));
  }
  EXPECT_EQ(folder.list(), Names());

  count[0] = 2;
  save(state, path);
  state.add_rows(
      "particles", "x",
      Rows{DType::f64, {3}, [&] { return View(room).slice(0, 3); }, [](std::int64_t) {}});
  EXPECT_TRUE(refused({"\"x\" was resized to 2 rows, but then had 1"}, [&] { load(state, path); }));
  EXPECT_TRUE(refused({"a row of \"y\"", "[3, 0]"}, [&] { state.add_rows("a", "y", x, {3, 0}); }));
  EXPECT_TRUE(refused({"count of \"y\" must be one integer"},
                      [&] { state.add_row_buffer("a", "y", room, {3}, View(room.data(), 1)); }));
}

TEST_F(RowArrays, RanksMustAgreeOnTheRow) {
  NEEDS_RANKS(size > 1);
  if (rank == 1) state.add_rows("particles", "x", x, {4});
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"ranks 0 and 1", "rows of f64 [3]", "of f64 [4]"},
                    [&] { save(state, path); }));
}

TEST_F(RowArrays, CountsInAManifestThatDoNotAddUpAreRefused) {
  save(state, path);
  for (const Counts& wrong : {Counts{total + 1}, Counts{total, -1}, Counts{INT64_MAX, INT64_MAX}}) {
    folder.change([&](Scratch& own) {
      detail::Manifest manifest = detail::read_manifest(path);
      manifest.sections["particles"].rows["x"] = wrong;
      own.put("saved/meshard.json", detail::to_text(manifest));
    });
    EXPECT_TRUE(
        fails(ErrorCode::bad_file, {"rows of \"x\" do not add up"}, [&] { load(state, path); }));
  }
}

TEST_F(RowArrays, TheSampleThatThreeRanksSavedLoads) {
  std::vector<std::int64_t> ids;
  StateDict sample(world);
  sample.add_rows("particles", "id", ids);
  load(sample, test_data() / "series/step-30", {.strict = false});
  const Counts shares = size == 3 ? Counts{1, 0, 6} : even_counts(7, size);
  EXPECT_EQ(ids, rows_of_rank<std::int64_t>(shares, rank, 1, 3000));
}

TEST_F(RowArrays, AreCopiedInMemory) {
  const StateCopy shards = get_shards(state);
  const StateCopy whole = get_whole(state, size - 1);
  set_whole(state, whole, size - 1);
  EXPECT_EQ(x, rows_of_rank(even_counts(total, size), rank, 3));
  set_shards(state, shards);
  EXPECT_EQ(x, rows_of_rank(uneven, rank, 3));
  state.add_rows("particles", "x", x, {1});
  EXPECT_TRUE(refused({"copy of \"x\"", "rows of [1]"}, [&] { set_shards(state, shards); }));
}

}  // namespace
}  // namespace meshard::test
