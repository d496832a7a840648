// The plans of all ranks on one process, so that meshes can be larger than a test's job.

#include "layout/transfer.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "support/spread.hpp"

namespace meshard::test {
namespace {

using detail::Stretch;
using detail::Transfer;

std::vector<Transfer> plan_all(const Spread& from, const Spread& to, int world) {
  const auto distribution = [](const Spread& spread) {
    return detail::Distribution({spread.grid.axes, static_cast<int>(spread.grid.ranks.size())},
                                spread.grid.ranks, spread.shape, spread.layout);
  };
  std::vector<Transfer> plans(world);
  for (int rank = 0; rank < world; ++rank) {
    plans[rank] = plan_transfer(distribution(from), distribution(to), rank);
  }
  return plans;
}

Grid grid_of(const std::vector<int>& sizes, int first = 0) {
  Grid grid;
  for (const int size : sizes)
    grid.axes.push_back({std::string(1, static_cast<char>('a' + grid.axes.size())), size});
  grid.ranks.resize(std::accumulate(sizes.begin(), sizes.end(), 1, std::multiplies()));
  std::iota(grid.ranks.begin(), grid.ranks.end(), first);
  return grid;
}

/// Each message of an exchange, as its sender or its receiver has it.
auto messages_in(const std::vector<Transfer>& plans, bool of_senders) {
  std::multimap<std::pair<int, int>, std::tuple<Shape, Shape, std::int64_t, std::int64_t>> all;
  for (int rank = 0; rank < std::ssize(plans); ++rank) {
    for (const Stretch& each : of_senders ? plans[rank].sends : plans[rank].receives) {
      const auto pair = of_senders ? std::pair(rank, each.peer) : std::pair(each.peer, rank);
      EXPECT_FALSE(all.contains(pair));
      all.emplace(pair,
                  std::tuple(each.box.offset, each.box.shape, each.range.begin, each.range.count));
    }
  }
  return all;
}

std::int64_t count_from_others(const std::vector<Stretch>& stretches, int rank) {
  std::int64_t count = 0;
  for (const Stretch& each : stretches) count += each.peer != rank ? each.range.count : 0;
  return count;
}

void expect_exchange_adds_up(const std::vector<Transfer>& plans) {
  EXPECT_EQ(messages_in(plans, true), messages_in(plans, false));
  for (int rank = 0; rank < std::ssize(plans); ++rank) {
    const Transfer& plan = plans[rank];
    EXPECT_EQ(plan.sent, count_from_others(plan.sends, rank) + count_from_others(plan.terms, rank));
  }
}

/// Which term of a sum gets an element is the plan's choice, but not each replica's.
void expect_replicas_get_the_same(const std::vector<Transfer>& plans, const Spread& to) {
  std::map<std::vector<int>, std::set<std::pair<Shape, Shape>>> by_place;
  for (const int rank : to.grid.ranks) {
    std::vector<int> place;
    for (const PartialAxis& each : to.layout.partial())
      place.push_back(to.coordinate(rank, each.axis));
    for (const std::vector<Cut>& cuts : to.layout.split()) {
      for (const Cut& cut : cuts) place.push_back(to.coordinate(rank, cut.axis));
    }
    std::set<std::pair<Shape, Shape>> got;
    for (const Stretch& each : plans[rank].receives) got.emplace(each.box.offset, each.box.shape);
    if (const auto& kept = plans[rank].kept) got.emplace(kept->offset, kept->shape);
    EXPECT_EQ(by_place.emplace(place, got).first->second, got);
  }
}

TEST(Transfers, AgreeBetweenRanksAndMoveTheFewestElements) {
  std::mt19937_64 random(5);
  std::map<TransferKind, int> seen;
  for (int trial = 0; trial < 3000 && !HasFailure(); ++trial) {
    const int world = std::array{8, 12, 16, 18, 24, 36}[random() % 6];
    const Grid grid = Grid::draw(random, world, random() % 4 != 0);
    const Grid other = random() % 3 == 0 ? Grid::draw(random, world, random() % 2 == 0) : grid;
    const Shape shape = draw_shape(random, 60);
    const std::vector<Op> ops =
        random() % 2 == 0 ? std::vector<Op>() : std::vector{Op::sum, Op::avg, Op::max};
    const Spread from = Spread::draw(random, grid, shape, ops);
    const Spread to = Spread::draw(random, other, shape, ops,
                                   grid == other && random() % 2 == 0 ? &from : nullptr);
    SCOPED_TRACE(testing::Message() << from << " to " << to);

    const std::vector<Transfer> plans = plan_all(from, to, world);
    std::int64_t sent = 0;
    std::int64_t received = 0;
    for (const Transfer& plan : plans) {
      EXPECT_EQ(plan.move, plans[0].move);
      sent += plan.sent;
      received += plan.received;
    }
    EXPECT_EQ(sent, received);
    const Traffic least = least_traffic(from, to);
    EXPECT_TRUE(least.is_exact ? sent == least.elements : sent >= least.elements)
        << sent << " for " << least.elements;
    if (plans[0].move >= TransferKind::exchange) expect_exchange_adds_up(plans);
    expect_replicas_get_the_same(plans, to);
    ++seen[plans[0].move];
  }
  EXPECT_EQ(seen.size(), 7U);
}

TEST(Transfers, UseTheCollectiveThatFits) {
  const Grid grid = grid_of({2, 3, 2});
  const auto plan = [&](const Layout& from, const Layout& to) {
    const Transfer first = plan_all({grid, {13, 7}, from}, {grid, {13, 7}, to}, 1)[0];
    std::string text(name_of(first.move));
    for (const std::string& axis : first.reduce_axes) text += " +" + axis;
    for (const std::string& axis : first.move_axes) text += " " + axis;
    return text;
  };
  const Layout partial = Layout({{"a"}, {}}).with_partial("b");
  EXPECT_EQ(plan({{"b", "a"}, {}}, {}), "all_gather b a");
  EXPECT_EQ(plan({{"b", "a"}, {}}, {{"b"}, {"c"}}), "all_gather a");
  EXPECT_EQ(plan(partial, {{"a"}, {}}), "all_reduce +b");
  EXPECT_EQ(plan(partial, {{"a"}, {"c"}}), "all_reduce +b");
  EXPECT_EQ(plan(partial, {{"a", "b"}, {}}), "reduce_scatter +b");
  EXPECT_EQ(plan(partial, {{"a"}, {"b", "c"}}), "reduce_scatter +b");
  EXPECT_EQ(plan(partial, {{"b", "a"}, {}}), "reduce_and_exchange +b a b");
  EXPECT_EQ(plan(partial, Layout({{"a", "c"}, {}}).with_partial("b")), "local");
  EXPECT_EQ(plan({}, {{"b", "a"}, {"c"}}), "local");
  EXPECT_EQ(plan({{"a", "b"}, {}}, {{"a"}, {"b"}}), "exchange b");
  EXPECT_EQ(plan({{"a", "b"}, {}}, {{"b", "a"}, {}}), "exchange a b");
  EXPECT_EQ(plan_all({grid, {9}, {{"b"}}}, {grid_of({12}), {9}, {}}, 1)[0].move,
            TransferKind::all_gather);
}

TEST(Transfers, ReplicasShareTheSending) {
  const auto sent_by = [](const Spread& from, const Spread& to, int world) {
    std::vector<std::int64_t> sent;
    for (const Transfer& plan : plan_all(from, to, world)) sent.push_back(plan.sent);
    sent.resize(from.grid.ranks.size());
    return sent;
  };
  using Sent = std::vector<std::int64_t>;
  EXPECT_EQ(sent_by({grid_of({4}), {24}, {}}, {grid_of({8}, 4), {24}, {{"a"}}}, 12), Sent(4, 6));
  EXPECT_EQ(sent_by({grid_of({2, 3}), {24}, {{"a"}}}, {grid_of({3}, 6), {24}, {}}, 9), Sent(6, 12));
  // Not only the replica that has the receiver's coordinate.
  const Grid square = grid_of({5, 5});
  const Sent crossed = sent_by({square, {25}, {{"a"}}}, {square, {25}, {{"b"}}}, 25);
  EXPECT_EQ(std::ranges::max(crossed), 5);
  // The terms of a sum share its adding too.
  EXPECT_EQ(
      sent_by({grid_of({4}), {24}, Layout().with_partial("a")}, {grid_of({1}, 4), {24}, {}}, 5),
      Sent(4, 18 + 6));
}

TEST(Transfers, OneRankPlansForAHugeMeshWithAStretchForEachPeer) {
  const Grid grid = grid_of({128, 128});
  const Shape shape = {1 << 14, 1 << 14};
  const Transfer plan =
      plan_all({grid, shape, {{"a", "b"}, {}}}, {grid, shape, {{}, {"b", "a"}}}, 1)[0];
  EXPECT_EQ(plan.sends.size(), 16383U);
  EXPECT_EQ(plan.receives.size(), 16383U);
}

}  // namespace
}  // namespace meshard::test
