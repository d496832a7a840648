// Memory, address space, mappings, descriptors and communicators come back when their owners end.

#include <sys/resource.h>

#include <fstream>
#include <iostream>
#include <numeric>
#include <random>

#include "support/errors.hpp"
#include "support/footprint.hpp"
#include "support/ranks.hpp"

namespace meshard::test {
namespace {

constexpr std::int64_t kMiB = 1 << 20;
/// What a rank's cache of freed buffers may hold.
constexpr std::int64_t kCachedBytes = 16 * kMiB;

#ifdef __SANITIZE_ADDRESS__
constexpr bool kIsSanitized = true;
#else
constexpr bool kIsSanitized = false;
#endif

/// Collective. No rank frees or allocates while another measures.
Footprint measure() {
  MPI_Barrier(MPI_COMM_WORLD);
  const Footprint footprint = Footprint::now();
  MPI_Barrier(MPI_COMM_WORLD);
  return footprint;
}

/// The limits leave room for a cache that is fuller than before, and for a late new arena.
testing::AssertionResult is_flat(const Footprint& before, const Footprint& after,
                                 std::int64_t more_addresses = 0) {
  const int size = world_size();
  const std::int64_t more_mappings = 8 + (more_addresses > 0 ? 4 * size : 0);
  const bool memory_is_flat =
      after.heap_bytes <= before.heap_bytes + (2 * kMiB) &&
      after.resident_bytes <= before.resident_bytes + (4 * kMiB) &&
      after.address_bytes - after.reserved_bytes <=
          before.address_bytes - before.reserved_bytes + (12 * kMiB) + more_addresses &&
      after.mappings <= before.mappings + more_mappings;
  // AddressSanitizer holds on to freed memory, to catch a later use, so the process always grows.
  if ((memory_is_flat || kIsSanitized) &&
      after.shared_bytes <= before.shared_bytes + (size * kCachedBytes) &&
      after.descriptors <= before.descriptors && after.communicators <= before.communicators) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "\nbefore: " << before << "\nafter:  " << after;
}

void build_model(const Mesh& mesh, std::int64_t elements,
                 const std::function<void()>& while_alive = {}) {
  Fsdp model(mesh);
  for (const char* name : {"a", "b"}) std::ignore = model.add_unit(name).add("w", {elements});
  model.build();
  if (while_alive) while_alive();
}

/// Lowers a limit of this process for a scope.
class Limit {
 public:
  Limit(int resource, rlim_t value) : resource_(resource) {
    getrlimit(resource, &before_);
    const rlimit lowered{value, before_.rlim_max};
    EXPECT_EQ(setrlimit(resource, &lowered), 0);
  }
  Limit(const Limit&) = delete;
  Limit& operator=(const Limit&) = delete;
  ~Limit() { setrlimit(resource_, &before_); }

 private:
  int resource_;
  rlimit before_{};
};

void expect_sums(const Group& group, const Buffer& buffer) {
  const View ends = buffer.view().slice(buffer.view().count() - 50'000, 50'000);
  std::iota(ends.as<int>().begin(), ends.as<int>().end(), 0);
  group.all_reduce(ends, ends);
  EXPECT_EQ(ends.as<int>().back(), 49'999 * group.size());
}

class Resources : public WithContext {
 protected:
  std::vector<int> random_subset() {
    std::vector<int> ranks = world.ranks();
    std::ranges::shuffle(ranks, shared);
    ranks.resize(1 + (shared() % size));
    return ranks;
  }

  Mesh mesh{context, {{"dp", kRest}}};
  std::mt19937_64 shared{test_seed()};
  std::mt19937_64 own{test_seed() + 1 + rank};
};

TEST_F(Resources, ModelsInTurnHoldNoMoreThanTheLargest) {
  NEEDS_RANKS(size == 2);
  std::int64_t of_the_largest = 0;
  build_model(mesh, 2'000'000, [&] { of_the_largest = measure().shared_bytes; });
  std::int64_t most = 0;
  for (int turn = 0; turn < 100; turn += 3) {
    build_model(mesh, 1'000'000 + (turn * 10'000),
                [&] { most = std::max(most, measure().shared_bytes); });
  }
  EXPECT_GT(of_the_largest, 20 * kMiB);
  EXPECT_LE(most, of_the_largest * 5 / 4);
}

TEST_F(Resources, ATensorThatKeepsGrowingStaysFlatInAddresses) {
  NEEDS_RANKS(size == 2);
  const auto make = [&](int step) {
    DistTensor(mesh, {size * (kMiB + (step * (kMiB / 256)))}, DType::u8, {{"dp"}});
  };
  make(0);
  const Footprint before = measure();
  for (int step = 1; step < 600; ++step) make(step);
  EXPECT_TRUE(is_flat(before, measure(), size * (12 * kMiB)));
}

TEST_F(Resources, LiveBuffersOfRandomSizesReachAPlateau) {
  NEEDS_RANKS(size == 2);
  std::array<Buffer, 16> live;
  const auto replace = [&](int times) {
    for (int turn = 0; turn < times; ++turn)
      live.at(own() % live.size()) =
          world.allocate(own() % (std::size_t{1} << (own() % 21)), DType::u8);
  };
  replace(2000);
  const Footprint before = measure();
  replace(18'000);
  EXPECT_TRUE(is_flat(before, measure(), size * (8 * kMiB)));
}

TEST_F(Resources, MeshesOverChangingSubsetsEndWhenDropped) {
  NEEDS_RANKS(size > 2);
  std::vector<int> values(30'000);
  const auto make = [&] {
    Mesh part(context, {{"dp", kRest}}, {.ranks = random_subset()});
    if (part.contains(rank)) part.group("dp").all_reduce(values, values);
    return part;
  };
  for (int turn = 0; turn < 100; ++turn) make();
  const Footprint before = measure();
  for (int turn = 0; turn < 200; ++turn) make();
  EXPECT_TRUE(is_flat(before, measure(), size * (8 * kMiB)));

  // Dropping frees them, and no later call has to.
  std::vector<Mesh> held(100);
  std::ranges::generate(held, make);
  const std::int64_t while_held = measure().shared_bytes;
  held.clear();
  EXPECT_LT(measure().shared_bytes, while_held / 4);
  EXPECT_EQ(context.groups().size(), 2U);
}

TEST_F(Resources, RingsForMessagesTakeMemoryAtTheirFirstUse) {
  NEEDS_RANKS(size == 2);
  const std::int64_t before = measure().shared_bytes;
  const Group group = world.duplicate();
  EXPECT_LE(measure().shared_bytes, before + (4 * sysconf(_SC_PAGESIZE)));
  std::vector<int> values(2000);
  const View all = values;
  group.exchange(all.slice(0, 1000), 1 - rank, all.slice(1000, 1000), 1 - rank);
  // Each rank has used one of its four cells.
  EXPECT_GE(measure().shared_bytes, before + (kMiB / 8));
  EXPECT_LT(measure().shared_bytes, before + (kMiB / 4));
}

// The kernel frees a file without a name when its last process ends, however that ends.
TEST_F(Resources, SharedMemoryHasNoNameThatAKillCouldLeaveBehind) {
  NEEDS_RANKS(size == 2);
  const Buffer buffer = world.allocate(kMiB, DType::u8);
  const auto address = reinterpret_cast<std::uintptr_t>(buffer.view().data());
  std::ifstream maps("/proc/self/maps");
  std::string mapping;
  for (std::string line; std::getline(maps, line) && std::stoull(line, nullptr, 16) <= address;)
    mapping = line;
  EXPECT_TRUE(mentions(mapping, {"rw-s", "/memfd:meshard", "(deleted)"}));
}

TEST(Padding, TakesNoMemoryUntilItIsWritten) {
  NEEDS_RANKS(world_size() == 2);
  for (const std::size_t shm_bytes : {SIZE_MAX, std::size_t{0}}) {
    const Context context(MPI_COMM_WORLD,
                          {.timeout = kTimeout, .log = LogLevel::error, .shm_bytes = shm_bytes});
    const Mesh mesh(context, {{"dp", kRest}});
    const Footprint before = measure();
    const DistTensor tensor(mesh, {64 * kMiB}, DType::u8, {{Cut("dp", {(64 * kMiB) - 1})}});
    const Footprint after = measure();
    EXPECT_LT(after.shared_bytes - before.shared_bytes, 65 * kMiB);
    EXPECT_LT(after.resident_bytes - before.resident_bytes, (context.rank() == 0 ? 68 : 4) * kMiB);
    EXPECT_EQ(tensor.storage().as<std::uint8_t>()[(64 * kMiB) - 2], 0);
  }
}

TEST(Contexts, ThatExceptionsEndLeaveNothingBehind) {
  NEEDS_RANKS(world_size() == 2);
  const auto run_and_throw = [](int turn) {
    const Context context(MPI_COMM_WORLD, {.timeout = kTimeout, .pretend_nodes = {0, turn % 2}});
    const Buffer buffer = context.world().allocate(500'000, DType::i32);
    expect_sums(context.world(), buffer);
    // A message that no one receives, and a receive that no one serves.
    context.world().send(buffer.view().slice(0, 1), 1 - context.rank());
    const Request unanswered = context.world().duplicate().irecv(buffer, 1 - context.rank());
    throw Error(ErrorCode::io, "the user's own");
  };
  const auto run = [&](int times) {
    for (int turn = 0; turn < times; ++turn)
      EXPECT_TRUE(fails(ErrorCode::io, {"the user's own"}, [&] { run_and_throw(turn); }));
    // The communicators are freed in the waits of later contexts.
    Context(MPI_COMM_WORLD).close();
  };
  run(10);
  const Footprint before = measure();
  run(200);
  Footprint after = measure();
  // The last context's may still be on their way.
  after.communicators -= 2;
  EXPECT_TRUE(is_flat(before, after));
}

class Limits : public WithContext {
 protected:
  Limits() : WithContext({.timeout = kTimeout, .log = LogLevel::error}) {}
};

TEST_F(Limits, OnAddressesGivePrivateBuffersAndThenAnErrorOnAllRanks) {
  NEEDS_RANKS(size > 1);
  constexpr std::size_t kCount = 100 * kMiB / sizeof(int);
  const Footprint before = measure();
  // Room for this rank's own buffer, but not for a peer's.
  std::optional<Limit> limit;
  if (rank == size - 1) limit.emplace(RLIMIT_AS, before.address_bytes + (170 * kMiB));
  const Buffer buffer = world.allocate(kCount, DType::i32);
  EXPECT_LE(measure().shared_bytes, before.shared_bytes + kMiB);
  expect_sums(world, buffer);
  EXPECT_TRUE(fails(ErrorCode::out_of_memory, {"cannot allocate 100.0 MiB"},
                    [&] { std::ignore = world.allocate(kCount, DType::i32); }));
  expect_sums(world, world.allocate(50'000, DType::i32));
}

TEST_F(Limits, NoFreeDescriptorKeepsNothingFromWorking) {
  if (kIsSanitized) GTEST_SKIP() << "UBSan needs a free descriptor to check an object's type";
  const Limit none(RLIMIT_NOFILE, rank == size - 1 ? 0 : 1024);
  expect_sums(world.duplicate(), world.allocate(5'000'000, DType::i32));
}

TEST_F(Limits, AContextThatCannotShareMemorySaysWhyAndWorks) {
  if (kIsSanitized) GTEST_SKIP() << "UBSan needs a free descriptor to check an object's type";
  NEEDS_RANKS(size > 1);
  struct Case {
    int resource;
    int limited_rank;
    std::string cause;
  };
  // A file beyond the limit on its size would have ended the process.
  for (const Case& each : {Case{RLIMIT_NOFILE, 1, "rank 1: socket: Too many open files"},
                           Case{RLIMIT_FSIZE, 0, "ulimit -f"}}) {
    testing::internal::CaptureStderr();
    std::optional<Limit> limit;
    if (rank == each.limited_rank)
      limit.emplace(each.resource, each.resource == RLIMIT_FSIZE ? 100'000 : 0);
    const Context other(MPI_COMM_WORLD, {.timeout = kTimeout});
    limit.reset();
    const std::string log = testing::internal::GetCapturedStderr();
    EXPECT_TRUE(rank != 0 || mentions(log, {"slower path", each.cause})) << log;
    expect_sums(other.world(), other.world().allocate(50'000, DType::i32));
  }
}

// TEST_SOAK_OBJECTS is the number of turns, which ci/soak raises.
TEST_F(Resources, SoakOfAllKindsStaysFlat) {
  const char* wanted = std::getenv("TEST_SOAK_OBJECTS");
  const int turns = wanted != nullptr ? std::stoi(wanted) : 600;
  // Each rank keeps an object for a time of its own.
  std::array<std::shared_ptr<void>, 8> kept;
  const auto keep = [&]<class Object>(Object object) {
    kept.at(own() % kept.size()) = std::make_shared<Object>(std::move(object));
  };
  const auto run = [&](int times) {
    for (int turn = 0; turn < times; ++turn) {
      const auto count =
          static_cast<std::int64_t>(1 + (shared() % (std::size_t{1} << (shared() % 17))));
      const std::vector<int> ranks = random_subset();
      const Mesh part(context, {{"axis" + std::to_string(shared() % 50), kRest}}, {.ranks = ranks});
      const Group half = world.split(static_cast<int>(own() % 2));
      int sum = 1;
      half.all_reduce({&sum, 1}, {&sum, 1});
      ASSERT_EQ(sum, half.size());
      keep(half.allocate(own() % (4 * count), DType::u8));
      keep(DistTensor(part, {count}, DType::f32, {{part.axes()[0].name}}));
      keep(half);
      if (!part.contains(rank)) continue;
      keep(context.make_group(ranks));
      build_model(part, count);
    }
    kept = {};
  };
  run(turns / 2);
  const Footprint before = measure();
  run(turns - (turns / 2));
  const Footprint after = measure();
  EXPECT_TRUE(is_flat(before, after, size * (24 * kMiB)));
  if (wanted != nullptr && rank == 0)
    std::cout << "halfway: " << before << "\nat the end: " << after << '\n';
}

}  // namespace
}  // namespace meshard::test
