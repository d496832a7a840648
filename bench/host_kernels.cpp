// The host's kernels beside memcpy, on one core. Each result is checked before it is timed. Bytes
// are those read plus those written, for memcpy too.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <functional>
#include <vector>

#include "kernels/host/kernels.hpp"

namespace meshard {
namespace {

namespace kernel = kernels::host;

bool any_wrong = false;

/// Element i is `factor` times i % 16, which is exact in every float dtype.
class Ramp {
 public:
  Ramp(std::size_t count, DType dtype, double factor = 1)
      : bytes_(count * size_of(dtype)), view(bytes_.data(), count, dtype) {
    std::vector<double> period(kPeriod);
    for (std::size_t i = 0; i < kPeriod; ++i) period[i] = factor * static_cast<double>(i % 16);
    for (std::size_t done = 0; done < count; done += kPeriod) {
      const std::size_t run = std::min(kPeriod, count - done);
      kernel::cast({period.data(), run}, view.slice(done, run));
    }
  }

  [[nodiscard]] bool has_factor(double factor) const {
    return bytes_ == Ramp(view.count(), view.dtype(), factor).bytes_;
  }

 private:
  static constexpr std::size_t kPeriod = 4096;
  std::vector<std::byte> bytes_;

 public:
  View view;
};

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  benchmark::ClobberMemory();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Times `work` in turn with a memcpy that moves as many bytes.
void race_memcpy(benchmark::State& state, std::size_t bytes, const std::function<void()>& work,
                 const std::function<bool()>& is_right) {
  work();
  if (!is_right()) {
    any_wrong = true;
    state.SkipWithError("the result is wrong");
    return;
  }
  const Ramp from(bytes / 2 / sizeof(float), DType::f32);
  const Ramp to(from.view.count(), DType::f32);
  double seconds = 0;
  double memcpy_seconds = 0;
  while (state.KeepRunning()) {
    const double taken = seconds_of(work);
    state.SetIterationTime(taken);
    seconds += taken;
    memcpy_seconds +=
        seconds_of([&] { std::memcpy(to.view.data(), from.view.data(), to.view.bytes()); });
  }
  const double gigabytes =
      static_cast<double>(bytes) * static_cast<double>(state.iterations()) / 1e9;
  state.counters["GB/s"] = gigabytes / seconds;
  state.counters["memcpy GB/s"] = gigabytes / memcpy_seconds;
  state.counters["of memcpy"] = memcpy_seconds / seconds;
}

void cast(benchmark::State& state, DType from, DType to) {
  const Ramp input(state.range(), from);
  const Ramp output(state.range(), to, 0);
  race_memcpy(
      state, input.view.bytes() + output.view.bytes(),
      [&] { kernel::cast(input.view, output.view, kernel::stores_for(output.view.bytes())); },
      [&] { return output.has_factor(1); });
}

/// Blocks of 128 of a Ramp, which e4m3 holds exactly. They start on a cache line, as in a model.
struct Codes {
  struct alignas(64) Block {
    std::array<Float8E4M3, 128> codes;
  };

  explicit Codes(std::size_t count) : blocks(count / 128), scales(count / 128) {}

  std::vector<Block> blocks;
  std::vector<BFloat16> scales;
  kernels::Quantized view = {{blocks.data(), blocks.size() * 128, DType::f8_e4m3}, scales, 128};
};

void quantize(benchmark::State& state, DType from) {
  const Ramp input(state.range(), from);
  const Codes output(state.range());
  race_memcpy(
      state, input.view.bytes() + output.view.codes.bytes() + output.view.scales.bytes(),
      [&] {
        kernel::quantize(input.view, output.view, kernel::stores_for(output.view.codes.bytes()));
      },
      [&] {
        const Ramp back(state.range(), from, 0);
        kernel::dequantize(output.view, back.view);
        return back.has_factor(1);
      });
}

void dequantize(benchmark::State& state, DType to) {
  const Codes input(state.range());
  kernel::quantize(Ramp(state.range(), to).view, input.view);
  const Ramp output(state.range(), to, 0);
  race_memcpy(
      state, input.view.codes.bytes() + input.view.scales.bytes() + output.view.bytes(),
      [&] { kernel::dequantize(input.view, output.view); }, [&] { return output.has_factor(1); });
}

/// The range counts all terms.
void reduce(benchmark::State& state, DType from, DType to, int terms, Op op) {
  const std::size_t count = state.range() / terms;
  const Ramp input(count * terms, from);
  const Ramp output(count, to, 0);
  std::vector<const void*> places(terms);
  for (int term = 0; term < terms; ++term) places[term] = input.view.slice(term * count, 0).data();
  const kernel::Reduction reduction = {.inputs = places,
                                       .input_dtype = from,
                                       .output = output.view,
                                       .divisor = op == Op::avg ? terms : 1.0,
                                       .op = op,
                                       .stores = kernel::stores_for(output.view.bytes())};
  race_memcpy(
      state, input.view.bytes() + output.view.bytes(), [&] { kernel::reduce(reduction); },
      [&] { return output.has_factor(op == Op::sum ? terms : 1); });
}

void sum_of_squares(benchmark::State& state) {
  const Ramp values(state.range(), DType::f32);
  double sum = 0;
  race_memcpy(
      state, values.view.bytes(), [&] { sum = kernel::sum_of_squares(values.view); },
      [&] { return sum == 77.5 * static_cast<double>(state.range()); });
}

void scale(benchmark::State& state) {
  const Ramp values(state.range(), DType::f32);
  race_memcpy(
      state, 2 * values.view.bytes(), [&] { kernel::scale(values.view, -1); },
      [&] { return values.has_factor(-1); });
}

void adamw(benchmark::State& state) {
  const std::size_t count = state.range() / 4;
  const std::array all = {Ramp(count, DType::f32), Ramp(count, DType::f32), Ramp(count, DType::f32),
                          Ramp(count, DType::f32)};
  // The kernel zeroes the gradients. Betas of 1 keep the moments from fading to subnormals.
  const kernels::AdamWStep step = {1, 1, 1, 0, 1, 0.25F, 0, 1};
  race_memcpy(
      state, 8 * all[0].view.bytes(),
      [&] { kernel::adamw({all[0].view, all[1].view, all[2].view, all[3].view}, step); },
      [&] { return all[0].has_factor(0.5) && all[1].has_factor(0) && all[2].has_factor(2); });
}

void host_sizes(benchmark::internal::Benchmark* job) {
  job->Arg(1 << 15)   // In a core's own cache.
      ->Arg(1 << 27)  // Beyond any.
      ->UseManualTime()
      ->Unit(benchmark::kMicrosecond);
}

using enum DType;
BENCHMARK_CAPTURE(cast, f32_to_bf16, f32, bf16)->Apply(host_sizes);
BENCHMARK_CAPTURE(cast, f32_to_f16, f32, f16)->Apply(host_sizes);
BENCHMARK_CAPTURE(cast, bf16_to_f32, bf16, f32)->Apply(host_sizes);
BENCHMARK_CAPTURE(cast, f16_to_f32, f16, f32)->Apply(host_sizes);
BENCHMARK_CAPTURE(cast, f64_to_f32, f64, f32)->Apply(host_sizes);
BENCHMARK_CAPTURE(cast, f32_to_f8_e4m3, f32, f8_e4m3)->Apply(host_sizes);
BENCHMARK_CAPTURE(quantize, f32, f32)->Apply(host_sizes);
BENCHMARK_CAPTURE(quantize, bf16, bf16)->Apply(host_sizes);
BENCHMARK_CAPTURE(dequantize, bf16, bf16)->Apply(host_sizes);
BENCHMARK_CAPTURE(reduce, sum_2_f32, f32, f32, 2, Op::sum)->Apply(host_sizes);
BENCHMARK_CAPTURE(reduce, sum_8_f32, f32, f32, 8, Op::sum)->Apply(host_sizes);
BENCHMARK_CAPTURE(reduce, avg_2_bf16_to_f32, bf16, f32, 2, Op::avg)->Apply(host_sizes);
BENCHMARK_CAPTURE(reduce, avg_8_bf16_to_f32, bf16, f32, 8, Op::avg)->Apply(host_sizes);
BENCHMARK_CAPTURE(reduce, sum_2_bf16, bf16, bf16, 2, Op::sum)->Apply(host_sizes);
BENCHMARK_CAPTURE(reduce, max_2_f32, f32, f32, 2, Op::max)->Apply(host_sizes);
BENCHMARK(sum_of_squares)->Apply(host_sizes);
BENCHMARK(scale)->Apply(host_sizes);
BENCHMARK(adamw)->Apply(host_sizes);

}  // namespace
}  // namespace meshard

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmark::AddCustomContext("SIMD target", meshard::kernels::host::simd_target());
  benchmark::RunSpecifiedBenchmarks();
  return meshard::any_wrong ? 1 : 0;
}
