// What meshard makes of a machine: its caches, NUMA domains and CPU quota.

#include "comm/descriptors/hardware.hpp"

#include <gtest/gtest.h>
#include <sched.h>

#include "comm/transports/shm/first_touch.hpp"
#include "core/cpu_quota.hpp"
#include "support/files.hpp"

namespace meshard::test {
namespace {

using detail::Place;

constexpr std::size_t kMiB = std::size_t{1} << 20;

std::array<int, 3> levels_of(const Place& place) {
  return {place.package, place.domain, place.cache};
}

TEST(Hardware, TheRealMachineHasTheRunningCpu) {
  ASSERT_LT(sched_getcpu(), std::ssize(detail::real_cpus()));
  EXPECT_NE(detail::real_cpus()[sched_getcpu()].place.domain, Place::kNone);
}

TEST(Hardware, ARankHasAPlaceAtTheLevelsThatItCannotLeave) {
  const std::vector cpus = detail::pretended_cpus({2, 2, 2, 8});
  ASSERT_EQ(cpus.size(), 64U);
  const std::vector ranks = detail::locate_ranks(cpus, {{0}, {1, 7}, {63}, {16, 24}, {31, 32}});
  EXPECT_EQ(levels_of(ranks[1].place), (std::array{0, 0, 0}));
  EXPECT_EQ(levels_of(ranks[2].place), (std::array{1, 3, 7}));
  EXPECT_EQ(levels_of(ranks[3].place), (std::array{0, 1, Place::kNone}));
  EXPECT_EQ(levels_of(ranks[4].place), levels_of(Place()));
  EXPECT_EQ(ranks[0].cache_bytes, 16 * kMiB);
  EXPECT_EQ(ranks[2].cache_bytes, 32 * kMiB);
  EXPECT_EQ(ranks[3].cache_bytes, 64 * kMiB);
}

TEST(Hardware, ANodesCopyLiesEvenlyInItsDomains) {
  detail::Topology topology;
  topology.node_of = {0, 0, 0, 0, 0};
  topology.local_rank_of = {0, 1, 2, 3, 4};
  for (const int domain : {3, 3, 3, 3, 1}) topology.places.push_back({.domain = domain});
  const std::size_t block = (8 * kMiB) - 100;
  std::map<std::size_t, std::size_t> stripes;
  std::map<int, std::size_t> in_domain;
  for (topology.rank = 0; topology.rank < 5; ++topology.rank) {
    detail::for_each_own_stripe({"all", {0, 1, 2, 3, 4}, topology}, block,
                                [&](std::size_t offset, std::size_t bytes) {
                                  EXPECT_TRUE(stripes.emplace(offset, bytes).second);
                                  in_domain[topology.places[topology.rank].domain] += bytes;
                                });
  }
  std::size_t end = 0;
  for (const auto& [offset, bytes] : stripes) EXPECT_EQ(std::exchange(end, end + bytes), offset);
  EXPECT_EQ(in_domain, (std::map<int, std::size_t>{{1, 4 * kMiB}, {3, (4 * kMiB) - 100}}));
}

class CpuQuota : public testing::Test {
 protected:
  void put(const std::filesystem::path& name, std::string_view text) {
    create_directories((root.path() / name).parent_path());
    root.put(name, text);
  }
  [[nodiscard]] double cores() const { return detail::find_cpu_quotas(root.path()).lowest.cores; }

  Scratch root;
};

TEST_F(CpuQuota, IsTheLowestOnTheWayUp) {
  put("proc/self/cgroup", "0::/pods/one/main\n");
  put("sys/fs/cgroup/pods/one/main/cpu.max", "max 100000\n");
  EXPECT_EQ(cores(), 0);
  put("sys/fs/cgroup/pods/cpu.max", "800000 100000\n");
  put("sys/fs/cgroup/pods/one/cpu.max", "250000 100000\n");
  EXPECT_EQ(cores(), 2.5);
}

TEST_F(CpuQuota, IsFoundInVersion1WhereOnlyTheContainersOwnGroupIsMounted) {
  put("proc/self/cgroup", "5:cpuset:/docker/abc\n4:cpu,cpuacct:/docker/abc\n");
  put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cores(), 0);
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "400000\n");
  EXPECT_EQ(cores(), 4);
}

TEST_F(CpuQuota, CountsOnceForTheRanksThatShareIt) {
  const auto within = [](const std::vector<detail::CpuQuota>& quotas) {
    std::vector<detail::CpuQuotas> unnested;
    unnested.reserve(quotas.size());
    for (const detail::CpuQuota& quota : quotas) unnested.push_back({quota, quota});
    return detail::cores_within(unnested, 128);
  };
  EXPECT_EQ(within({{7, 2.5}, {7, 2.5}, {7, 2.5}}), 2);
  EXPECT_EQ(within({{7, 2.5}, {8, 2.5}}), 5);
  EXPECT_EQ(within({{7, 0.1}}), 1);
  EXPECT_EQ(within({{7, 500}}), 128);
  EXPECT_EQ(within({{7, 2}, {}}), 128);
}

TEST_F(CpuQuota, OfAPodLimitsTheSumOfItsContainers) {
  put("sys/fs/cgroup/pod/cpu.max", "500000 100000\n");
  std::vector<detail::CpuQuotas> ranks;
  for (const std::string container : {"a", "b", "c"}) {
    put("proc/self/cgroup", "0::/pod/" + container + "\n");
    put("sys/fs/cgroup/pod/" + container + "/cpu.max", "200000 100000\n");
    ranks.push_back(detail::find_cpu_quotas(root.path()));
  }
  EXPECT_EQ(detail::cores_within(std::span(ranks).first(2), 128), 4);
  EXPECT_EQ(detail::cores_within(ranks, 128), 5);
}

}  // namespace
}  // namespace meshard::test
