#include <cmath>
#include <fstream>

#include "support/array.hpp"
#include "tensor/helpers.hpp"

namespace meshard::test {
namespace {

TEST_F(Tensors, TwoAxesCutOneDimensionInTheOrderGiven) {
  NEEDS_RANKS(size == 6);
  const Mesh mesh(context, {{"dp", 3}, {"tp", 2}});
  const DistTensor by_dp = counting(mesh, {8}, {{"dp", "tp"}});
  EXPECT_TRUE(holds(by_dp.local(), std::vector<Values>{{0, 1}, {2}, {3, 4}, {5}, {6}, {7}}[rank]));
  const DistTensor by_tp = by_dp.redistribute({{"tp", "dp"}});
  EXPECT_TRUE(
      holds(by_tp.local(), std::vector<Values>{{0, 1}, {4, 5}, {2, 3}, {6, 7}, {}, {}}[rank]));
  const DistTensor seven = counting(mesh, {7}, {{"tp", "dp"}});
  EXPECT_TRUE(holds(seven.local(), std::vector<Values>{{0, 1}, {4}, {2, 3}, {5}, {}, {6}}[rank]));

  // The padding lets an even collective run on the storage itself.
  const Array<float> gathered(context, 6, -1);
  mesh.group("dp").all_gather(by_tp.storage(), gathered);
  EXPECT_TRUE(holds(gathered, rank % 2 == 0 ? Values{0, 1, 2, 3, 0, 0} : Values{4, 5, 6, 7, 0, 0}));
}

TEST_F(Tensors, NestedCutsAreNotFlatOnes) {
  NEEDS_RANKS(size == 4);
  const DistTensor tensor = counting(Mesh(context, {{"a", 2}, {"b", 2}}), {5, 3}, {{"a", "b"}, {}});
  EXPECT_EQ(tensor.box().shape, (Shape{rank == 0 ? 2 : 1, 3}));
  EXPECT_EQ(whole_of(tensor), count_up(15));
}

TEST_F(Tensors, PaddingNeverShowsInAShape) {
  const DistTensor again =
      counting(line, {5, 10}, {}).redistribute({Shard(0)}).redistribute({Replicate()});
  EXPECT_EQ(again.box().shape, (Shape{5, 10}));
  EXPECT_TRUE(holds(again.local(), count_up(50)));
}

TEST_F(Tensors, MostRanksCanBeEmpty) {
  NEEDS_RANKS(size == 8);
  const DistTensor tensor =
      counting(Mesh(context, {{"a", 2}, {"b", 4}}), {2}, {Shard(0), Shard(0)});
  EXPECT_TRUE(holds(tensor.local(), rank % 4 == 0 ? Values{rank / 4.0} : Values{}));
  EXPECT_EQ(whole_of(tensor), count_up(2));
}

TEST_F(Tensors, AShortPartIsDense) {
  NEEDS_RANKS(size == 2);
  const DistTensor tensor = counting(line, {3, 9}, {{}, {"x"}});
  EXPECT_EQ(tensor.box_of(1), (Box{{0, 5}, {3, 4}}));
  EXPECT_EQ(box_of(line, {3, 9}, {{}, {"x"}}, 1), tensor.box_of(1));
  EXPECT_EQ(tensor.storage().count(), 15U);
  if (rank == 1) {
    EXPECT_TRUE(holds(tensor.local(), {5, 6, 7, 8, 14, 15, 16, 17, 23, 24, 25, 26}));
  }
}

TEST_F(Tensors, FollowTheMeshsOrderOfRanks) {
  NEEDS_RANKS(size == 4);
  const DistTensor tensor =
      counting(Mesh(context, {{"x", 4}}, {.ranks = {2, 0, 3, 1}}), {4}, {{"x"}});
  EXPECT_TRUE(holds(tensor.local(), {Values{1, 3, 0, 2}[rank]}));
  EXPECT_EQ(whole_of(tensor), count_up(4));
}

TEST_F(Tensors, WrappedPiecesOfTheWrongShapeAreAnErrorOnEveryRank) {
  NEEDS_RANKS(size == 4);
  const Array<float> piece(context, 2 * static_cast<std::size_t>(2 + rank),
                           static_cast<float>(rank));
  const LocalArray memory = {piece, {2, 2 + rank}};
  EXPECT_TRUE(refused({"rank 0: wrapping a tensor [2, 14]", "has the shape [2, 2]",
                       "rank 0 [2, 4], rank 1 [2, 4], rank 2 [2, 4], rank 3 [2, 2]", "cut points"},
                      [&] { std::ignore = DistTensor::wrap(line, {2, 14}, {{}, {"x"}}, memory); }));
  const DistTensor tensor = DistTensor::wrap(line, {2, 14}, {{}, {Cut("x", {2, 5, 9})}}, memory);
  const Values row = {0, 0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 3};
  const Values whole = whole_of(tensor);
  EXPECT_EQ(Values(whole.begin() + 14, whole.end()), row);
}

TEST_F(Tensors, GhostCellsAreLeftAlone) {
  const Array<float> field(context, 20, -1);
  const DistTensor tensor =
      DistTensor::wrap(line, {2, 3L * size}, {{}, {"x"}},
                       {.data = field, .shape = {2, 3}, .strides = {5, 1}, .first = 6});
  tensor.fill([&](Index at) { return (10 * at[0]) + at[1] - (3L * rank); });
  EXPECT_TRUE(
      holds(field, {-1, -1, -1, -1, -1, -1, 0, 1, 2, -1, -1, 10, 11, 12, -1, -1, -1, -1, -1, -1}));
  EXPECT_TRUE(fails(ErrorCode::misuse, {"strides [5, 1]", "storage()"},
                    [&] { std::ignore = tensor.local(); }));
}

TEST_F(Tensors, BadMemoryOnOneRankIsAnErrorOnAll) {
  const Array<float> memory(context, 12);
  const auto is_refused = [&](const LocalArray& of_last, std::initializer_list<std::string> parts) {
    return refused(parts, [&] {
      std::ignore = DistTensor::wrap(line, {3, 4}, {},
                                     rank == size - 1 ? of_last : LocalArray{memory, {3, 4}});
    });
  };
  const std::string last = "rank " + std::to_string(size - 1);
  EXPECT_TRUE(is_refused({memory, {4, 3}}, {last, "the shape [4, 3], but its part has [3, 4]"}));
  EXPECT_TRUE(is_refused({memory.slice(0, 11), {3, 4}}, {last, "holds 11 elements", "takes 12"}));
  EXPECT_TRUE(is_refused({memory, {3, 4}, {}, 1}, {"takes 12 from element 1 on"}));
  EXPECT_TRUE(is_refused({memory, {3, 4}, {}, -1}, {"from element -1 on"}));
  EXPECT_TRUE(is_refused({memory, {3, 4}, {4}}, {"1 stride", "2 dimensions"}));
  EXPECT_TRUE(is_refused({memory, {3, 4}, {3, 1}},
                         {"overlap", "dimension 0 needs a stride of at least 4"}));
  EXPECT_TRUE(is_refused({memory, {3, 4}, {4, -1}}, {"[4, -1] must not be negative"}));
  EXPECT_TRUE(is_refused({memory, {3, 4}, {INT64_MAX, 1}}, {"further than any memory"}));
}

TEST_F(Tensors, BadArgumentsAreRefusedAndTheMeshLivesOn) {
  EXPECT_TRUE(
      refused({"\"x\" twice"}, [&] { DistTensor(line, {4, 4}, DType::f32, {{"x"}, {"x"}}); }));
  EXPECT_TRUE(refused({"partial, but bool has no sum"},
                      [&] { DistTensor(line, {4}, DType::boolean, {Partial()}); }));
  EXPECT_TRUE(refused({"partial avg", "i32; use a sum"},
                      [&] { DistTensor(line, {4}, DType::i32, {Partial(Op::avg)}); }));
  EXPECT_TRUE(
      refused({"c64 has no max"}, [&] { DistTensor(line, {4}, DType::c64, {Partial(Op::max)}); }));
  EXPECT_TRUE(
      fails(ErrorCode::out_of_memory, {}, [&] { DistTensor(line, {1LL << 52}, DType::c128); }));
  EXPECT_TRUE(
      fails(ErrorCode::misuse, {"empty handle"}, [] { std::ignore = DistTensor().shape(); }));
  const DistTensor tensor = counting(line, {6}, {{"x"}});
  EXPECT_TRUE(refused({"there is no rank -1"}, [&] { std::ignore = tensor.box_of(-1); }));
  Values too_few(5);
  std::vector<int> integers(6);
  EXPECT_TRUE(refused({"rank 0: gathering", "holds 5 elements", "[6] has 6"},
                      [&] { tensor.gather(too_few, 0); }));
  EXPECT_TRUE(refused({"i32 cannot be cast"}, [&] { tensor.scatter(integers, size - 1); }));
  EXPECT_TRUE(refused({"the root is rank 99"}, [&] { tensor.scatter(too_few, 99); }));
  if (size > 1) {
    EXPECT_TRUE(fails(ErrorCode::mismatch,
                      {"rank 0 has 'the shape [4]'", "rank 1 has 'the shape [-4]'"},
                      [&] { DistTensor(line, {rank == 1 ? -4 : 4}, DType::f32); }));
    EXPECT_TRUE(fails(ErrorCode::mismatch, {"'the root 0'", "'the root 1'"},
                      [&] { tensor.gather(too_few, rank); }));
  }
  EXPECT_EQ(whole_of(tensor), count_up(6));
}

TEST_F(Tensors, ScatterAndGatherTakeAnyRootLayoutAndFloatDType) {
  const Mesh mesh(context, {{"a", kRest}, {"b", size % 2 == 0 ? 2 : 1}});
  const Array<float> on_device(context, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9});
  for (const Layout& layout :
       {Layout(), Layout({{"b"}, {"a"}}), Layout({Replicate(), Shard(1)}),
        Layout({Partial(), Shard(0)}), Layout({Partial(Op::max), Partial(Op::max)})}) {
    SCOPED_TRACE(to_string(layout));
    const DistTensor tensor(mesh, {2, 5}, DType::bf16, layout);
    tensor.scatter(rank == size - 1 ? ConstView(on_device) : ConstView(), size - 1);
    Values whole(rank == size / 2 ? 10 : 0);
    tensor.gather(whole, size / 2);
    EXPECT_EQ(whole, count_up(whole.size()));
  }
}

template <class Tensor>
concept GivesAView = requires(Tensor&& tensor) { std::forward<Tensor>(tensor).local(); };
static_assert(GivesAView<DistTensor&> && !GivesAView<DistTensor>);
static_assert(std::is_convertible_v<int, Seed> && !std::is_convertible_v<double, Seed>);

TEST_F(Tensors, ARankWithoutElementsNeedsNoMemoryToWrap) {
  const Array<double> memory(context, 1, 5);
  const DistTensor tensor = DistTensor::wrap(
      line, {1}, {{"x"}}, rank == 0 ? LocalArray{memory, {1}} : LocalArray{{}, {0}});
  EXPECT_EQ(tensor.dtype(), DType::f64);
  EXPECT_EQ(whole_of(tensor), Values{5});
}

TEST_F(Tensors, WholesMayLieOnEitherDeviceAndPartsHaveStrides) {
  const Array<float> memory(context, 4, -1);
  const DistTensor tensor = DistTensor::wrap(line, {2L * size}, {{"x"}}, {memory, {2}, {2}});
  const Values whole = count_up(2UL * size);
  tensor.scatter(whole, 0);
  EXPECT_TRUE(holds(memory, {2.0 * rank, -1, (2.0 * rank) + 1, -1}));
  const Array<double> on_device(context, whole.size());
  Values on_host(whole.size());
  tensor.all_gather(rank == 1 ? View(on_device) : View(on_host));
  EXPECT_EQ(rank == 1 ? on_device.get() : on_host, whole);
}

TEST_F(Tensors, ThatKeepGrowingGiveTheirOldMemoryBack) {
  NEEDS_HOST("it is about shared memory");
  const auto shared_mebibytes = [] {
    std::ifstream status("/proc/self/status");
    std::string word;
    while (status >> word && word != "RssShmem:") continue;
    double kibibytes = NAN;
    status >> kibibytes;
    return kibibytes / 1024;
  };
  const double before = shared_mebibytes();
  for (std::int64_t step = 0; step < 20; ++step) DistTensor(line, {(20 + step) << 16}, DType::u8);
  EXPECT_LT(shared_mebibytes() - before, 10);
}

TEST_F(Tensors, CanBeScalarsOrEmpty) {
  const DistTensor scalar(line, {}, DType::f32, {Partial(Op::avg)});
  const float own = 2.0F * static_cast<float>(rank);
  cast({&own, 1}, scalar.local());
  EXPECT_EQ(whole_of(scalar), Values{size - 1.0});
  const DistTensor empty = counting(line, {0, 3}, {{}, {"x"}}).redistribute({{"x"}, {}});
  EXPECT_EQ(empty.box().shape, (Shape{0, 3}));
  EXPECT_TRUE(whole_of(empty).empty());
}

TEST_F(Tensors, LieOnTheHostInAnyContextIfAsked) {
  const DistTensor tensor(line, {7}, DType::f64, {{"x"}}, {.device = Device::host});
  tensor.fill([](Index at) { return at[0]; });
  const DistTensor whole = tensor.redistribute({});
  EXPECT_EQ(whole.local().as<double>()[6], 6);
  if (!on_gpu()) return;
  EXPECT_TRUE(refused({"source is host memory, but the target cuda"},
                      [&] { DistTensor(line, {7}, DType::f64).copy_from(tensor); }));
}

}  // namespace
}  // namespace meshard::test
