// What the algorithms do on one node of 128 or 256 ranks.

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <map>
#include <numeric>
#include <set>

#include "comm/transports/shm/arena_map.hpp"
#include "scale/calls.hpp"
#include "scale/simulated_node.hpp"

namespace meshard::test {
namespace {

constexpr std::size_t kLeastPiece = 8192 / sizeof(int);

/// Finds the pages of a range that some code touches, by making each one fault.
class PageWatch {
 public:
  explicit PageWatch(std::span<std::byte> memory) {
    watched = memory;
    struct sigaction action{};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int /*signal*/, siginfo_t* fault, void* /*context*/) {
      const std::size_t page =
          (static_cast<std::byte*>(fault->si_addr) - watched.data()) / detail::page_bytes();
      touched.at(page) = true;
      mprotect(&watched[page * detail::page_bytes()], 1, PROT_READ | PROT_WRITE);
    };
    sigaction(SIGSEGV, &action, &before_);
  }
  PageWatch(const PageWatch&) = delete;
  PageWatch& operator=(const PageWatch&) = delete;
  ~PageWatch() { sigaction(SIGSEGV, &before_, nullptr); }

  static void add_pages_of(const std::function<void()>& code, std::set<std::size_t>& pages) {
    mprotect(watched.data(), watched.size(), PROT_NONE);
    code();
    mprotect(watched.data(), watched.size(), PROT_READ | PROT_WRITE);
    for (std::size_t page = 0; page < touched.size(); ++page) {
      if (touched[page].exchange(false)) pages.insert(page);
    }
  }

 private:
  static inline std::span<std::byte> watched;
  static inline std::array<std::atomic<bool>, 512> touched;
  struct sigaction before_{};
};

class LargeNode : public testing::TestWithParam<int> {
 protected:
  /// Only these ranks get outputs of their own, since all together would take gigabytes.
  [[nodiscard]] bool is_watched(int rank) const {
    return rank % ((size / 2) - 1) == 0 || rank == size - 1;
  }

  /// Element i of rank r's input is r + i + 1, so no result is 0.
  void run(Collective collective, std::size_t count, const SimulatedNode::Turn& turn) {
    const std::size_t longest = reduces(collective) && !scatters(collective) ? count : count * size;
    inputs.resize(longest + size);
    std::iota(inputs.begin(), inputs.end(), 1);
    node.run(
        [&](int rank) {
          std::vector<int>& output = outputs[is_watched(rank) ? rank : kNobody];
          output.resize(longest);
          if (is_watched(rank)) std::ranges::fill(output, 0);
          calls[rank] =
              call_on(collective, rank, size, count, std::span(inputs).subspan(rank), output);
          return calls[rank];
        },
        turn);
    for (int rank = 0; rank < size; ++rank) {
      for (std::size_t index = 0; is_watched(rank) && index < calls[rank].output.count(); ++index)
        ASSERT_EQ(outputs[rank][index], result(collective, rank, count, index)) << "rank " << rank;
    }
  }

  [[nodiscard]] int result(Collective collective, int rank, std::size_t count,
                           std::size_t index) const {
    const auto element =
        static_cast<int>((scatters(collective) ? rank * count : 0) + (index % count));
    if (!reduces(collective)) return static_cast<int>(index / count) + element + 1;
    return (size * (element + 1)) + (size * (size - 1) / 2);
  }

  int size = GetParam();
  SimulatedNode node{size};
  std::vector<int> inputs;
  std::map<int, std::vector<int>> outputs;
  std::map<int, detail::Call> calls;
};

// A page holds one rank's flags, or one branch's, of which a round uses one.
TEST_P(LargeNode, AShortCallReadsAtMost32Flags) {
  const PageWatch watch(node.flags());
  for (const Collective collective : kEvenCollectives) {
    for (const std::size_t count : {2, 64}) {
      SCOPED_TRACE(testing::Message() << name_of(collective) << " of " << count);
      std::map<int, std::set<std::size_t>> pages;
      run(collective, count,
          [&](int rank, const auto& advance) { PageWatch::add_pages_of(advance, pages[rank]); });
      std::size_t most = 0;
      for (const auto& [rank, touched] : pages) most = std::max(most, touched.size());
      EXPECT_GE(most, 8U);
      EXPECT_LE(most, 32U);
    }
  }
}

// A turn covers at most one round, so the growth of a slice in the output is a piece.
TEST_P(LargeNode, APeersPieceOfALongMoveHasAtLeast8KiB) {
  constexpr std::size_t kCount = (2 * kLeastPiece) + 100;
  for (const Collective collective : kEvenCollectives) {
    if (reduces(collective)) continue;
    SCOPED_TRACE(name_of(collective));
    std::map<std::pair<int, std::size_t>, std::size_t> filled;
    std::size_t least = kCount;
    run(collective, kCount, [&](int rank, const auto& advance) {
      advance();
      for (std::size_t start = 0; is_watched(rank) && start < calls[rank].output.count();
           start += kCount) {
        std::size_t& done = filled[{rank, start}];
        const std::size_t before = done;
        while (done < kCount && outputs[rank][start + done] != 0) ++done;
        if (done > before && done < kCount) least = std::min(least, done - before);
      }
    });
    EXPECT_GE(least, kLeastPiece);
  }
}

TEST_P(LargeNode, APieceOfALongSumHasAtLeast8KiB) {
  for (const Collective collective : kEvenCollectives) {
    for (const std::size_t total : {size * kLeastPiece / 2, size * kLeastPiece * 3}) {
      if (!reduces(collective)) continue;
      SCOPED_TRACE(testing::Message() << name_of(collective) << " of " << total);
      const std::uint64_t before = node.pieces_added_by(size - 1);
      run(collective, scatters(collective) ? total / size : total, {});
      const std::uint64_t pieces = node.pieces_added_by(size - 1) - before;
      ASSERT_GT(pieces, 0U);
      EXPECT_GE(total / pieces, kLeastPiece);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, LargeNode, testing::Values(128, 256), testing::PrintToStringParamName());

TEST(GroupMemory, IsAtMost2MiBForEachRankOfALargeNode) {
  for (const int ranks_on_node : {64, 128, 256}) {
    for (const int nodes : {1, 2, 16'384 / ranks_on_node}) {
      EXPECT_LE(SimulatedNode(ranks_on_node, nodes).staging_bytes_of_a_rank(), std::size_t{2} << 20)
          << nodes << " nodes of " << ranks_on_node;
    }
  }
}

}  // namespace
}  // namespace meshard::test
