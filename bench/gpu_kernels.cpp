// The GPU's kernels beside a device-to-device copy, on one GPU and without MPI. Each is checked
// against the host's kernel before it is timed. Bytes are those read plus those written.

#include <benchmark/benchmark.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <random>
#include <vector>

#include "device/cuda/check.hpp"
#include "device/cuda/gpu_choice.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/loading.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard {
namespace {

using detail::check_cuda;
namespace gpu = kernels::cuda;
namespace host = kernels::host;

// Between two events, so that the gap before the first launch is a small share.
constexpr int kLaunchesPerTiming = 10;

// Fixed, or Google Benchmark would make gigabytes of inputs several times to choose a number.
constexpr int kTimings = 10;

void copy_bytes(void* to, const void* from, std::size_t bytes) {
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, nullptr), "cudaMemcpyAsync");
}

void wait_for_gpu() { check_cuda(cudaDeviceSynchronize(), "cudaDeviceSynchronize"); }

/// The same elements on the host and on the GPU.
class Twins {
 public:
  explicit Twins(ConstView values) : bytes_(values.bytes()) {
    void* memory = nullptr;
    check_cuda(cudaMalloc(&memory, bytes_.size()), "cudaMalloc");
    on_host = View(bytes_.data(), values.count(), values.dtype());
    on_gpu = View(memory, values.count(), values.dtype(), Device::cuda);
    host::cast(values, on_host);
    upload();
  }

  /// Random values from 0 to 1.
  Twins(std::size_t count, DType dtype)
      : Twins(ConstView(random_bytes(count, dtype).data(), count, dtype)) {}

  Twins(const Twins&) = delete;
  Twins& operator=(const Twins&) = delete;
  ~Twins() { static_cast<void>(cudaFree(on_gpu.data())); }

  [[nodiscard]] std::vector<std::byte> download() const {
    std::vector<std::byte> copy(bytes_.size());
    copy_bytes(copy.data(), on_gpu.data(), copy.size());
    wait_for_gpu();
    return copy;
  }

  [[nodiscard]] bool agree() const { return download() == bytes_; }

  View on_host;
  View on_gpu;

 private:
  static std::vector<std::byte> random_bytes(std::size_t count, DType dtype) {
    // Drawing all values would take longer than the benchmark. A prime shares no factor with any
    // stride of a kernel, so an element from the wrong place still differs.
    constexpr std::size_t kPeriod = 65521;
    static std::minstd_rand random;
    std::vector<float> values(std::min(count, kPeriod));
    for (float& value : values) value = static_cast<float>(random()) * 0x1p-31F;
    std::vector<std::byte> bytes(count * size_of(dtype));
    const View all(bytes.data(), count, dtype);
    for (std::size_t done = 0; done < count; done += kPeriod) {
      const std::size_t run = std::min(kPeriod, count - done);
      host::cast(ConstView(values).slice(0, run), all.slice(done, run));
    }
    return bytes;
  }

  void upload() const {
    copy_bytes(on_gpu.data(), bytes_.data(), bytes_.size());
    wait_for_gpu();
  }

  std::vector<std::byte> bytes_;
};

double seconds_for(const std::function<void()>& launch) {
  std::array<cudaEvent_t, 2> events{};
  for (cudaEvent_t& event : events) {
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDefault), "cudaEventCreateWithFlags");
  }
  check_cuda(cudaEventRecord(events[0], nullptr), "cudaEventRecord");
  for (int turn = 0; turn < kLaunchesPerTiming; ++turn) launch();
  check_cuda(cudaEventRecord(events[1], nullptr), "cudaEventRecord");
  wait_for_gpu();
  float milliseconds = 0;
  check_cuda(cudaEventElapsedTime(&milliseconds, events[0], events[1]), "cudaEventElapsedTime");
  for (cudaEvent_t event : events) check_cuda(cudaEventDestroy(event), "cudaEventDestroy");
  return milliseconds / 1e3 / kLaunchesPerTiming;
}

/// Times `launch` in turn with a copy that moves as many bytes.
void measure(benchmark::State& state, std::size_t bytes, const std::function<void()>& launch,
             const std::function<bool()>& is_right) {
  // A profiler picks this launch by the name.
  nvtxRangePushA("checked");
  launch();
  nvtxRangePop();
  if (!is_right()) detail::fail(ErrorCode::mismatch, "the GPU's result differs from the host's");
  const Twins from(bytes / 2 / sizeof(float), DType::f32);
  const Twins to(from.on_host);
  const auto copy = [&] { copy_bytes(to.on_gpu.data(), from.on_gpu.data(), to.on_gpu.bytes()); };
  double seconds = 0;
  double copy_seconds = 0;
  while (state.KeepRunning()) {
    const double taken = seconds_for(launch);
    state.SetIterationTime(taken);
    seconds += taken;
    copy_seconds += seconds_for(copy);
  }
  const double gigabytes =
      static_cast<double>(bytes) * static_cast<double>(state.iterations()) / 1e9;
  state.counters["GB/s"] = gigabytes / seconds;
  state.counters["copy GB/s"] = gigabytes / copy_seconds;
  state.counters["of copy"] = copy_seconds / seconds;
}

void time_cast(benchmark::State& state, DType from, DType to) {
  const Twins input(state.range(), from);
  const Twins output(state.range(), to);
  host::cast(input.on_host, output.on_host);
  measure(
      state, input.on_gpu.bytes() + output.on_gpu.bytes(),
      [&] { gpu::cast(nullptr, input.on_gpu, output.on_gpu); }, [&] { return output.agree(); });
}

/// From f32 shards, or back into bf16 values.
void time_quantize(benchmark::State& state, bool back) {
  constexpr std::size_t kBlock = 128;
  const Twins shard(state.range(), DType::f32);
  const Twins codes(state.range(), DType::f8_e4m3);
  const Twins scales(state.range() / kBlock, DType::bf16);
  const Twins values(back ? state.range() : kBlock, DType::bf16);
  const kernels::Quantized on_host = {codes.on_host, scales.on_host, kBlock};
  const kernels::Quantized on_gpu = {codes.on_gpu, scales.on_gpu, kBlock};
  const std::size_t payload = codes.on_gpu.bytes() + scales.on_gpu.bytes();
  if (back) {
    host::dequantize(on_host, values.on_host);
    measure(
        state, payload + values.on_gpu.bytes(),
        [&] { gpu::dequantize(nullptr, on_gpu, values.on_gpu); }, [&] { return values.agree(); });
    return;
  }
  host::quantize(shard.on_host, on_host);
  measure(
      state, payload + shard.on_gpu.bytes(), [&] { gpu::quantize(nullptr, shard.on_gpu, on_gpu); },
      [&] { return codes.agree() && scales.agree(); });
}

/// What FSDP's reduction does: averages the terms into an f32 shard. The range counts all terms.
void time_reduce(benchmark::State& state, DType dtype, int terms) {
  const std::size_t count = state.range() / terms;
  const Twins input(count * terms, dtype);
  const Twins output(count, DType::f32);
  std::vector<const void*> places(terms);
  for (int term = 0; term < terms; ++term)
    places[term] = input.on_host.slice(term * count, 0).data();
  const double divisor = terms;
  host::reduce({.inputs = places,
                .input_dtype = dtype,
                .output = output.on_host,
                .divisor = divisor,
                .accumulate = true});
  measure(
      state, input.on_gpu.bytes() + (2 * output.on_gpu.bytes()),
      [&] {
        gpu::reduce(nullptr, {.first = input.on_gpu.slice(0, count),
                              .terms = terms,
                              .pitch = count,
                              .output = output.on_gpu,
                              .divisor = divisor,
                              .accumulate = true});
      },
      [&] { return output.agree(); });
}

/// What packs a redistribution from rows to columns: each of 8 peers gets `width` columns.
void time_box_copy(benchmark::State& state, DType from, DType to, std::int64_t width) {
  constexpr std::int64_t kPeers = 8;
  const std::int64_t rows = std::max<std::int64_t>(state.range() / (kPeers * width), 1);
  const Twins input(kPeers * rows * width, from);
  const Twins output(kPeers * rows * width, to);
  kernels::BoxTable table;
  for (std::int64_t peer = 0; peer < kPeers; ++peer) {
    const auto box = kernels::BoxCopy::of(
        std::array{rows, width}, {peer * width, std::array<std::int64_t, 2>{kPeers * width, 1}},
        {peer * rows * width, std::array<std::int64_t, 2>{width, 1}});
    host::copy_box(input.on_host, output.on_host, box);
    table.entries.push_back({box, box.count});
  }
  measure(
      state, input.on_gpu.bytes() + output.on_gpu.bytes(),
      [&] { gpu::copy_boxes(nullptr, input.on_gpu, output.on_gpu, table, 0); },
      [&] { return output.agree(); });
}

void time_inspect(benchmark::State& state) {
  const Twins values(state.range(), DType::f32);
  std::array<std::int32_t, 2> flags{};
  const Twins found{ConstView(flags)};
  auto* const culprit = static_cast<std::int32_t*>(found.on_gpu.data());
  const kernels::InspectedGrad grad = {values.on_gpu, 1, culprit + 1};
  measure(
      state, values.on_gpu.bytes(), [&] { gpu::inspect(nullptr, {&grad, 1}, culprit, nullptr); },
      [&] {
        std::memcpy(flags.data(), found.download().data(), sizeof(flags));
        return flags == std::array{0, 1};
      });
}

void time_sum_squares(benchmark::State& state) {
  const Twins values(state.range(), DType::f32);
  const std::vector<double> zeros(kernels::kNormWorkspace);
  const Twins workspace{ConstView(zeros)};
  measure(
      state, values.on_gpu.bytes(),
      [&] { gpu::measure(nullptr, {&values.on_gpu, 1}, Norm::two, workspace.on_gpu); },
      [&] {
        double sum = 0;
        std::memcpy(&sum, workspace.download().data(), sizeof(sum));
        return std::abs((sum / host::sum_of_squares(values.on_host)) - 1) < 1e-9;
      });
}

void time_clip(benchmark::State& state) {
  const Twins values(state.range(), DType::f32);
  const double one = 1;
  const Twins squared_norm({&one, 1});
  host::scale(values.on_host, static_cast<float>(1 / (1 + 1e-6)));
  measure(
      state, 2 * values.on_gpu.bytes(),
      [&] { gpu::clip(nullptr, {&values.on_gpu, 1}, squared_norm.on_gpu, Norm::two, 1); },
      [&] { return values.agree(); });
}

/// One launch for the range's elements, cut into that many parameters.
void time_adamw(benchmark::State& state, std::size_t params) {
  const std::size_t count = state.range();
  const std::array all = {Twins(count, DType::f32), Twins(count, DType::f32),
                          Twins(count, DType::f32), Twins(count, DType::f32)};
  // The kernel zeroes the gradients. Betas of 1 keep the moments from fading to subnormals.
  const kernels::AdamWStep step = {1, 0.1F, 1, 0.001F, 1, 1e-4F, 1.5F, 1e-8F};
  host::adamw({all[0].on_host, all[1].on_host, all[2].on_host, all[3].on_host}, step);
  const kernels::UpdatePlan<kernels::AdamWStep> plan = {step};
  const Twins plans(ConstView(&plan, sizeof(plan), DType::u8));
  std::vector<kernels::Update<kernels::AdamWStep>> updates;
  for (std::size_t first = 0; first < count; first += count / params) {
    const auto part = [&](int which) { return all[which].on_gpu.slice(first, count / params); };
    updates.push_back(
        {{part(0), part(1), part(2), part(3)}, static_cast<decltype(&plan)>(plans.on_gpu.data())});
  }
  measure(
      state, 8 * all[0].on_gpu.bytes(), [&] { gpu::update(nullptr, updates); },
      [&] { return std::ranges::all_of(all, &Twins::agree); });
}

void sizes(benchmark::internal::Benchmark* job) {
  job->Arg(1 << 12)   // The cost of a launch.
      ->Arg(1 << 20)  // In the cache.
      ->Arg(1 << 27)  // Far beyond it.
      ->Iterations(kTimings)
      ->UseManualTime()
      ->Unit(benchmark::kMicrosecond);
}

using enum DType;
BENCHMARK_CAPTURE(time_cast, f32_to_f32, f32, f32)->Apply(sizes);
BENCHMARK_CAPTURE(time_cast, f32_to_bf16, f32, bf16)->Apply(sizes);
BENCHMARK_CAPTURE(time_cast, f32_to_f16, f32, f16)->Apply(sizes);
BENCHMARK_CAPTURE(time_cast, bf16_to_f32, bf16, f32)->Apply(sizes);
BENCHMARK_CAPTURE(time_cast, f32_to_f8_e4m3, f32, f8_e4m3)->Apply(sizes);
BENCHMARK_CAPTURE(time_quantize, from_f32, false)->Apply(sizes);
BENCHMARK_CAPTURE(time_quantize, back_to_bf16, true)->Apply(sizes);
BENCHMARK_CAPTURE(time_reduce, one_f32, f32, 1)->Apply(sizes);
BENCHMARK_CAPTURE(time_reduce, two_bf16, bf16, 2)->Apply(sizes);
BENCHMARK_CAPTURE(time_reduce, eight_bf16, bf16, 8)->Apply(sizes);
BENCHMARK_CAPTURE(time_box_copy, rows_of_1024, f32, f32, 1024)->Apply(sizes);
BENCHMARK_CAPTURE(time_box_copy, rows_of_1024_to_bf16, f32, bf16, 1024)->Apply(sizes);
BENCHMARK_CAPTURE(time_box_copy, rows_of_1001, f32, f32, 1001)->Apply(sizes);
BENCHMARK_CAPTURE(time_box_copy, rows_of_16, f32, f32, 16)->Apply(sizes);
BENCHMARK_CAPTURE(time_box_copy, rows_of_3, f32, f32, 3)->Apply(sizes);
BENCHMARK(time_inspect)->Apply(sizes);
BENCHMARK(time_sum_squares)->Apply(sizes);
BENCHMARK(time_clip)->Apply(sizes);
BENCHMARK_CAPTURE(time_adamw, one_parameter, 1)->Apply(sizes);
BENCHMARK_CAPTURE(time_adamw, 32_parameters, 32)->Apply(sizes);

void run_benchmarks() {
  benchmark::AddCustomContext("GPU", detail::choose_gpu(std::nullopt, 0).name);
  gpu::preload();
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace
}  // namespace meshard

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  try {
    meshard::run_benchmarks();
  } catch (const meshard::Error& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
  return 0;
}
