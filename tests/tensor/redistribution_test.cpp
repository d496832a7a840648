#include "support/array.hpp"
#include "support/spread.hpp"
#include "tensor/helpers.hpp"

namespace meshard::test {
namespace {

using Redistributions = Tensors;

TEST_F(Redistributions, NeedNoScratchWhereTheCollectiveFitsTheStorage) {
  NEEDS_RANKS(size > 1);
  const auto expect_direct = [&](const Layout& from, const Layout& to, TransferKind move) {
    const Redistribution plan(DistTensor(line, {13, 5}, DType::f32, from),
                              DistTensor(line, {13, 5}, DType::bf16, to));
    EXPECT_EQ(plan.kind(), move);
    EXPECT_EQ(plan.scratch_bytes(), 0U);
  };
  expect_direct({Shard(0)}, {}, TransferKind::all_gather);
  expect_direct({Partial()}, {}, TransferKind::all_reduce);
  expect_direct({Partial()}, {Shard(0)}, TransferKind::reduce_scatter);
  expect_direct({}, {Shard(1)}, TransferKind::local);
}

TEST_F(Redistributions, ALocalMoveNeedsNoOtherRank) {
  const DistTensor source = counting(line, {size}, {{"x"}});
  const DistTensor target(Mesh(context, {{"a", 1}, {"b", size}}), {size}, DType::f64, {{"b"}});
  const Redistribution plan(source, target);
  if (rank == size - 1) plan.run(source, target);
  EXPECT_TRUE(holds(target.local(), {rank == size - 1 ? rank : 0.0}));
}

TEST_F(Redistributions, LargeOnesKeepToTheirScratch) {
  const Shape shape = {301, 1003};
  const DistTensor rows = counting(line, shape, {Shard(0)});
  const DistTensor columns(line, shape, DType::f32, {Shard(1)});
  const Redistribution plan(rows, columns, {.scratch_bytes = 50'000});
  EXPECT_LE(plan.scratch_bytes(), 52'000U);
  plan.run(rows, columns);
  EXPECT_EQ(whole_of(columns), count_up(element_count(shape)));
}

TEST_F(Redistributions, OnePlanServesTensorsOfOneFormOnAnyStreams) {
  const std::array sources = {counting(line, {9, 40}, {Shard(0)}),
                              DistTensor(line, {9, 40}, DType::f32, {Shard(0)})};
  sources[1].fill([](Index /*at*/) { return 7; });
  const std::array targets = {DistTensor(line, {9, 40}, DType::f32, {Shard(1)}),
                              DistTensor(line, {9, 40}, DType::f32, {Shard(1)})};
  const std::array streams = {context.make_stream("first"), context.make_stream("second")};
  {
    const Redistribution plan(sources[0], targets[0], {.scratch_bytes = 200});
    if (rank == 0) fall_behind();
    for (const int index : {0, 1}) plan.run(sources[index], targets[index], {streams[index]});
  }
  for (const Stream& stream : streams) stream.synchronize();
  EXPECT_EQ(whole_of(targets[0]), count_up(360));
  EXPECT_EQ(whole_of(targets[1]), Values(360, 7));
}

TEST_F(Redistributions, AnExceptionMayUnwindAPlanUnderItsWork) {
  const DistTensor rows = counting(line, {9, 40}, {Shard(0)});
  const DistTensor columns(line, {9, 40}, DType::f32, {Shard(1)});
  const Stream side = context.make_stream("side");
  const auto abandon = [&] {
    const Redistribution plan(rows, columns, {.scratch_bytes = 200});
    if (rank == 0) fall_behind();
    plan.run(rows, columns, {side});
    throw Error(ErrorCode::io, "the user's own");
  };
  EXPECT_TRUE(fails(ErrorCode::io, {"the user's own"}, abandon));
  side.synchronize();
  EXPECT_EQ(whole_of(columns), count_up(360));
}

TEST_F(Redistributions, PassATensorFromOneStageOfAPipelineToTheNext) {
  NEEDS_RANKS(size % 2 == 0);
  const Mesh mesh(context, {{"pp", 2}, {"tp", kRest}});
  const DistTensor first = counting(mesh.at("pp", 0), {5, 7}, {Shard(0)});
  const DistTensor second =
      first.redistribute({Shard(1)}, {.dtype = DType::bf16, .mesh = mesh.at("pp", 1)});
  if (mesh.coordinate("pp") == 1) {
    EXPECT_EQ(first.local().count(), 0U);
    EXPECT_EQ(whole_of(second), count_up(35));
  }
}

TEST_F(Redistributions, RanksOfNeitherMeshNeedNotTakePart) {
  NEEDS_RANKS(size >= 4);
  const Mesh first(context, {{"x", 2}}, {.ranks = {3, 1}});
  const Mesh second(context, {{"y", 2}}, {.ranks = {1, 2}});
  if (rank < 1 || rank > 3) return;
  const DistTensor moved = counting(first, {5}, {{"x"}}).redistribute({}, {.mesh = second});
  EXPECT_TRUE(holds(moved.local(), count_up(rank == 3 ? 0 : 5)));
}

TEST_F(Redistributions, AnErrorOnOneMeshReachesTheOther) {
  NEEDS_RANKS(size == 4);
  const Mesh mesh(context, {{"pp", 2}, {"tp", 2}});
  const DistTensor first = counting(mesh.at("pp", 0), {4}, {{"tp"}});
  EXPECT_TRUE(fails(ErrorCode::mismatch, {"rank 3 has 'the layout"}, [&] {
    std::ignore =
        first.redistribute(rank == 3 ? Layout() : first.layout(), {.mesh = mesh.at("pp", 1)});
  }));
  Values whole(4);
  EXPECT_TRUE(refused({"the root is rank 2"}, [&] { first.gather(whole, 2); }));
}

TEST_F(Redistributions, ReduceInPlace) {
  const Array<float> memory(context, {1, -1, 2, -1});
  const LocalArray every_other = {.data = memory, .shape = {2}, .strides = {2}};
  DistTensor::wrap(line, {2}, {}, every_other)
      .copy_from(DistTensor::wrap(line, {2}, {Partial()}, every_other));
  EXPECT_TRUE(holds(memory, {1.0 * size, -1, 2.0 * size, -1}));
}

// Source, target and a third field are the members of an array of structs.
TEST_F(Redistributions, SourceAndTargetMayInterleave) {
  std::mt19937_64 random((test_seed() * 100) + size);
  const Grid grid = Grid::draw(random, size, true);
  const Mesh mesh(context, grid.axes, {grid.ranks});
  for (int trial = 0; trial < 20; ++trial) {
    const Shape shape = draw_shape(random, 200);
    const Spread from = Spread::draw(random, grid, shape, {Op::sum});
    const Spread to = Spread::draw(random, grid, shape, {});
    SCOPED_TRACE(testing::Message() << from << " to " << to);
    const Parts parts = from.draw_parts(random, size);
    const auto source_member = static_cast<std::int64_t>(random() % 2);
    Values structs(3 * (element_count(shape) + 1), -1);
    for (std::size_t index = 0; index < parts[rank].size(); ++index)
      structs[(3 * index) + source_member] = parts[rank][index];
    const Array<double> memory(context, structs);
    const auto member_as = [&](const Spread& spread, std::int64_t member) {
      LocalArray array{memory, spread.box(rank).shape, Shape(shape.size()), member};
      for (std::int64_t dim = std::ssize(shape), stride = 3; dim-- > 0; stride *= array.shape[dim])
        array.strides[dim] = stride;
      return DistTensor::wrap(mesh, shape, spread.layout, array);
    };
    const DistTensor source = member_as(from, source_member);
    const DistTensor target = member_as(to, 1 - source_member);
    Redistribution(source, target, {.scratch_bytes = 200 + (random() % 2000)}).run(source, target);

    const Values whole = from.value_of(parts);
    const std::vector<std::int64_t> elements = to.elements(rank);
    for (std::size_t index = 0; index < elements.size(); ++index)
      structs[(3 * index) + 1 - source_member] = whole[elements[index]];
    EXPECT_EQ(memory.get(), structs);
  }
}

TEST_F(Redistributions, InterleavedTensorsThatShareAnElementAreRefused) {
  const Array<double> memory(context, count_up(12));
  const auto section = [&](std::int64_t first, std::int64_t stride) {
    return DistTensor::wrap(line, {3}, {}, {memory, {3}, {stride}, first});
  };
  const DistTensor source = section(0, 4);
  EXPECT_TRUE(refused({"overlap, and share an element"}, [&] { section(2, 3).copy_from(source); }));
  section(3, 3).copy_from(source);
  EXPECT_EQ(memory.get(), (Values{0, 1, 2, 0, 4, 5, 4, 7, 8, 8, 10, 11}));
}

TEST_F(Redistributions, TermsAreAddedInF32AndRoundedOnce) {
  NEEDS_RANKS(size == 4);
  const Mesh mesh(context, {{"a", 2}, {"b", 2}});
  const DistTensor terms(mesh, {4}, DType::bf16, {Partial(Op::avg), Partial(Op::sum)});
  write(Values(4, rank == 0 ? 256 : 1), terms.local());
  for (const Layout& layout : {Layout(), Layout({{"b", "a"}}), Layout({Shard(0), Replicate()})}) {
    EXPECT_EQ(whole_of(terms.redistribute(layout, {.dtype = DType::f32})), Values(4, 129.5));
  }
}

TEST_F(Redistributions, BadPairsAreRefused) {
  const DistTensor source = counting(line, {4, 6}, {Shard(0)});
  const DistTensor target(line, {4, 6}, DType::f32, {Shard(1)});
  EXPECT_TRUE(refused({"source has the shape [4, 6], but the target [6, 4]"},
                      [&] { DistTensor(line, {6, 4}, DType::f32).copy_from(source); }));
  EXPECT_TRUE(refused({"f32 cannot be cast"},
                      [&] { std::ignore = source.redistribute({}, {.dtype = DType::i32}); }));
  EXPECT_TRUE(refused({"scratch_bytes cannot be 0"},
                      [&] { Redistribution(source, target, {.scratch_bytes = 0}); }));
  const Redistribution plan(source, target);
  EXPECT_TRUE(refused({"redistribution_test.cpp:", "the target is f32 [4, 6]", "layout [x,-]",
                       "the plan is for f32", "layout [-,x]"},
                      [&] { plan.run(source, source); }));

  const Array<float> memory(context, 9);
  EXPECT_TRUE(refused({"overlap"}, [&] {
    DistTensor::wrap(line, {8}, {}, {memory, {8}})
        .copy_from(DistTensor::wrap(line, {8}, {}, {memory, {8}, {}, rank == 0 ? 1 : 0}));
  }));
  const Context other(MPI_COMM_WORLD);
  EXPECT_TRUE(refused({"different contexts"}, [&] {
    DistTensor(Mesh(other, {{"x", kRest}}), {4, 6}, DType::f32).copy_from(source);
  }));
  EXPECT_TRUE(refused({"stream"}, [&] { plan.run(source, target, {other.make_stream("other")}); }));
  if (size > 1) {
    EXPECT_TRUE(fails(ErrorCode::mismatch, {"'a target with the layout [-,x]'", "[x,-]"},
                      [&] { Redistribution(source, rank == 0 ? target : source); }));
  }
  plan.run(source, target);
  EXPECT_EQ(whole_of(target), count_up(24));
}

using Owners = Tensors;

TEST_F(Owners, HoldTheElementInThisRanksReplica) {
  std::mt19937_64 random((test_seed() * 100) + size);
  for (int trial = 0; trial < 10; ++trial) {
    const Grid grid = Grid::draw(random, size, trial % 2 == 0);
    const Spread spread = Spread::draw(random, grid, draw_shape(random, 100), {});
    SCOPED_TRACE(testing::Message() << spread);
    const Mesh mesh(context, grid.axes, {grid.ranks});
    const DistTensor tensor(mesh, spread.shape, DType::f32, spread.layout);
    std::vector<Axis> replicating = grid.axes;
    for (const std::vector<Cut>& cuts : spread.layout.split()) {
      for (const Cut& cut : cuts)
        std::erase_if(replicating, [&](const Axis& axis) { return axis.name == cut.axis; });
    }
    for (const int holder : grid.ranks) {
      // A rank outside the mesh gets the first replica.
      const auto differs = [&](const Axis& axis) {
        return spread.coordinate(holder, axis.name) !=
               std::max(spread.coordinate(rank, axis.name), 0);
      };
      if (std::ranges::any_of(replicating, differs)) continue;
      for (std::int64_t element : spread.elements(holder)) {
        Shape index(spread.shape.size());
        for (std::size_t dim = index.size(); dim-- > 0; element /= spread.shape[dim])
          index[dim] = element % spread.shape[dim];
        EXPECT_EQ(tensor.owner_of(index), holder);
      }
    }
  }
}

TEST_F(Owners, OutsideTheTensorExistOnlyInPeriodicDimensions) {
  const DistTensor tensor(line, {size, 4}, DType::f32, {Shard(0)},
                          {.ghosts = {.width = {1}, .periodic = {true, false}}});
  EXPECT_EQ(tensor.owner_of({-1, 3}), size - 1);
  EXPECT_EQ(tensor.owner_of({(std::int64_t{5} * size) + rank, 0}), rank);
  EXPECT_EQ(tensor.owner_of({0, 4}), kNobody);
  EXPECT_EQ(tensor.owner_of({0, -1}), kNobody);
  EXPECT_TRUE(refused({"the index [2] is not one of the shape"},
                      [&] { std::ignore = tensor.owner_of({2}); }));
}

}  // namespace
}  // namespace meshard::test
