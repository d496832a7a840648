// Buffers beyond the cache, and counts beyond 31 bits. For two ranks.

#include <algorithm>
#include <numeric>

#include "support/ranks.hpp"

namespace meshard::test {
namespace {

using Large = Placed;

TEST_P(Large, MarksSurviveAtBothEndsOfMoreThanTwoBillionElements) {
  constexpr std::size_t kCount = (std::size_t{1} << 31) + 8;
  const Buffer buffer = context.allocate(kCount, DType::u8);
  const std::span<std::uint8_t> bytes = buffer.as<std::uint8_t>();
  const auto mark = [&](int first, int last) {
    bytes.front() = static_cast<std::uint8_t>(first);
    bytes.back() = static_cast<std::uint8_t>(last);
  };
  const auto marks = [&] {
    return std::array<int, 3>{bytes.front(), bytes[kCount - 9], bytes.back()};
  };

  mark(1 + rank, 10 + rank);
  world.all_reduce(buffer, buffer);
  EXPECT_EQ(marks(), (std::array{3, 0, 21}));
  mark(4 + rank, 40 + rank);
  world.broadcast(buffer, buffer, 1);
  EXPECT_EQ(marks(), (std::array{5, 0, 41}));
  mark(6 + rank, 60 + rank);
  rank == 0 ? world.send(buffer, 1) : world.recv(buffer, 0);
  EXPECT_EQ(marks(), (std::array{6, 0, 60}));
  mark(8 + rank, 80 + rank);
  const std::array counts = {kCount - 1, std::size_t{1}};
  world.all_gather_v(buffer.view().slice(rank * counts[0], counts[rank]), buffer, counts);
  EXPECT_EQ(marks(), (std::array{8, 0, 81}));
}

// Several times, because the first calls of a size try both ways of copying.
TEST_P(Large, OutputsThatBypassTheCacheAreRight) {
  constexpr std::size_t kSlice = (std::size_t{2} << 20) + 3;
  for (const bool in_library : {false, true}) {
    const auto make = [&](std::size_t count, DType dtype) {
      return in_library ? world.allocate(count, dtype) : context.allocate(count, dtype);
    };
    const Buffer wide = make(2 * kSlice, DType::f64);
    const Buffer narrow = make(2 * kSlice, DType::f32);
    const Buffer other = make(2 * kSlice, DType::f32);
    const auto counts_from = [](std::span<const float> values, std::size_t first,
                                std::size_t step) {
      return std::ranges::all_of(values, [&](float value) {
        return value == static_cast<float>(std::exchange(first, first + step));
      });
    };
    for (std::size_t turn = 0; turn < 3; ++turn) {
      std::iota(wide.as<double>().begin(), wide.as<double>().end(), turn);
      world.all_gather(wide.view().slice(rank * kSlice, kSlice), narrow);
      EXPECT_TRUE(counts_from(narrow.as<float>(), turn, 1));
      world.all_to_all(narrow, other);
      EXPECT_TRUE(counts_from(other.as<float>().first(kSlice), turn + (rank * kSlice), 1));
      EXPECT_TRUE(counts_from(other.as<float>().last(kSlice), turn + (rank * kSlice), 1));
      world.all_reduce(narrow, other);
      EXPECT_TRUE(counts_from(other.as<float>(), 2 * turn, 2));
      world.reduce_scatter(narrow, other.view().slice(1, kSlice), {Op::avg});
      EXPECT_TRUE(counts_from(other.as<float>().subspan(1, kSlice), turn + (rank * kSlice), 1));
      world.exchange(narrow, 1 - rank, other, 1 - rank);
      EXPECT_TRUE(counts_from(other.as<float>(), turn, 1));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Large,
                         testing::Values(Placement{"OneNode", {.timeout = kTimeout}},
                                         Placement{"TwoNodes",
                                                   {.timeout = kTimeout, .pretend_nodes = {0, 1}}}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace meshard::test
