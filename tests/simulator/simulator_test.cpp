// The simulator must find each fault that it promises to.

#include "simulator/simulator.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "simulator/kernel.hpp"
#include "support/errors.hpp"

namespace meshard::test {
namespace {

using kernels::cuda::Footprint;

class Simulator : public testing::Test {
 protected:
  Simulator() {
    sim::configure({});
    cudaMalloc(reinterpret_cast<void**>(&memory), 64);
    for (cudaStream_t& stream : streams) cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  }

  ~Simulator() override {
    cudaDeviceSynchronize();
    cudaEventDestroy(event);
  }

  /// A kernel whose first thread does the work.
  static void launch(
      cudaStream_t stream, Footprint footprint, const std::function<void()>& work = [] {}) {
    sim::start_kernel(stream, "probe", /*loaded=*/true, {}, {footprint},
                      [work](kernels::cuda::Thread thread) {
                        if (thread.index == 0) work();
                      });
  }

  static std::string findings_of(const std::function<void()>& action) {
    const sim::Findings findings;
    action();
    cudaDeviceSynchronize();
    return findings.text();
  }

  [[nodiscard]] Footprint reading() const { return {memory, 32, false}; }
  [[nodiscard]] Footprint writing(std::size_t from = 0) const { return {memory + from, 32, true}; }

  char* memory = nullptr;
  std::array<cudaStream_t, 2> streams{};
  cudaEvent_t event = nullptr;
};

TEST_F(Simulator, NewMemoryIsPoisoned) {
  std::array<float, 16> values{};
  cudaMemcpyAsync(values.data(), memory, 64, cudaMemcpyDefault, nullptr);
  cudaDeviceSynchronize();
  EXPECT_TRUE(std::ranges::all_of(values, [](float value) { return std::isnan(value); }));
}

TEST_F(Simulator, AHostAccessOrAnyFindingEndsTheTest) {
  EXPECT_DEATH(*static_cast<volatile char*>(memory) = 1, "the host touched GPU memory");
  EXPECT_DEATH(cudaStreamWaitEvent(streams[0], event, 0), "an event that was never recorded");
}

TEST_F(Simulator, WorkRunsOnlyWhenItIsWaitedFor) {
  std::array<bool, 2> ran{};
  for (const int i : {0, 1}) launch(streams[i], reading(), [&ran, i] { ran[i] = true; });
  EXPECT_EQ(cudaStreamQuery(streams[1]), cudaErrorNotReady);
  EXPECT_EQ(ran, (std::array{false, false}));
  EXPECT_EQ(cudaStreamQuery(streams[1]), cudaSuccess);
  EXPECT_EQ(ran, (std::array{false, true}));
  cudaDeviceSynchronize();
}

TEST_F(Simulator, TheSeedChoosesTheOrderAmongStreams) {
  const auto order_for = [&](std::uint64_t seed) {
    sim::configure({.seed = seed});
    std::string order;
    for (const char letter : {'a', 'B', 'c', 'D'}) {
      launch(streams[letter < 'a' ? 0 : 1], reading(), [&order, letter] { order += letter; });
    }
    cudaDeviceSynchronize();
    return order;
  };
  std::set<std::string> orders;
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    orders.insert(order_for(seed));
    EXPECT_EQ(order_for(seed), order_for(seed));
  }
  EXPECT_EQ(orders, (std::set<std::string>{"BDac", "BaDc", "BacD", "aBDc", "aBcD", "acBD"}));
}

TEST_F(Simulator, ConflictsNeedAnOrder) {
  const auto pair = [&](Footprint first, Footprint second, cudaStream_t other) {
    return findings_of([&] {
      launch(streams[0], first);
      launch(other, second);
    });
  };
  EXPECT_TRUE(mentions(pair(writing(), reading(), streams[1]), {"a race", "reads what probe"}));
  EXPECT_TRUE(mentions(pair(reading(), writing(31), streams[1]), {"a race", "writes what probe"}));
  EXPECT_TRUE(mentions(pair(writing(), writing(), nullptr), {"a race"}));
  EXPECT_EQ(pair(reading(), reading(), streams[1]), "");
  EXPECT_EQ(pair(writing(), writing(32), streams[1]), "");
  EXPECT_EQ(pair(writing(), writing(), streams[0]), "");

  cudaStreamCreateWithFlags(streams.data(), cudaStreamDefault);
  EXPECT_EQ(pair(writing(), writing(), nullptr), "");
}

TEST_F(Simulator, AWaitBindsToTheRecordBeforeIt) {
  const auto with_the_write = [&](bool before_the_record) {
    return findings_of([&] {
      if (before_the_record) launch(streams[0], writing());
      cudaEventRecord(event, streams[0]);
      cudaStreamWaitEvent(streams[1], event, 0);
      if (!before_the_record) launch(streams[0], writing());
      cudaEventRecord(event, streams[0]);
      launch(streams[1], reading());
    });
  };
  EXPECT_EQ(with_the_write(true), "");
  EXPECT_TRUE(mentions(with_the_write(false), {"a race"}));
}

TEST_F(Simulator, AKernelIsHeldToAlignmentAndToItsFootprints) {
  const auto vector_at = [&](std::size_t offset, bool writes) {
    return findings_of([&] {
      launch(nullptr, reading(), [=, this] { sim::reach(memory + offset, 16, 16, writes); });
    });
  };
  EXPECT_EQ(vector_at(16, false), "");
  EXPECT_TRUE(mentions(vector_at(8, false), {"a misaligned access of 16 bytes"}));
  EXPECT_TRUE(mentions(vector_at(32, false), {"read outside its footprints"}));
  EXPECT_TRUE(mentions(vector_at(0, true), {"wrote outside its footprints"}));
  EXPECT_TRUE(mentions(findings_of([&] { launch(nullptr, writing(33)); }), {"passes the end"}));
}

TEST_F(Simulator, PinnedMemoryIsTheCopysUntilItEnds) {
  unsigned char* pinned = nullptr;
  cudaMallocHost(reinterpret_cast<void**>(&pinned), 1);
  *pinned = 7;
  cudaMemcpyAsync(memory, pinned, 1, cudaMemcpyDefault, nullptr);
  EXPECT_TRUE(mentions(findings_of([&] { *pinned = 8; }), {"changed pinned memory"}));
  cudaMemcpyAsync(pinned, memory, 1, cudaMemcpyDefault, nullptr);
  EXPECT_EQ(*pinned, 0xFF);
  cudaDeviceSynchronize();
  EXPECT_EQ(*pinned, 8);
}

TEST_F(Simulator, AGraphKeepsItsArgumentsAndEachLaunchIsChecked) {
  std::vector<int> seen;
  int argument = 1;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t instance = nullptr;
  cudaStreamBeginCapture(streams[0], cudaStreamCaptureModeRelaxed);
  launch(streams[0], writing(), [&seen, argument] { seen.push_back(argument); });
  ASSERT_EQ(cudaStreamEndCapture(streams[0], &graph), cudaSuccess);
  cudaGraphInstantiateWithFlags(&instance, graph, 0);
  const auto replay = [&] {
    ++argument;
    cudaGraphLaunch(instance, streams[0]);
  };
  for (int turn = 0; turn < 2; ++turn) EXPECT_EQ(findings_of(replay), "");
  EXPECT_EQ(seen, (std::vector{1, 1}));
  launch(streams[1], reading());
  EXPECT_TRUE(mentions(findings_of(replay), {"a race"}));
  cudaFree(memory);
  EXPECT_TRUE(mentions(findings_of(replay), {"memory that is freed"}));
  cudaGraphExecDestroy(instance);
  cudaGraphDestroy(graph);
}

TEST_F(Simulator, EventsDoNotCrossTheEdgeOfACapture) {
  cudaGraph_t graph = nullptr;
  cudaEventRecord(event, streams[1]);
  const std::string findings = findings_of([&] {
    cudaStreamBeginCapture(streams[0], cudaStreamCaptureModeRelaxed);
    cudaStreamWaitEvent(streams[0], event, 0);
    cudaEventRecord(event, streams[0]);
    cudaStreamWaitEvent(streams[1], event, 0);
    launch(streams[1], reading());
    EXPECT_EQ(cudaStreamEndCapture(streams[0], &graph), cudaErrorStreamCaptureUnjoined);
    cudaStreamWaitEvent(streams[1], event, 0);
    cudaEventQuery(event);
  });
  EXPECT_TRUE(mentions(findings, {"an event from outside the capture", "a stream outside a capture",
                                  "recorded in a capture was queried"}));
}

TEST_F(Simulator, AnIllegalAddressFailsAllLaterCalls) {
  sim::inject("cudaStreamQuery", cudaErrorIllegalAddress);
  EXPECT_EQ(cudaStreamQuery(nullptr), cudaErrorIllegalAddress);
  EXPECT_EQ(cudaDeviceSynchronize(), cudaErrorIllegalAddress);
  sim::configure({});
}

TEST_F(Simulator, MemoryMustOutliveItsWork) {
  launch(streams[0], writing());
  EXPECT_TRUE(mentions(findings_of([&] { cudaFree(memory); }), {"freed under probe"}));
  EXPECT_EQ(findings_of([&] { cudaFree(memory); }), "");
  EXPECT_TRUE(mentions(findings_of([&] { launch(nullptr, reading()); }), {"memory that is freed"}));
}

}  // namespace
}  // namespace meshard::test
