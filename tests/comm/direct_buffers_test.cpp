// Which of a call's buffers MPI may use. jobs_test.cpp fails such calls in real jobs.

#include "comm/algorithms/inter_node/direct_buffers.hpp"

#include <gtest/gtest.h>

namespace meshard::test {
namespace {

using detail::Agreement;
using detail::Collective;

class Lending : public testing::Test {
 protected:
  using Both = std::pair<bool, bool>;

  Lending() { library_.add(*in_library, in_library); }

  /// Whether MPI gets the input and the output of a blocking call, whose peer has these facts.
  Both lent(std::span<int> memory, std::uint64_t of_peer,
            Collective collective = Collective::all_gather) {
    const detail::Call call{.collective = collective,
                            .input = memory.first(2),
                            .output = memory.subspan(2, 4),
                            .hints = {.is_blocking = true}};
    all = {.facts = buffers.offer(call, {.input = true, .output = true}) | of_peer};
    const detail::DirectAccess direct = buffers.decide(all);
    return {direct.input, direct.output};
  }

 private:
  detail::LibraryBuffers library_;

 protected:
  std::vector<int> ordinary = std::vector<int>(6);
  std::shared_ptr<std::vector<int>> in_library = std::make_shared<std::vector<int>>(6);
  detail::DirectBuffers buffers{library_};
  Agreement all;
};

TEST_F(Lending, IfAllBlockMpiGetsAnyBufferAndMustGiveItBack) {
  EXPECT_EQ(lent(ordinary, 0), Both(true, true));
  EXPECT_TRUE(buffers.must_come_back(ordinary));
  EXPECT_FALSE(buffers.must_come_back(*in_library));
  EXPECT_FALSE(detail::DirectBuffers::needs_closing(all));
}

TEST_F(Lending, IfAPeerHasEnqueuedMpiGetsNoOrdinaryBuffer) {
  EXPECT_EQ(lent(ordinary, Agreement::kEnqueued), Both(false, false));
  EXPECT_FALSE(buffers.must_come_back(ordinary));
}

TEST_F(Lending, IfAPeerHasEnqueuedMpiWritesOnlyToTheGatheredCopy) {
  EXPECT_EQ(lent(*in_library, Agreement::kEnqueued), Both(true, false));
  EXPECT_TRUE(detail::DirectBuffers::needs_closing(all));
  EXPECT_EQ(lent(*in_library, Agreement::kEnqueued, Collective::shared_gather), Both(true, true));
  EXPECT_EQ(buffers.owners()[1], in_library);
}

TEST_F(Lending, AFirstCallMayBeLateAndSoAgreesTwice) {
  lent(ordinary, 0);
  EXPECT_TRUE(detail::DirectBuffers::needs_guard(all));
}

}  // namespace
}  // namespace meshard::test
