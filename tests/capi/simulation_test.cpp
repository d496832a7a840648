// Decompositions, halos and exact sums.

#include <span>

#include "capi/helpers.hpp"

namespace meshard::test {
namespace {

using CellIndex = std::array<std::int64_t, 2>;

struct GhostSetup {
  CellIndex width;
  std::array<int, 2> periodic;
  int corners = 0;

  [[nodiscard]] meshard_tensor_options options() const {
    meshard_tensor_options result = MESHARD_TENSOR_OPTIONS_INIT;
    result.ghost_width = width.data();
    result.periodic = periodic.data();
    result.corners = corners;
    return result;
  }
};

constexpr GhostSetup kFaces = {.width = {2, 1}, .periodic = {1, 0}};
constexpr GhostSetup kTorus = {.width = {1, 2}, .periodic = {1, 1}, .corners = 1};

/// The tensors have the fixture's shape, and their rows are cut. From 6 ranks on, some are empty.
class CSimulation : public WithCContext {
 protected:
  static constexpr const char* kSplit = "x:balanced,-";

  /// Its cells count from 1, and its ghost cells are 0.
  meshard_tensor* field(const GhostSetup& ghosts) {
    const meshard_tensor_options options = ghosts.options();
    meshard_tensor* const tensor = matrix(kSplit, &options);
    EXPECT_OK(meshard_tensor_scatter(tensor, on_host(numbered), 0));
    return tensor;
  }

  static meshard_view storage_of(const meshard_tensor* tensor) {
    meshard_view view = meshard_no_view();
    CellIndex strides{};
    EXPECT_OK(meshard_tensor_storage(tensor, &view, strides.data()));
    return view;
  }

  [[nodiscard]] meshard_box part_of(int holder) const {
    meshard_box box{};
    EXPECT_OK(meshard_box_of(mesh, kShape.data(), 2, kSplit, holder, &box));
    return box;
  }

  /// For each element of a rank's storage, the number of the cell that it stands for, or 0.
  [[nodiscard]] Floats filled(const GhostSetup& ghosts, int holder) const {
    const meshard_box box = part_of(holder);
    Floats cells;
    if (box.shape[0] == 0) return cells;
    for (std::int64_t i = -ghosts.width[0]; i < box.shape[0] + ghosts.width[0]; ++i) {
      for (std::int64_t j = -ghosts.width[1]; j < kShape[1] + ghosts.width[1]; ++j) {
        const std::int64_t row = (box.offset[0] + i + kShape[0]) % kShape[0];
        const std::int64_t column = (j + kShape[1]) % kShape[1];
        const bool is_corner = (i < 0 || i >= box.shape[0]) && column != j;
        const bool is_left_out = (row != box.offset[0] + i && ghosts.periodic[0] == 0) ||
                                 (column != j && ghosts.periodic[1] == 0) ||
                                 (is_corner && ghosts.corners == 0);
        cells.push_back(is_left_out ? 0 : numbered[(row * kShape[1]) + column]);
      }
    }
    return cells;
  }

  /// The whole tensor after a fill and an add.
  [[nodiscard]] Floats added(const GhostSetup& ghosts) const {
    Floats whole(numbered.size());
    for (int holder = 0; holder < size; ++holder) {
      for (const float number : filled(ghosts, holder)) {
        if (number > 0) whole[static_cast<std::size_t>(number) - 1] += number;
      }
    }
    return whole;
  }

  meshard_halo* plan_for(std::span<const meshard_tensor* const> fields) {
    meshard_halo* plan = nullptr;
    EXPECT_OK(meshard_halo_create(fields.data(), fields.size(), &plan));
    return kept(plan, meshard_halo_destroy);
  }

  meshard_status create_with(const meshard_tensor_options& options) {
    meshard_tensor* tensor = nullptr;
    const meshard_status status =
        meshard_tensor_create(mesh, kShape.data(), 2, MESHARD_F32, kSplit, &options, &tensor);
    kept(tensor, meshard_tensor_destroy);
    return status;
  }

  Floats numbered = sequence(kShape[0] * kShape[1], 1);
};

TEST_F(CSimulation, ChooseAGrid) {
  const std::array<std::int64_t, 3> shape = {10, 100, 400};
  std::array<int, 3> sizes = {MESHARD_REST, MESHARD_REST, MESHARD_REST};
  EXPECT_OK(meshard_choose_grid(shape.data(), 3, 16, sizes.data()));
  EXPECT_EQ(sizes, (std::array{1, 2, 8}));
  sizes = {MESHARD_REST, MESHARD_REST, 2};
  EXPECT_OK(meshard_choose_grid(shape.data(), 3, 16, sizes.data()));
  EXPECT_EQ(sizes, (std::array{1, 8, 2}));
  EXPECT_TRUE(is_refusal(meshard_choose_grid(shape.data(), 3, 6, sizes.data()),
                         {"no grid", "has 6 ranks"}));
  EXPECT_TRUE(is_refusal(meshard_choose_grid(shape.data(), 3, 6, nullptr), {"`sizes` is NULL"}));
  EXPECT_TRUE(is_refusal(meshard_choose_grid(nullptr, 3, 6, sizes.data()), {"`shape` is NULL"}));
}

TEST_F(CSimulation, FindNeighbors) {
  int other = 0;
  EXPECT_OK(meshard_mesh_neighbor(mesh, "x", 1, 0, &other));
  EXPECT_EQ(other, rank + 1 < size ? rank + 1 : MESHARD_NOBODY);
  EXPECT_OK(meshard_mesh_neighbor(mesh, "x", -1, 1, &other));
  EXPECT_EQ(other, (rank + size - 1) % size);
  EXPECT_TRUE(is_refusal(meshard_mesh_neighbor(mesh, "z", 1, 0, &other), {"\"z\""}));
  EXPECT_TRUE(is_refusal(meshard_mesh_neighbor(mesh, nullptr, 1, 0, &other), {"`axis` is NULL"}));
  EXPECT_TRUE(is_refusal(meshard_mesh_neighbor(mesh, "x", 1, 0, nullptr), {"`rank` is NULL"}));
}

TEST_F(CSimulation, FindOwnersOfBalancedParts) {
  const meshard_tensor* const tensor = field(kFaces);
  const auto owner_of = [&](CellIndex index) {
    int owner = -1;
    EXPECT_OK(meshard_tensor_owner_of(tensor, index.data(), &owner));
    return owner;
  };
  for (int holder = 0; holder < size; ++holder) {
    const meshard_box box = part_of(holder);
    EXPECT_EQ(box.shape[0], (kShape[0] + size - 1 - holder) / size);
    for (std::int64_t row = 0; row < box.shape[0]; ++row)
      EXPECT_EQ(owner_of({box.offset[0] + row, 2}), holder);
  }
  EXPECT_EQ(owner_of({-1, 0}), std::min(size - 1, 4));
  EXPECT_EQ(owner_of({0, 3}), MESHARD_NOBODY);
  int owner = 0;
  EXPECT_TRUE(is_refusal(meshard_tensor_owner_of(tensor, nullptr, &owner), {"`index` is NULL"}));
}

TEST_F(CSimulation, FillAndAddGhostCells) {
  for (const GhostSetup& ghosts : {kFaces, kTorus, GhostSetup{{1, 1}, {1, 1}}}) {
    const meshard_tensor* const tensor = field(ghosts);
    EXPECT_OK(meshard_tensor_fill_ghosts(tensor));
    EXPECT_EQ(floats_in(storage_of(tensor)), filled(ghosts, rank));
    EXPECT_OK(meshard_tensor_add_ghosts(tensor));
    EXPECT_EQ(whole_of(tensor), added(ghosts));
  }
}

TEST_F(CSimulation, WrapMemoryWithGhostCells) {
  const meshard_box box = part_of(rank);
  const Floats expected = filled(kTorus, rank);
  const meshard_tensor_options options = kTorus.options();
  const auto wrap = [&](meshard_view memory, meshard_tensor** tensor) {
    return meshard_tensor_wrap(mesh, kShape.data(), 2, kSplit, memory, std::data(box.shape),
                               nullptr, &options, tensor);
  };
  const meshard_view memory = zeros(expected.size());
  meshard_tensor* tensor = nullptr;
  EXPECT_OK(wrap(memory, &tensor));
  EXPECT_OK(meshard_tensor_scatter(kept(tensor, meshard_tensor_destroy), on_host(numbered), 0));
  EXPECT_OK(meshard_tensor_fill_ghosts(tensor));
  EXPECT_EQ(floats_in(memory), expected);

  meshard_view storage = meshard_no_view();
  CellIndex strides{};
  EXPECT_OK(meshard_tensor_storage(tensor, &storage, strides.data()));
  if (!expected.empty()) {
    EXPECT_EQ(storage.data, memory.data);
    EXPECT_EQ(strides, (CellIndex{7, 1}));
  }
  EXPECT_TRUE(is_refusal(meshard_tensor_storage(tensor, &storage, nullptr), {"`strides` is NULL"}));
  EXPECT_TRUE(is_refusal(wrap(zeros(box.shape[0] * box.shape[1]), &tensor),
                         {"the memory holds", "ghost widths [1, 2]"}));
}

TEST_F(CSimulation, RunAPlanWholeOrInHalvesWithAndWithoutAStream) {
  const std::array<const meshard_tensor*, 2> model = {field(kFaces), field(kTorus)};
  const meshard_halo* const plan = plan_for(model);
  meshard_stream* stream = nullptr;
  EXPECT_OK(meshard_stream_create(context, "halos", nullptr, &stream));
  kept(stream, meshard_stream_destroy);
  for (const int way : {0, 1, 2, 3}) {
    SCOPED_TRACE(way);
    const bool in_halves = way >= 2;
    meshard_call_options options = MESHARD_CALL_OPTIONS_INIT;
    if (way % 2 == 1) options.stream = stream;
    const std::array<const meshard_tensor*, 2> fields = {field(kFaces), field(kTorus)};
    const auto run = [&](auto* whole, auto* first_half) {
      EXPECT_OK((in_halves ? first_half : whole)(plan, fields.data(), 2, &options));
      if (in_halves) {
        EXPECT_OK(meshard_halo_finish(plan, &options));
      }
      EXPECT_OK(meshard_stream_synchronize(stream));
    };
    run(meshard_halo_fill, meshard_halo_begin_fill);
    EXPECT_EQ(floats_in(storage_of(fields[0])), filled(kFaces, rank));
    EXPECT_EQ(floats_in(storage_of(fields[1])), filled(kTorus, rank));
    run(meshard_halo_add, meshard_halo_begin_add);
    EXPECT_EQ(whole_of(fields[0]), added(kFaces));
    EXPECT_EQ(whole_of(fields[1]), added(kTorus));
  }
}

TEST_F(CSimulation, ListAPlansNeighbors) {
  const std::array<const meshard_tensor*, 1> fields = {field({{1, 1}, {0, 0}})};
  const meshard_halo* const plan = plan_for(fields);
  const int holders = std::min(size, 5);
  std::vector<int> expected;
  if (rank > 0 && rank < holders) expected.push_back(rank - 1);
  if (rank + 1 < holders) expected.push_back(rank + 1);
  const int* ranks = nullptr;
  std::size_t count = 0;
  EXPECT_OK(meshard_halo_neighbors(plan, &ranks, &count));
  EXPECT_EQ(std::vector(ranks, ranks + count), expected);
  EXPECT_TRUE(is_refusal(meshard_halo_neighbors(plan, &ranks, nullptr), {"`count` is NULL"}));
  EXPECT_TRUE(is_refusal(meshard_halo_neighbors(plan, nullptr, &count), {"`ranks` is NULL"}));
}

TEST_F(CSimulation, RefuseGhostWidthsThatCannotBeRight) {
  EXPECT_TRUE(is_refusal(create_with(GhostSetup{{1, -1}, {}}.options()),
                         {"the ghost width of dimension 1 is -1"}));
  EXPECT_TRUE(is_refusal(create_with(GhostSetup{{17, 1}, {}}.options()),
                         {"the ghost width of dimension 0 is 17"}));
  meshard_tensor_options options = kTorus.options();
  options.ghost_width = nullptr;
  EXPECT_TRUE(is_refusal(create_with(options), {"have no width"}));
  // A program from before these fields has a shorter struct, and whatever follows it.
  options.struct_size = offsetof(meshard_tensor_options, ghost_width);
  EXPECT_OK(create_with(options));
}

TEST_F(CSimulation, RefuseRunsThatDoNotFitThePlan) {
  const std::array<const meshard_tensor*, 2> fields = {field(kFaces), nullptr};
  const meshard_halo* const plan = plan_for(std::span(fields).first(1));
  const meshard_tensor* const plain = matrix(kSplit);
  const meshard_tensor* const wider = field(kTorus);
  meshard_halo* other = nullptr;
  EXPECT_TRUE(is_refusal(meshard_halo_create(&plain, 1, &other), {"has no ghost cells"}));
  EXPECT_TRUE(is_refusal(meshard_halo_create(nullptr, 0, &other), {"at least one tensor"}));
  EXPECT_TRUE(is_refusal(meshard_halo_create(&wider, 1, nullptr), {"`plan` is NULL"}));
  EXPECT_TRUE(is_refusal(meshard_tensor_fill_ghosts(nullptr), {"`tensor` is NULL"}));
  EXPECT_TRUE(is_refusal(meshard_halo_fill(nullptr, fields.data(), 1, nullptr),
                         {"meshard_halo_fill: `plan` is NULL"}));
  EXPECT_TRUE(is_refusal(meshard_halo_add(plan, nullptr, 1, nullptr),
                         {"meshard_halo_add: `fields` is NULL"}));
  EXPECT_TRUE(is_refusal(meshard_halo_fill(plan, fields.data(), 2, nullptr), {"`field` is NULL"}));
  EXPECT_TRUE(is_refusal(meshard_halo_fill(plan, &wider, 1, nullptr), {"but the plan is for"}));
  EXPECT_TRUE(
      gives(meshard_halo_finish(plan, nullptr), MESHARD_ERROR_MISUSE, {"no run to finish"}));
  meshard_call_options tagged = MESHARD_CALL_OPTIONS_INIT;
  tagged.send_tag = 1;
  EXPECT_TRUE(is_refusal(meshard_halo_fill(plan, fields.data(), 1, &tagged), {"`send_tag`"}));

  EXPECT_OK(meshard_halo_fill(plan, fields.data(), 1, nullptr));
  EXPECT_EQ(floats_in(storage_of(fields[0])), filled(kFaces, rank));
}

TEST_F(CSimulation, EvaluateStatistics) {
  const meshard_tensor* const counting = field(kFaces);
  const meshard_tensor* const sparse = field(kTorus);
  Floats whole(numbered.size());
  whole[5] = whole[9] = 4;
  whole[13] = -7;
  EXPECT_OK(meshard_tensor_scatter(sparse, on_host(whole), 0));
  EXPECT_OK(meshard_tensor_fill_ghosts(sparse));
  const std::array<meshard_statistic, 7> wanted = {{{MESHARD_STATISTIC_SUM, sparse, nullptr},
                                                    {MESHARD_STATISTIC_MEAN, counting, nullptr},
                                                    {MESHARD_STATISTIC_DOT, sparse, counting},
                                                    {MESHARD_STATISTIC_NORM, sparse, nullptr},
                                                    {MESHARD_STATISTIC_MAX_NORM, sparse, nullptr},
                                                    {MESHARD_STATISTIC_MIN, sparse, nullptr},
                                                    {MESHARD_STATISTIC_MAX, sparse, nullptr}}};
  const std::array<double, 7> expected = {1, 8, (4 * 6) + (4 * 10) - (7 * 14), 9, 7, -7, 4};
  const std::array<CellIndex, 7> places = {
      {{-1, -1}, {-1, -1}, {-1, -1}, {-1, -1}, {4, 1}, {4, 1}, {1, 2}}};
  std::array<meshard_statistic_value, 7> values{};
  EXPECT_OK(meshard_evaluate(wanted.data(), wanted.size(), values.data()));
  for (std::size_t index = 0; index < values.size(); ++index) {
    EXPECT_EQ(values[index].value, expected[index]) << index;
    EXPECT_EQ(values[index].imaginary, 0) << index;
    EXPECT_EQ((CellIndex{values[index].place[0], values[index].place[1]}), places[index]) << index;
  }

  whole.front() = 1e30F;
  whole.back() = -1e30F;
  EXPECT_OK(meshard_tensor_scatter(sparse, on_host(whole), 0));
  EXPECT_OK(meshard_evaluate(wanted.data(), 1, values.data()));
  EXPECT_EQ(values[0].value, 1);
}

TEST_F(CSimulation, SumComplexNumbers) {
  const std::int64_t length = 2;
  const std::array<double, 4> parts = {1, 2, 3, 5};
  meshard_tensor* tensor = nullptr;
  EXPECT_OK(meshard_tensor_create(mesh, &length, 1, MESHARD_C128, "x", nullptr, &tensor));
  EXPECT_OK(meshard_tensor_scatter(kept(tensor, meshard_tensor_destroy),
                                   meshard_host_view(parts.data(), 2, MESHARD_C128), 0));
  const meshard_statistic sum = {MESHARD_STATISTIC_SUM, tensor, nullptr};
  meshard_statistic_value value{};
  EXPECT_OK(meshard_evaluate(&sum, 1, &value));
  EXPECT_EQ(value.value, 4);
  EXPECT_EQ(value.imaginary, 7);
}

TEST_F(CSimulation, RefuseStatisticsThatAreIncomplete) {
  const meshard_tensor* const tensor = matrix(kSplit);
  meshard_statistic_value value{};
  const auto evaluate_one = [&](meshard_statistic wanted) {
    return meshard_evaluate(&wanted, 1, &value);
  };
  EXPECT_TRUE(is_refusal(evaluate_one({MESHARD_STATISTIC_DOT, tensor, nullptr}),
                         {"meshard_evaluate: `other` is NULL"}));
  EXPECT_TRUE(
      is_refusal(evaluate_one({MESHARD_STATISTIC_SUM, nullptr, nullptr}), {"`tensor` is NULL"}));
  EXPECT_TRUE(is_refusal(evaluate_one({-1, tensor, nullptr}), {"kind of statistic is unknown"}));
  EXPECT_TRUE(is_refusal(meshard_evaluate(nullptr, 1, &value), {"`statistics` is NULL"}));
  const meshard_statistic sum = {MESHARD_STATISTIC_SUM, tensor, nullptr};
  EXPECT_TRUE(is_refusal(meshard_evaluate(&sum, 1, nullptr), {"`values` is NULL"}));
  EXPECT_OK(meshard_evaluate(nullptr, 0, nullptr));
}

}  // namespace
}  // namespace meshard::test
