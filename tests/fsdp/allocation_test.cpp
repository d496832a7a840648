// A program of its own, because it replaces the allocator's entry points. Every operator new and
// every C allocation in the process passes through them, on any thread.

#include <dlfcn.h>
#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <limits>
#include <numeric>

#include "comm/api/context_state.hpp"
#include "core/access.hpp"
#include "fsdp/helpers.hpp"
#include "support/array.hpp"

namespace {

std::atomic<bool> counting = false;
std::atomic<long> allocations = 0;

bool is_mpi(void* code) {
  Dl_info library{};
  if (dladdr(code, &library) == 0 || library.dli_fname == nullptr) return false;
  const std::string_view path = library.dli_fname;
  const std::string_view name = path.substr(path.rfind('/') + 1);
  constexpr std::array kPrefixes = {"libmpi", "libopen-", "libpmix", "libevent", "mca_"};
  return std::ranges::any_of(kPrefixes,
                             [&](const char* prefix) { return name.starts_with(prefix); });
}

// MPI grows its own pools when it likes, which is beyond the library.
void count(void* caller) {
  if (counting && !meshard::test::inside_simulator() && !is_mpi(caller)) ++allocations;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {
void* __libc_malloc(std::size_t bytes);
void* __libc_calloc(std::size_t items, std::size_t bytes);
void* __libc_realloc(void* old, std::size_t bytes);
void* __libc_memalign(std::size_t alignment, std::size_t bytes);
void* __real_mmap(void* place, std::size_t bytes, int protection, int flags, int file,
                  off_t offset);

void* malloc(std::size_t bytes) noexcept {
  count(__builtin_return_address(0));
  return __libc_malloc(bytes);
}
void* calloc(std::size_t items, std::size_t bytes) noexcept {
  count(__builtin_return_address(0));
  return __libc_calloc(items, bytes);
}
void* realloc(void* old, std::size_t bytes) noexcept {
  count(__builtin_return_address(0));
  return __libc_realloc(old, bytes);
}
void* aligned_alloc(std::size_t alignment, std::size_t bytes) noexcept {
  count(__builtin_return_address(0));
  return __libc_memalign(alignment, bytes);
}
int posix_memalign(void** result, std::size_t alignment, std::size_t bytes) noexcept {
  count(__builtin_return_address(0));
  *result = __libc_memalign(alignment, bytes);
  return *result == nullptr ? ENOMEM : 0;
}
// The linker sends the library's calls here. A replaced mmap would not do: Open MPI overwrites the
// code of that function when it loads UCX.
void* __wrap_mmap(void* place, std::size_t bytes, int protection, int flags, int file,
                  off_t offset) {
  count(__builtin_return_address(0));
  return __real_mmap(place, bytes, protection, flags, file, offset);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

namespace meshard::test {
namespace {

template <class Action>
long allocations_in(Action action) {
  allocations = 0;
  counting = true;
  action();
  counting = false;
  return allocations;
}

using Allocations = Placed;

// Only a long wait polls the watchdog, and the first such wait may come in any step. This test must
// stay the first, since the end of a context polls too.
TEST(FirstLongWait, AllocatesNothing) {
  const Context context(MPI_COMM_SELF);
  // The watchdog skips a poll that closely follows its last one.
  fall_behind();
  EXPECT_EQ(allocations_in([&] { detail::Access::state(context).rank().watchdog().poll(); }), 0);
}

TEST(AllocationCounter, SeesTheLibrarysHeapAndPagesOnAnyThread) {
  const Context context(MPI_COMM_SELF);
  EXPECT_EQ(allocations_in([&] { std::ignore = context.make_event(); }), 1);
  EXPECT_EQ(
      allocations_in([] { munmap(mmap(nullptr, 1, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1); }),
      1);
  std::atomic<int> stage = 0;
  const std::jthread other([&] {
    while (stage != 1) std::this_thread::yield();
    std::ignore = context.make_event();
    stage = 2;
  });
  EXPECT_GE(allocations_in([&] {
              for (stage = 1; stage != 2;) std::this_thread::yield();
            }),
            1);
}

TEST_P(Allocations, NoneInAStepAfterTheFirst) {
  // The second has all that changes the way of gathers and updates.
  for (const auto& [is_full, dtype, replicas] :
       {std::tuple{false, DType::f32, 2}, {true, DType::bf16, 1}}) {
    const Mesh mesh(context, {{"rep", std::gcd(size, replicas)}, {"dp", kRest}});
    Fsdp model(mesh, {.replicate = {"rep"},
                      .precision = {.stored = dtype, .quantize = is_full},
                      .local_accumulation = true,
                      .reshard_within_node = is_full,
                      .offload = is_full});
    std::vector<std::pair<Unit, Param>> layers;
    for (int index = 0; index < 5; ++index) {
      const Unit unit = model.add_unit("a layer with a long name, number " + std::to_string(index));
      layers.emplace_back(unit, unit.add("weight", {30, 50 + index}));
    }
    const Param tied = layers[0].second;
    layers.back().first.uses(tied);
    model.build();
    std::vector<Param> params = model.params();
    params.pop_back();
    AdamW optimizer(params);
    Muon muon({layers.back().second}, {[](const MatrixProduct& /*product*/) {}}, {.iterations = 1});
    const Array<float> ones(context, 2000, 1);
    double norm = 0;

    const auto microbatch = [&](int number) {
      for (const auto& layer : layers) {
        std::ignore = layer.first.begin_forward().tensor(layer.second).local();
        layer.first.end_forward();
      }
      // Queues get longest when a rank is late, and that must not make them grow.
      if (number == 3 && rank == 0) fall_behind();
      for (auto layer = layers.rbegin(); layer != layers.rend(); ++layer) {
        layer->first.backward([&](const Pass& pass) {
          if (layer == layers.rbegin()) std::ignore = pass.grad(tied);
          const View grad = pass.grad(layer->second);
          cast(ones.slice(0, grad.count()), grad);
        });
      }
      model.finish_backward();
    };
    const auto step = [&](int number) {
      for (const GradSync sync : {GradSync::none, GradSync::all}) {
        model.set_grad_sync(sync);
        microbatch(number);
      }
      model.sum_shared_grad(tied.name(), world);
      model.clip_grad_norm(std::numeric_limits<double>::infinity(), {.across = world});
      norm = model.clip_grad_norm(1).get();
      world.all_reduce({&norm, 1}, {&norm, 1}, {.op = Op::avg});
      optimizer.step();
      muon.step();
      model.zero_grad();
    };
    step(1);
    for (int number = 2; number <= 4; ++number) {
      EXPECT_EQ(allocations_in([&] { step(number); }), 0) << "step " << number;
    }
    EXPECT_NEAR(norm * norm, 4 * 30 * 260, 1e-6);
  }
}

TEST_P(Allocations, NoneInABlockingCallAfterTheFirst) {
  const std::vector<std::size_t> counts(size, 3000);
  const Array<float> whole(context, std::size_t{3000} * size);
  const Array<float> other(context, std::size_t{3000} * size);
  const View slice = other.slice(0, 3000);
  const auto calls = [&] {
    world.broadcast(whole, whole, 0);
    world.reduce(whole, other, 0);
    world.gather(slice, whole, 0);
    world.scatter(whole, slice, 0);
    world.all_gather_v(slice, whole, counts);
    world.reduce_scatter_v(whole, slice, counts);
    world.all_to_all_v(whole, other, counts, counts);
    world.exchange(whole, (rank + 1) % size, other, (rank + size - 1) % size);
    world.gather_v(slice, whole, counts, 0);
    world.scatter_v(whole, slice, counts, 0);
    world.all_to_all(whole, whole);
    world.scan(whole, other);
    world.all_reduce(whole, other, {.factor = 2});
    world.barrier();
  };
  calls();
  EXPECT_EQ(allocations_in(calls), 0);
}

TEST_P(Allocations, NoneInARedistributionAfterTheFirst) {
  const Mesh mesh(context, {{"a", size % 2 == 0 ? 2 : 1}, {"b", kRest}});
  const DistTensor target(mesh, {30, 50}, DType::bf16, {{}, {"b", "a"}});
  for (const Layout& layout : {Layout({Shard(0), Shard(0)}), Layout({Shard(0), Partial()})}) {
    const DistTensor source(mesh, {30, 50}, DType::f32, layout);
    const Redistribution plan(source, target, {.scratch_bytes = 500});
    const Stream side = context.make_stream("side");
    const auto runs = [&] {
      plan.run(source, target, {side});
      plan.run(source, target);
    };
    runs();
    // Queues get longest when a rank is late.
    if (rank == 0) fall_behind();
    EXPECT_EQ(allocations_in(runs), 0);
  }
}

TEST_P(Allocations, NoneInAHaloExchange) {
  const Mesh mesh(context, {{"a", size % 2 == 0 ? 2 : 1}, {"b", kRest}});
  const TensorOptions options{.ghosts = {.width = {2}, .periodic = {true}, .corners = true}};
  const std::array fields = {DistTensor(mesh, {30, 500}, DType::f64, {{"a"}, {"b"}}, options),
                             DistTensor(mesh, {30, 50}, DType::f32, {{"b"}, {"a"}}, options)};
  const HaloExchange halo(fields);
  const Stream side = context.make_stream("side");
  const auto runs = [&] {
    halo.fill(fields);
    halo.begin_add(fields);
    halo.finish();
    halo.fill(fields, {side});
    halo.add(fields);
  };
  runs();
  if (rank == 0) fall_behind();
  EXPECT_EQ(allocations_in(runs), 0);
}

RUN_IN_ALL_PLACEMENTS(Allocations);

using LongRuns = WithContext;

TEST_F(LongRuns, MemoryStaysFlatOverTenThousandSteps) {
  NEEDS_RANKS(size == 2 && !is_simulated());
  Fsdp model(flat_mesh(context), {.precision = {DType::f16}});
  const std::array units = {model.add_unit("a"), model.add_unit("b"), model.add_unit("c")};
  for (const Unit& unit : units) std::ignore = unit.add("w", {1000});
  model.build();
  AdamW optimizer(model);
  LossScaler scaler(model);
  const auto steps = [&](int count) {
    for (int step = 0; step < count; ++step) {
      for (const Unit& unit : units) unit.forward([](const Pass& /*pass*/) {});
      for (const int index : {2, 1, 0}) units[index].backward([](const Pass& /*pass*/) {});
      model.finish_backward();
      scaler.update();
      optimizer.step();
    }
  };
  steps(100);
  // This counts MPI's heap too.
  const std::size_t heap = mallinfo2().uordblks;
  EXPECT_EQ(allocations_in([&] { steps(10'000); }), 0);
  EXPECT_LE(mallinfo2().uordblks, heap + 65536);
}

}  // namespace
}  // namespace meshard::test
