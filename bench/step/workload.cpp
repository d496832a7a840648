#include "workload.hpp"

#include <array>
#include <cmath>
#include <ctime>
#include <thread>

#include "core/views.hpp"

namespace meshard::bench {
namespace {

// A prime, so that no misplaced shard goes unseen. With a rank's share, it is exact in bf16.
constexpr std::size_t kStepPeriod = 61;
constexpr int kShares = 64;

Milliseconds thread_time() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

/// What e4m3 leaves of a whole number below the period, under a scale that is a power of two.
float in_four_bits(float value) {
  const float step = value < 16 ? 1 : std::exp2(std::floor(std::log2(value)) - 3);
  return std::nearbyint(value / step) * step;
}

}  // namespace

// On the host, the block that is repeated stays in the nearest cache.
Workload::Workload(const Context& context, DType dtype, int data_rank, int data_size)
    : data_size_(data_size),
      on_gpu_(context.gpu().has_value()),
      block_(kStepPeriod << (on_gpu_ ? 16 : 6)),
      values_(context.allocate(block_ + kStepPeriod, DType::f32)),
      grads_(context.allocate(block_ + kStepPeriod, dtype)) {
  std::vector<float> numbers(block_ + kStepPeriod);
  for (std::size_t index = 0; index < numbers.size(); ++index) {
    numbers[index] = static_cast<float>((index % kStepPeriod) + (data_rank % kShares));
  }
  cast(numbers, values_);
  cast(values_, grads_);
  for (float& number : numbers) number -= static_cast<float>(data_rank % kShares);
  cast(numbers, values_);
}

void Workload::next_step() { ++step_; }

void Workload::wait_for_device() const {
  float first = 0;
  if (on_gpu_) cast(values_.view().slice(0, 1), {&first, 1});
}

void Workload::repeat(ConstView pattern, View into, std::size_t offset) const {
  for (std::size_t done = 0; done < into.count(); done += block_) {
    const View block = detail::clamp(into, done, block_);
    cast(pattern.slice((offset + step_) % kStepPeriod, block.count()), block);
  }
}

void Workload::compare(ConstView view, std::size_t offset,
                       const std::function<float(float)>& expected_for) {
  std::array<float, kStepPeriod> period{};
  for (std::size_t index = 0; index < kStepPeriod; ++index)
    period[index] = expected_for(static_cast<float>(index));
  std::vector<float> numbers(std::min(block_, view.count()));
  const bool is_on_gpu = view.device() == Device::cuda;
  std::vector<std::byte> copy(is_on_gpu ? numbers.size() * size_of(view.dtype()) : 0);
  for (std::size_t done = 0; done < view.count(); done += block_) {
    ConstView block = detail::clamp(view, done, block_);
    if (is_on_gpu) {
      const View on_host(copy.data(), block.count(), block.dtype());
      cast(block, on_host);
      block = on_host;
    }
    cast(block, {numbers.data(), block.count()});
    for (std::size_t index = 0; index < block.count(); ++index) {
      const float expected = period[(offset + step_ + index) % kStepPeriod];
      if (!(std::abs(numbers[index] - expected) <= 1e-4F)) ++wrong;
    }
  }
}

void Workload::write_value(View piece, std::size_t offset) const { repeat(values_, piece, offset); }
void Workload::write_grad(View part) const { repeat(grads_, part, 0); }

void Workload::check_grad(ConstView piece, std::size_t offset, float factor) {
  double shares = 0;
  for (int rank = 0; rank < data_size_; ++rank) shares += rank % kShares;
  const auto shift = static_cast<float>(shares / data_size_);
  compare(piece, offset, [&](float number) { return (number + shift) * factor; });
}

void Workload::check_value(ConstView part, bool is_quantized) {
  const auto expected_for = [&](float number) {
    return is_quantized ? in_four_bits(number) : number;
  };
  if (is_thorough) compare(part, 0, expected_for);
  // Each read from a GPU would take as long as a small collective.
  if (is_thorough || on_gpu_ || part.count() == 0) return;
  for (const std::size_t index : {std::size_t{0}, part.count() - 1})
    compare(part.slice(index, 1), index, expected_for);
}

// Busy time is the thread's own, so what a progress thread takes from its core counts as exposed.
void Workload::compute(bool backward) const {
  const Milliseconds share = compute_time * (backward ? 2 : 1) / 3;
  if (sleeps) {
    std::this_thread::sleep_for(share);
    return;
  }
  for (const Milliseconds end = thread_time() + share; thread_time() < end;) continue;
}

}  // namespace meshard::bench
