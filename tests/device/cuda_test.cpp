// meshard beside the application's own CUDA calls.

#include "meshard/cuda.hpp"

#include "fsdp/helpers.hpp"
#include "support/array.hpp"
#include "support/errors.hpp"

namespace meshard::test {
namespace {

class Cuda : public WithContext {
 protected:
  Cuda() { EXPECT_EQ(cudaStreamCreateWithFlags(&own, cudaStreamDefault), cudaSuccess); }
  ~Cuda() override { EXPECT_EQ(cudaStreamDestroy(own), cudaSuccess); }

  void begin_capture() const {
    ASSERT_EQ(cudaStreamBeginCapture(own, cudaStreamCaptureModeGlobal), cudaSuccess);
  }

  /// Fails if meshard has spoilt the capture.
  void end_capture() const {
    cudaGraph_t graph = nullptr;
    ASSERT_EQ(cudaStreamEndCapture(own, &graph), cudaSuccess);
    EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
  }

  cudaStream_t own = nullptr;
};

TEST_F(Cuda, TheContextLeavesItsGpuCurrent) {
  int current = -1;
  ASSERT_EQ(cudaGetDevice(&current), cudaSuccess);
  EXPECT_EQ(context.gpu(), current);
  EXPECT_EQ(context.device(), Device::cuda);
}

TEST_F(Cuda, StreamsAreNamedNonBlockingAndHavePriorities) {
  const Stream normal = context.make_stream("normal");
  const Stream urgent = context.make_stream("urgent", {.priority = Priority::high});
  EXPECT_EQ(urgent.name(), "urgent");
  unsigned flags = 0;
  ASSERT_EQ(cudaStreamGetFlags(cuda::native(normal), &flags), cudaSuccess);
  EXPECT_EQ(flags, unsigned{cudaStreamNonBlocking});
  std::array<int, 2> priorities{};
  ASSERT_EQ(cudaStreamGetPriority(cuda::native(normal), priorities.data()), cudaSuccess);
  ASSERT_EQ(cudaStreamGetPriority(cuda::native(urgent), &priorities[1]), cudaSuccess);
  EXPECT_LT(priorities[1], priorities[0]);

  const Event unrecorded = context.make_event();
  normal.wait(unrecorded);
  EXPECT_TRUE(unrecorded.reached());
}

TEST_F(Cuda, AllBuffersAreZeroedAndLieWhereTheySay) {
  const std::array buffers = {context.allocate(77, DType::f32), world.allocate(77, DType::f32),
                              world.allocate(77, DType::f32, {.symmetric = true}),
                              context.allocate_pinned(77, DType::f32)};
  for (const Buffer& buffer : buffers) {
    const bool pinned = &buffer == &buffers.back();
    cudaPointerAttributes place{};
    ASSERT_EQ(cudaPointerGetAttributes(&place, buffer.view().data()), cudaSuccess);
    EXPECT_EQ(place.type, pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice);
    EXPECT_EQ(buffer.view().device(), pinned ? Device::host : Device::cuda);
    EXPECT_TRUE(holds(buffer, std::vector<double>(77)));
  }
}

TEST_F(Cuda, TheApplicationsMemoryAndStreamWorkInItsOrder) {
  void* memory = nullptr;
  ASSERT_EQ(cudaMalloc(&memory, 1000 * sizeof(int)), cudaSuccess);
  const View values = cuda::view(static_cast<int*>(memory), 1000);
  const Buffer result = context.allocate_pinned(1000, DType::i32);
  const Stream stream = cuda::wrap(context, own, "own");
  EXPECT_EQ(cuda::native(stream), own);
  ASSERT_EQ(cudaMemsetAsync(cuda::data<int>(values), 1, values.bytes(), own), cudaSuccess);
  world.all_reduce(values, values, {.stream = stream});
  cast(values, result, {.stream = stream});
  stream.synchronize();
  EXPECT_EQ(std::ranges::count(result.as<int>(), 0x01010101 * size), 1000);
  EXPECT_EQ(cudaFree(memory), cudaSuccess);
}

TEST_F(Cuda, RecordsOfStructsMoveWhole) {
  using Point = std::array<double, 3>;
  const Array<double> memory(context, std::size_t{3} * size, rank);
  auto* const points = reinterpret_cast<Point*>(cuda::data<double>(View(memory)));
  world.all_gather_v(cuda::records(points + rank, 1), cuda::records(points, size),
                     std::vector<std::size_t>(size, 1));
  EXPECT_EQ(memory.get().back(), size - 1);
}

TEST_F(Cuda, HostCollectivesWorkBesideIt) {
  const Buffer shared = world.allocate(10, DType::i32, {.device = Device::host});
  const Stream side = context.make_stream("side", {.device = Device::host});
  shared.as<int>()[9] = 2;
  world.all_reduce(shared, shared, {.stream = side});
  side.synchronize();
  EXPECT_EQ(shared.as<int>()[9], 2 * size);
}

TEST_F(Cuda, MixedUpDevicesAreRefusedAndNothingFails) {
  const Array<float> on_gpu(context, 8, 1);
  std::vector<float> on_host(8);
  std::vector<double> wide(8);
  const Stream gpu_stream = context.make_stream("gpu");
  const Stream host_stream = context.make_stream("host", {.device = Device::host});
  const View posing_as_gpu = cuda::view(on_host.data(), 8);
  const View posing_as_host(cuda::data<float>(View(on_gpu)), 8);
  const View misaligned(static_cast<char*>(posing_as_host.data()) + 2, 4, DType::f32, Device::cuda);
  const auto sum = [&](View values, const Stream& stream = {}) {
    return [=, this] { world.all_reduce(values, values, {.stream = stream}); };
  };

  EXPECT_TRUE(refused({"all_reduce", "is not GPU memory"}, sum(posing_as_gpu)));
  EXPECT_TRUE(refused({"its view says host", "cuda::view"}, sum(posing_as_host)));
  EXPECT_TRUE(refused({"misaligned", "multiple of 4"}, sum(misaligned)));
  EXPECT_TRUE(refused({"cuda memory, but the stream is a host"}, sum(on_gpu, host_stream)));
  EXPECT_TRUE(refused({"host memory, but the stream is a cuda"}, sum(on_host, gpu_stream)));
  EXPECT_TRUE(refused({"the output host memory"}, [&] { world.all_reduce(on_gpu, on_host); }));
  EXPECT_TRUE(refused({"only copies", "f32 cannot become f64"}, [&] { cast(on_gpu, wide); }));
  EXPECT_TRUE(refused({"is not GPU memory"}, [&] { cast(on_gpu, posing_as_gpu); }));
  EXPECT_TRUE(refused({"work for the GPU"}, [&] { cast(on_gpu, on_host, {host_stream}); }));
  EXPECT_TRUE(refused({"read on the host"}, [&] { std::ignore = View(on_gpu).as<float>(); }));
  EXPECT_TRUE(refused({"taken for GPU"}, [&] { std::ignore = cuda::data<float>(View(on_host)); }));
  EXPECT_TRUE(refused({"is a cuda event"}, [&] { host_stream.record(context.make_event()); }));
  EXPECT_TRUE(refused({"no cudaStream_t"}, [&] { std::ignore = cuda::native(host_stream); }));
  EXPECT_TRUE(refused({"cudaStreamPerThread"},
                      [&] { std::ignore = cuda::wrap(context, cudaStreamPerThread, "mine"); }));

  sum(on_gpu)();
  EXPECT_EQ(on_gpu.get(), std::vector(8, static_cast<float>(size)));
}

TEST_F(Cuda, OneRankOutOfMemoryFailsTheAllocationOnAllAndNothingElse) {
  const std::size_t count = rank == size - 1 ? std::size_t{1} << 48 : 1;
  EXPECT_TRUE(fails(ErrorCode::out_of_memory, {"out of GPU memory", "1.0 PiB"},
                    [&] { std::ignore = world.allocate(count, DType::f32); }));
  if (size > 1) {
    EXPECT_TRUE(fails(ErrorCode::mismatch, {"symmetric, 5 f32", "symmetric, 6 f32"}, [&] {
      std::ignore = world.allocate(rank == 0 ? 5 : 6, DType::f32, {.symmetric = true});
    }));
  }
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  const Array one(context, 1, 1);
  world.all_reduce(one, one);
  EXPECT_EQ(one.get()[0], size);
}

TEST_F(Cuda, CaptureIntoAGraphIsRefusedAndTheModelGoesOn) {
  const Stream stream = cuda::wrap(context, own, "own");
  const Array<float> threes(context, 100, 3);
  Fsdp model(flat_mesh(context), {.stream = stream});
  const Unit unit = model.add_unit("u");
  const Param w = unit.add("w", {100});
  model.build();
  AdamW optimizer(model);
  const auto backward = [&] {
    unit.backward([&](const Pass& pass) { cast(threes, pass.grad(w), {stream}); });
  };
  const auto is_refused = [](const std::string& call, const std::function<void()>& action) {
    return fails(ErrorCode::misuse, {call, "captured into a CUDA graph"}, action);
  };

  begin_capture();
  EXPECT_TRUE(is_refused("Unit::backward was called while stream \"own\"", backward));
  EXPECT_TRUE(is_refused("Fsdp::finish_backward", [&] { model.finish_backward(); }));
  EXPECT_TRUE(is_refused("clip_grad_norm", [&] { model.clip_grad_norm(1); }));
  EXPECT_TRUE(is_refused("AdamW::step", [&] { optimizer.step(); }));
  EXPECT_TRUE(is_refused("all_reduce", [&] { world.all_reduce(threes, threes, {{}, stream}); }));
  // The legacy stream is ordered against this one.
  EXPECT_TRUE(is_refused("all_reduce", [&] { world.all_reduce(threes, threes); }));
  end_capture();

  backward();
  model.finish_backward();
  EXPECT_EQ(model.clip_grad_norm(100).get(), 30);
}

TEST(CudaContext, HandlesThatOutliveItThrow) {
  end_shared_context();
  auto context = std::make_unique<Context>(MPI_COMM_WORLD, on_tested_device());
  const Group world = context->world();
  const Stream stream = context->make_stream("late");
  const Event event = context->make_event();
  const Buffer buffer = world.allocate(8, DType::f32, {.symmetric = true});
  const View view = buffer;
  world.all_reduce(buffer, buffer, {.stream = stream});
  context.reset();
  EXPECT_TRUE(fails(ErrorCode::misuse, {"has ended"}, [&] { world.all_reduce(view, view); }));
  EXPECT_TRUE(fails(ErrorCode::misuse, {"has ended"}, [&] { stream.record(event); }));
  EXPECT_TRUE(fails(ErrorCode::misuse, {"context ended"}, [&] { std::ignore = buffer.view(); }));
  EXPECT_TRUE(refused({"no context with Device::cuda"}, [&] { cast(view, view); }));
}

}  // namespace
}  // namespace meshard::test
