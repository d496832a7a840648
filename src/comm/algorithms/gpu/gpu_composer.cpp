#include "comm/algorithms/composer.hpp"
#include "comm/algorithms/gpu/gpu_call.hpp"

namespace meshard::detail {
namespace {

/// Its parts have the first half of the staging memory, and its scratch memory is the second.
class GpuComposer final : public Composer {
 public:
  GpuComposer(const GpuCall& work, const std::function<void(const GpuCall&)>& run_part)
      : Composer(work.members),
        work_(work),
        run_part_(run_part),
        half_(round_down(work.staging.bytes() / 2, kCacheLine)) {}

 protected:
  Coroutine run_part(const Call& part) override {
    run_part_({part, work_.members, work_.group, work_.staging.slice(0, half_)});
    co_return;
  }

  // The backend compares every call while the GPU works.
  Coroutine compare(const Call& /*call*/) override { co_return; }

  [[nodiscard]] std::size_t longest_row(std::size_t rows) const override {
    return round_down(half_ / rows, kCacheLine);
  }
  [[nodiscard]] std::size_t most_gathered() const override { return half_ / 32; }
  View scratch(std::size_t count, DType dtype) override { return work_.stage(half_, count, dtype); }

  void reduce(const Terms& terms) override {
    kernels::cuda::reduce(work_.group.stream, {.first = terms.first,
                                               .terms = terms.rows,
                                               .pitch = terms.first.count(),
                                               .output = terms.output,
                                               .factor = terms.factor,
                                               .accumulate = terms.accumulate,
                                               .op = terms.op});
  }

  void scan_rows(View all, std::size_t rows, Op op) override {
    kernels::cuda::scan_rows(work_.group.stream, all, rows, op);
  }

  void fill_identity(View output, Op op) override {
    kernels::cuda::fill(work_.group.stream, output, kernels::identity_of(op, output.dtype()));
  }

 private:
  const GpuCall& work_;
  const std::function<void(const GpuCall&)>& run_part_;
  std::size_t half_;
};

}  // namespace

// Everything is only enqueued, so the coroutine never waits.
void compose(const GpuCall& work, const std::function<void(const GpuCall&)>& run_part) {
  GpuComposer composer(work, run_part);
  CoroutineRunner runner;
  runner.start([&] { return composer.run(work.call); });
  runner.resume();
}

}  // namespace meshard::detail
