// Halo exchanges against a reference that goes cell by cell on one process.

#include <set>

#include "support/spread.hpp"
#include "tensor/encoding.hpp"
#include "tensor/helpers.hpp"

namespace meshard::test {
namespace {

/// A cell of a rank's array, and the element of the whole tensor that it is or stands for.
struct HaloCell {
  std::int64_t element;  ///< -1 for a ghost cell that no exchange touches.
  bool is_ghost;
};

/// In row-major order, with the ghost cells.
std::vector<HaloCell> halo_cells(const Spread& spread, const Ghosts& ghosts, int rank) {
  const Box box = spread.box(rank);
  if (element_count(box.shape) == 0) return {};
  std::vector<HaloCell> cells = {{0, false}};
  for (std::size_t dim = 0; dim < spread.shape.size(); ++dim) {
    const std::int64_t extent = spread.shape[dim];
    std::vector<HaloCell> longer;
    for (const HaloCell& before : cells) {
      for (std::int64_t at = -ghosts.width[dim]; at < box.shape[dim] + ghosts.width[dim]; ++at) {
        const bool is_ghost = at < 0 || at >= box.shape[dim];
        std::int64_t index = box.offset[dim] + at;
        if (ghosts.periodic[dim]) index = (index + (16 * extent)) % extent;
        const bool counts = before.element >= 0 && index >= 0 && index < extent &&
                            (ghosts.corners || !is_ghost || !before.is_ghost);
        longer.push_back(
            {counts ? (before.element * extent) + index : -1, before.is_ghost || is_ghost});
      }
    }
    cells = longer;
  }
  return cells;
}

bool in_one_replica(const Spread& spread, int one, int other) {
  std::set<std::string> cutting;
  for (const auto& cuts : spread.layout.split()) {
    for (const Cut& cut : cuts) cutting.insert(cut.axis);
  }
  return std::ranges::all_of(spread.grid.axes, [&](const Axis& axis) {
    return cutting.contains(axis.name) ||
           spread.coordinate(one, axis.name) == spread.coordinate(other, axis.name);
  });
}

/// A random tensor with ghost cells. Each cell of each rank starts with a value of its own, so
/// replicas differ, and a cell from the wrong replica shows.
class HaloField {
 public:
  HaloField(const Context& context, const Mesh& mesh, const Grid& grid, std::mt19937_64& random,
            std::mt19937_64& own_random)
      : rank_(context.rank()) {
    Shape shape;
    while (shape.empty()) shape = draw_shape(random, random() % 4 == 0 ? 6000 : 200);
    spread_ = Spread::draw(random, grid, shape, {});
    ghosts_.corners = random() % 2 == 0;
    for (std::size_t dim = 0; dim < shape.size(); ++dim) {
      const std::uint64_t widths = shape.size() <= 2 && random() % 3 == 0 ? 17 : 3;
      ghosts_.width.push_back(static_cast<std::int64_t>(random() % widths));
      ghosts_.periodic.push_back(random() % 2 == 0);
    }
    std::int64_t& one_width = ghosts_.width[random() % shape.size()];
    one_width = std::max<std::int64_t>(one_width, 1);
    dtype_ = std::array{DType::f64, DType::f32, DType::i32, DType::i16, DType::c128}[random() % 5];
    make_tensor(context, mesh, random() % 2 == 0, own_random);
  }

  void put(int turn) const {
    const std::vector bytes = bytes_of([&](std::size_t cell) { return start(rank_, cell, turn); });
    cast({bytes.data(), memory_.count(), dtype_}, memory_);
  }

  [[nodiscard]] testing::AssertionResult is_right(int turn, bool was_added) const {
    // By element: its owner's value, or the sum of all cells that stand for it.
    std::vector<double> whole(element_count(spread_.shape));
    for (const int other : spread_.grid.ranks) {
      if (!in_one_replica(spread_, rank_, other)) continue;
      const std::vector cells = halo_cells(spread_, ghosts_, other);
      for (std::size_t cell = 0; cell < cells.size(); ++cell) {
        if (cells[cell].element >= 0 && (was_added || !cells[cell].is_ghost))
          whole[cells[cell].element] += start(other, cell, turn);
      }
    }
    const std::vector cells = halo_cells(spread_, ghosts_, rank_);
    const std::vector expected = bytes_of([&](std::size_t cell) {
      const bool is_written = cells[cell].element >= 0 && cells[cell].is_ghost != was_added;
      return is_written ? whole[cells[cell].element] : start(rank_, cell, turn);
    });
    std::vector<std::uint8_t> actual(memory_.bytes());
    cast(memory_, {actual.data(), memory_.count(), dtype_});
    if (actual == expected) return testing::AssertionSuccess();
    return testing::AssertionFailure()
           << "byte " << std::ranges::mismatch(actual, expected).in1 - actual.begin()
           << " is wrong on rank " << rank_ << ", in " << spread_ << " of " << name_of(dtype_)
           << " with the widths " << testing::PrintToString(ghosts_.width);
  }

  DistTensor tensor;

 private:
  static double start(int rank, std::size_t cell, int turn) {
    return static_cast<double>(((cell * 7919) + (rank * 131UL) + (turn * 17UL)) % 1009);
  }

  /// Wrapped memory has gaps, and its dimensions in any order.
  void make_tensor(const Context& context, const Mesh& mesh, bool wraps,
                   std::mt19937_64& own_random) {
    const Shape part = spread_.box(rank_).shape;
    LocalArray array{.data = {}, .shape = part, .strides = Shape(part.size()), .ghosts = ghosts_};
    if (wraps) {
      std::vector<std::size_t> order(part.size());
      std::iota(order.rbegin(), order.rend(), 0);
      if (own_random() % 3 == 0) std::ranges::shuffle(order, own_random);
      std::int64_t reach = own_random() % 8 == 0 ? 2 : 1;
      for (const std::size_t dim : order) {
        array.strides[dim] = reach;
        reach *= part[dim] + (2 * ghosts_.width[dim]) + static_cast<std::int64_t>(own_random() % 2);
      }
      array.first = static_cast<std::int64_t>(own_random() % 3);
      buffer_ = context.allocate(array.first + reach + 1, dtype_);
      memory_ = array.data = buffer_;
      tensor = DistTensor::wrap(mesh, spread_.shape, spread_.layout, array);
    } else {
      tensor = DistTensor(mesh, spread_.shape, dtype_, spread_.layout, {.ghosts = ghosts_});
      memory_ = tensor.storage_with_ghosts();
    }
    if (element_count(part) == 0) return;
    places_ = {array.first};
    for (std::size_t dim = 0; dim < part.size(); ++dim) {
      std::vector<std::int64_t> longer;
      for (const std::int64_t before : places_) {
        for (int index = 0; index < part[dim] + (2 * ghosts_.width[dim]); ++index)
          longer.push_back(before + (index * tensor.strides()[dim]));
      }
      places_ = longer;
    }
  }

  template <class ValueOf>
  [[nodiscard]] std::vector<std::uint8_t> bytes_of(ValueOf value_of) const {
    std::vector<std::uint8_t> bytes(memory_.bytes(), 0x5B);
    for (std::size_t cell = 0; cell < places_.size(); ++cell)
      encode(value_of(cell), dtype_, &bytes[places_[cell] * size_of(dtype_)]);
    return bytes;
  }

  int rank_;
  Spread spread_;
  Ghosts ghosts_;
  DType dtype_{};
  Buffer buffer_;
  View memory_;
  std::vector<std::int64_t> places_;
};

/// The forms are the whole call, its halves, and the tensors' own calls.
void exchange_in_form(std::uint64_t form, const HaloExchange& halo, Fields tensors, bool adds,
                      const CallOptions& options) {
  if (form == 2) {
    for (const DistTensor& tensor : tensors) adds ? tensor.add_ghosts() : tensor.fill_ghosts();
  } else if (form == 0) {
    adds ? halo.add(tensors, options) : halo.fill(tensors, options);
  } else {
    adds ? halo.begin_add(tensors, options) : halo.begin_fill(tensors, options);
    halo.finish(options);
  }
}

using RandomHalos = Placed;

// Each rank chooses for itself between the whole call and its halves, and a stream or none.
TEST_P(RandomHalos, MatchTheReference) {
  std::mt19937_64 random(test_seed() + std::hash<std::string>()(GetParam().name));
  std::mt19937_64 own_random(random() + rank);
  const Stream side = context.make_stream("side");
  for (int trial = 0; trial < (is_simulated() || size > 4 ? 5 : 15); ++trial) {
    const Grid grid = Grid::draw(random, size, trial % 4 != 3);
    const Mesh mesh(context, grid.axes, {.ranks = grid.ranks});
    std::vector<HaloField> fields;
    std::vector<DistTensor> tensors;
    for (std::uint64_t left = 1 + (random() % 3); left > 0; --left)
      tensors.push_back(fields.emplace_back(context, mesh, grid, random, own_random).tensor);
    const HaloExchange halo(tensors);
    for (int turn = 0; turn < 5; ++turn) {
      const bool adds = random() % 3 == 0;
      const CallOptions options{own_random() % 2 == 0 ? side : Stream()};
      for (const HaloField& field : fields) field.put(turn);
      exchange_in_form(turn == 4 ? 2 : own_random() % 2, halo, tensors, adds, options);
      side.synchronize();
      for (const HaloField& field : fields)
        EXPECT_TRUE(field.is_right(turn, adds)) << "trial " << trial << ", turn " << turn;
    }
  }
}

RUN_IN_ALL_PLACEMENTS(RandomHalos);

class Halos : public Placed {
 protected:
  /// Three rows a rank. They are so long that neighbors on a node read them in place.
  [[nodiscard]] DistTensor ring(DType dtype = DType::f64) const {
    return {line, {rows, kRow}, dtype, {{"x"}, {}}, {.ghosts = {{1, 0}, {true}}}};
  }

  static void number_rows(const DistTensor& tensor, int from) {
    tensor.fill([&](Index at) { return static_cast<double>(from + at[0]); });
  }

  static Values row_of(const DistTensor& tensor, int local_row) {
    return read(tensor.storage_with_ghosts().slice((local_row + 1) * tensor.strides()[0], kRow));
  }

  [[nodiscard]] Values numbered_row(int from, int local_row) const {
    Values row(kRow, static_cast<double>(from + (((3 * rank) + local_row + rows) % rows)));
    return row;
  }

  static constexpr std::int64_t kRow = 3000;
  std::int64_t rows = std::int64_t{3} * size;
  Mesh line{context, {{"x", kRest}}};
};

TEST_P(Halos, SendWhatTheCellsHeldAtTheFirstHalf) {
  const DistTensor field = ring();
  const HaloExchange halo(field);
  for (int turn = 0; turn < 4; ++turn) {
    number_rows(field, 100 * turn);
    if (rank == turn % size) fall_behind();
    if (turn % 2 == 0 || rank % 2 == 0) {
      halo.begin_fill(field);
      write(Values(kRow, -1), field.storage().slice(0, kRow));
      halo.finish();
    } else {
      halo.fill(field);
      write(Values(kRow, -1), field.storage().slice(0, kRow));
    }
    EXPECT_EQ(row_of(field, -1), numbered_row(100 * turn, -1));
    EXPECT_EQ(row_of(field, 3), numbered_row(100 * turn, 3));
  }
}

// Rank 0 begins only when the others have, so a first half that waited would never end.
TEST_P(Halos, FirstHalfWaitsForNobody) {
  const DistTensor field = ring();
  const HaloExchange halo(field);
  number_rows(field, 0);
  if (rank != 0) halo.begin_fill(field);
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 0) halo.begin_fill(field);
  halo.finish();
  EXPECT_EQ(row_of(field, 3), numbered_row(0, 3));
}

// The messages are so long that MPI moves them only while both ends call it. A rank that waits in
// shared memory must therefore keep MPI going.
TEST_P(Halos, AWholeCallEndsWhileANeighborWaitsBetweenItsHalves) {
  const DistTensor field(line, {size, 100'000}, DType::f64, {{"x"}, {}},
                         {.ghosts = {{1, 0}, {true}}});
  const HaloExchange halo(field);
  number_rows(field, 0);
  for (const int whole : {0, 1}) {
    rank % 2 == whole ? halo.fill(field) : halo.begin_fill(field);
    world.barrier();
    if (rank % 2 != whole) halo.finish();
    EXPECT_EQ(row_of(field, 1), Values(kRow, (rank + 1) % size));
  }
}

TEST_P(Halos, OnePlanServesManyTensorsAndOutlivesItsHandle) {
  const std::array fields = {ring(), ring(), ring()};
  const Stream side = context.make_stream("side");
  for (int index = 0; index < 3; ++index) number_rows(fields[index], 100 * index);
  {
    const HaloExchange halo(fields[0]);
    if (rank == 0) fall_behind();
    for (int turn = 0; turn < 30; ++turn) halo.fill(fields[turn % 3], {side});
  }
  side.synchronize();
  for (int index = 0; index < 3; ++index)
    EXPECT_EQ(row_of(fields[index], -1), numbered_row(100 * index, -1));
}

TEST_P(Halos, CostOnlyTheNeighbors) {
  const std::array fields = {ring(), ring(DType::f32)};
  const HaloExchange halo(fields);
  std::set<int> others = {(rank + 1) % size, (rank + size - 1) % size};
  others.erase(rank);
  EXPECT_EQ(halo.neighbors(), std::vector(others.begin(), others.end()));
  EXPECT_EQ(halo.bytes_sent(), size == 1 ? 0U : 2U * kRow * 12);
}

RUN_IN_ALL_PLACEMENTS(Halos);

using HaloErrors = Tensors;

TEST_F(HaloErrors, NameAWidthThatCannotBeRight) {
  const auto make = [&](const Ghosts& ghosts) {
    return [&, ghosts] { DistTensor(line, {40, 6}, DType::f32, {{"x"}, {}}, {.ghosts = ghosts}); };
  };
  EXPECT_TRUE(refused({"ghost width of dimension 1 is -1"}, make({{1, -1}})));
  EXPECT_TRUE(refused({"ghost width of dimension 0 is 41", "40 cells"}, make({{41, 1}})));
  EXPECT_TRUE(refused({"3 widths", "2 dimensions"}, make({{1, 1, 1}})));
  EXPECT_TRUE(refused({"3 periodic flags"}, make({{1}, {true, true, true}})));
  EXPECT_TRUE(refused({"have no width"}, make({{}, {true}})));
  if (size > 1) {
    EXPECT_TRUE(fails(ErrorCode::mismatch, {"ghost widths [1]", "ghost widths [2]"},
                      make({{rank == 0 ? 2 : 1}})));
  }

  const Buffer without_room = context.allocate(4, DType::f32);
  EXPECT_TRUE(refused({"ghost"}, [&] {
    std::ignore = DistTensor::wrap(line, {std::int64_t{4} * size}, {{"x"}},
                                   {.data = without_room, .shape = {4}, .ghosts = {{1}}});
  }));
}

TEST_F(HaloErrors, OfTheWrongTensorsOrOrderLeaveThePlanUsable) {
  const auto make = [&](std::int64_t width, DType dtype = DType::f32) {
    return DistTensor(line, {size}, dtype, {{"x"}}, {.ghosts = {{width}, {true}}});
  };
  const DistTensor field = make(1);
  const DistTensor wider = make(2);
  const DistTensor flags = make(1, DType::boolean);
  EXPECT_TRUE(refused({"tensor 0", "no ghost cells"}, [&] { make(0).fill_ghosts(); }));
  EXPECT_TRUE(refused({"bool", "cannot be added"}, [&] { flags.add_ghosts(); }));
  flags.fill_ghosts();
  const HaloExchange halo(field);
  EXPECT_TRUE(refused({"halo_test.cpp:", "ghost cells [2]", "the plan is for", "ghost cells [1]"},
                      [&] { halo.fill(wider); }));
  EXPECT_TRUE(refused({"2 tensors", "the plan is for 1"}, [&] { halo.fill({field, field}); }));
  EXPECT_TRUE(fails(ErrorCode::misuse, {"no run to finish"}, [&] { halo.finish(); }));
  field.fill([](Index at) { return at[0]; });
  halo.begin_fill(field);
  EXPECT_TRUE(fails(ErrorCode::misuse, {"must finish first"}, [&] { halo.fill(field); }));
  halo.finish();
  EXPECT_EQ(read(field.storage_with_ghosts().slice(2, 1))[0], (rank + 1) % size);
}

class FailingHalos : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    NEEDS_RANKS(world_size() == 2);
    ContextOptions options = placement_named(GetParam()).options;
    options.timeout = std::chrono::seconds(2);
    context = std::make_unique<Context>(MPI_COMM_WORLD, on_tested_device(options));
  }

  [[nodiscard]] DistTensor make() const {
    return {Mesh(*context, {{"x", 2}}), {8}, DType::f32, {{"x"}}, {.ghosts = {{1}}}};
  }

  std::unique_ptr<Context> context;
};

TEST_P(FailingHalos, ThatOneRankFillsAndTheOtherAddsSaySo) {
  const DistTensor field = make();
  // Between nodes the two ways have different tags, so their messages never meet.
  const bool meet = context->node_count() == 1 || on_gpu();
  EXPECT_TRUE(fails(meet ? ErrorCode::mismatch : ErrorCode::timeout, {"fills", "adds"},
                    [&] { world_rank() == 0 ? field.fill_ghosts() : field.add_ghosts(); }));
}

TEST_P(FailingHalos, NameTheNeighborThatDoesNotCome) {
  NEEDS_HOST("whole jobs test a rank that is lost on a GPU");
  const DistTensor field = make();
  field.fill_ghosts();
  if (world_rank() == 0) {
    EXPECT_TRUE(fails(ErrorCode::timeout, {"rank 1", "halo of [8]"}, [&] { field.fill_ghosts(); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

INSTANTIATE_TEST_SUITE_P(, FailingHalos, testing::Values("OneNode", "NodePerRank"));

}  // namespace
}  // namespace meshard::test
