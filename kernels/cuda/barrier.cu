#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/launch.cuh"

namespace meshard::kernels::cuda {
namespace {

// The status lies on the host, where a look costs a microsecond.
constexpr unsigned kPollsBetweenChecks = 256;

// The count of barriers lies in GPU memory, so each replay of a CUDA graph takes new numbers.
struct EnterBarrier {
  struct State {
    std::uint64_t number;
    std::uint64_t began;
    int next;  ///< The first GPU that is not known to have entered.
    unsigned polls;
  };

  Barrier barrier;

  [[nodiscard]] __device__ bool has_failed() const {
    return (load_flag(&barrier.status->is_aborted) | load_flag(&barrier.status->missing)) != 0;
  }

  __device__ void tell_all(std::uint64_t number) const {
    fence();
    for (int gpu = 0; gpu < barrier.gpus; ++gpu) {
      std::uint64_t* flags =
          gpu == barrier.self ? barrier.own : barrier.mapped + (gpu * barrier.pitch);
      store_flag(flags + barrier.self, number);
    }
  }

  // The work behind a failed barrier overwrites memory that a slow peer may still be reading. That
  // peer must not pass its own next barrier and trust the sum, so this GPU resets its flag there.
  __device__ void leave() const {
    tell_all(0);
    fence();
  }

  [[nodiscard]] __device__ State begin() const {
    // After a failure, this GPU's data may be garbage.
    if (has_failed()) {
      leave();
      return {0, 0, barrier.gpus, 0};
    }
    const std::uint64_t number = load_flag(barrier.own + barrier.self) + 1;
    tell_all(number);
    return {number, nanoseconds_now(), 0, 0};
  }

  __device__ bool is_over(State& state) const {
    while (state.next < barrier.gpus && load_flag(barrier.own + state.next) >= state.number) {
      ++state.next;
    }
    if (state.next == barrier.gpus) {
      fence();
      return true;
    }
    if (++state.polls % kPollsBetweenChecks != 0) return false;
    if (!has_failed()) {
      // Signed, since the driver may set the clock back.
      const auto waited = static_cast<std::int64_t>(nanoseconds_now() - state.began);
      if (waited < barrier.most_nanoseconds) return false;
      store_flag(&barrier.status->call, barrier.call);
      fence();
      store_flag(&barrier.status->missing, 1 + load_flag(barrier.own + barrier.gpus + state.next));
    }
    leave();
    return true;
  }
};

}  // namespace

void barrier(cudaStream_t stream, const Barrier& barrier) {
  launch_waiting(stream, "barrier", EnterBarrier{barrier});
}

}  // namespace meshard::kernels::cuda
