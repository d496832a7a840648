// Saves of values that several ranks hold.

#include <numeric>

#include "checkpoint/helpers.hpp"
#include "fsdp/helpers.hpp"

namespace meshard::test {
namespace {

class SavedReplicas : public WithContext {
 protected:
  /// The whole tensor in a checkpoint.
  std::vector<double> stored(const std::string& section, const std::string& name,
                             const Shape& shape) {
    std::vector<double> values(element_count(shape));
    Entries whole({{name, shape, {{Shape(shape.size(), 0), shape}}, values}});
    StateDict reader(world);
    reader.add(section, whole);
    load(reader, folder / "c", {.strict = false});
    return values;
  }

  testing::AssertionResult is_refused(std::initializer_list<std::string> parts,
                                      const SaveOptions& options = {}) {
    return fails(ErrorCode::mismatch, parts, [&] { save(state, folder / "c", options); });
  }

  SharedFolder folder;
  StateDict state{world};
};

TEST_F(SavedReplicas, ThatDifferInOneElementReplaceNothing) {
  NEEDS_RANKS(size > 1);
  constexpr std::int64_t kCount = 2'000'000;
  const DistTensor tensor(flat_mesh(context), {kCount}, DType::f32, {});
  state.add("model", "big", tensor);
  tensor.fill_uniform(1);
  save(state, folder / "c");
  const std::string manifest = read_file(folder / "c/meshard.json");

  if (rank == size - 1) write(std::vector{7.0}, tensor.local().slice(kCount - 1, 1));
  const std::string ranks = "ranks 0 and " + std::to_string(size - 1);
  EXPECT_TRUE(is_refused({ranks, "different values of \"big\"", "take_first"}));
  EXPECT_TRUE(fails(ErrorCode::mismatch, {ranks}, [&] { save_async(state, folder / "c"); }));
  EXPECT_TRUE(fails(ErrorCode::mismatch, {ranks}, [&] { std::ignore = get_whole(state, 0); }));
  EXPECT_EQ(folder.list(), Names{"c"});
  EXPECT_EQ(read_file(folder / "c/meshard.json"), manifest);

  save(state, folder / "c", {.replicas = Replicas::take_first});
  EXPECT_EQ(read_file(folder / "c/meshard.json"), manifest);
}

TEST_F(SavedReplicas, TheFirstIsTakenWholeWhateverItsRanks) {
  NEEDS_RANKS(size > 1);
  // Where there are 4 or 6, the lowest ranks of the two shards lie in different replicas.
  std::vector<int> order(size);
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[1], order[size - 1]);
  std::swap(order[0], order[1]);
  const Mesh mesh(context, {{"rep", kRest}, {"dp", size % 2 == 0 && size > 2 ? 2 : 1}},
                  {.ranks = order});
  Fsdp model(mesh, {.replicate = {"rep"}});
  const Unit unit = model.add_unit("u");
  const Param w = unit.add("w", {30, 7});
  const DistTensor mean(mesh, {4, 50}, DType::f32, {{}, {"dp"}});
  model.add_buffer("mean", mean);
  model.build();
  const double first = 1000.0 * mesh.coordinate("rep");
  set_value(w, ramp(w, first));
  mean.fill([&](Index at) { return first + static_cast<double>((50 * at[0]) + at[1]); });
  double own = rank + 5;
  Entries unplaced({{"own", {}, {Box()}, {&own, 1}}});
  state.add("model", model);
  state.add("run", unplaced);

  EXPECT_TRUE(is_refused({"hold different values of"}));
  save(state, folder / "c", {.block_bytes = 64, .replicas = Replicas::take_first});
  const std::vector<double> counting = ramp(w, 0);
  EXPECT_EQ(stored("model", "u.w", w.shape()), counting);
  EXPECT_EQ(stored("model", "mean", mean.shape()),
            std::vector(counting.begin(), counting.begin() + 200));
  EXPECT_EQ(stored("run", "own", {}), std::vector{5.0});
}

TEST_F(SavedReplicas, AForgottenPartialGradShows) {
  NEEDS_RANKS(size > 1);
  Fsdp model(flat_mesh(context), {.tensor_parallel = {"dp"}});
  const Unit unit = model.add_unit("u");
  const Param norm = unit.add("norm", {5});
  model.build();
  Sgd optimizer(model);
  unit.backward([&](const Pass& pass) { write(ramp(norm, rank), pass.grad(norm)); });
  model.finish_backward();
  optimizer.step();
  state.add("model", model);
  EXPECT_TRUE(is_refused({"ranks 0 and 1", "\"u.norm\"", "partial_grad"}));
}

TEST_F(SavedReplicas, BoxesThatOverlapInPartAreComparedWhereTheyDo) {
  NEEDS_RANKS(size > 1);
  // Each rank has three columns, the last of which is the next rank's first.
  std::vector<float> values;
  const int first_column = 2 * rank;
  for (const int row : {0, 100}) {
    for (const int column : {0, 1, 2})
      values.push_back(static_cast<float>(row + first_column + column));
  }
  Entries strips({{"strips", {2, (2 * size) + 1}, {{{0, first_column}, {2, 3}}}, values}});
  state.add("model", strips);
  save(state, folder / "c");
  if (rank == size - 1) values[4] = -1;
  save(state, folder / "c");
  if (rank == size - 1) values[3] = -1;
  const std::string ranks =
      "ranks " + std::to_string(size - 2) + " and " + std::to_string(size - 1);
  EXPECT_TRUE(is_refused({ranks, "\"strips\""}));
  EXPECT_TRUE(is_refused({ranks, "is_duplicate"}, {.replicas = Replicas::take_first}));
}

TEST_F(SavedReplicas, EveryMeshThatHasANameIsCompared) {
  NEEDS_RANKS(size > 1);
  const DistTensor tensor(Mesh(context, {{"pp", kRest}, {"dp", 1}}).submesh({"dp"}), {9},
                          DType::f32, {});
  tensor.fill_uniform(rank == size - 1 ? 2 : 1);
  state.add("model", "layer.0", tensor);
  EXPECT_TRUE(is_refused({"\"layer.0\"", "names of its own"}));
  EXPECT_TRUE(is_refused({"\"layer.0\"", "names of its own"}, {.replicas = Replicas::take_first}));
}

}  // namespace
}  // namespace meshard::test
