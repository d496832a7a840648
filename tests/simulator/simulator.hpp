#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "kernels/cuda/grid.hpp"

// A GPU that links in place of the CUDA runtime and NCCL. This is what tests can ask of it.
// docs/gpu-testing.md lists the rules that it enforces.

namespace meshard::sim {

/// What becomes of NCCL operations on which the ranks disagree. NCCL may do either of the last two.
enum class Mismatch { finding, hang, wrong_data };

struct Machine {
  std::uint64_t seed = 1;       ///< For the order among streams, and of NCCL's sums.
  int gpus = 8;                 ///< Before CUDA_VISIBLE_DEVICES, which is read too.
  int compute_capability = 9;   ///< Its major number.
  int driver = CUDART_VERSION;  ///< 0 for none.
  int nccl = 0;                 ///< 0 for TEST_SIMULATED_NCCL, or else the header's.
  /// cudaEventRecord blocks while its stream holds this much unfinished work.
  int queue_depth = 1024;
  Mismatch mismatch = Mismatch::finding;
  /// Without it, new memory takes no room on the host, and kernels, memsets and NCCL move no data.
  /// That is for tests of what a large call launches.
  bool computes = true;
};

/// Also ends the injections and drops below.
void configure(const Machine& machine);

/// A broken rule ends the process, unless one of these is alive to collect it.
class Findings {
 public:
  Findings();
  Findings(const Findings&) = delete;
  Findings& operator=(const Findings&) = delete;
  ~Findings();

  /// A line for each.
  [[nodiscard]] std::string text() const;

 private:
  std::string text_;
};

struct Counts {
  int allocations = 0;  ///< Of memory, streams and events.
  int host_waits = 0;   ///< Calls in which the application's thread waits for the GPU, or asks it.
  int kernels = 0;
  int live_allocations = 0;  ///< Of memory.
  int live_communicators = 0;
  int windows = 0;        ///< Live symmetric registrations.
  int registrations = 0;  ///< Live local ones.
  int aborts = 0;
  std::size_t allocated_bytes = 0;  ///< Of live GPU memory.
  /// What real NCCL would hold for the live communicators and their connections, on a node of
  /// H100s.
  std::size_t nccl_bytes = 0;
  int connections = 0;    ///< Made so far.
  int nccl_threads = 0;   ///< Started so far: one for each call on a non-blocking communicator.
  int timed_records = 0;  ///< Of events, so far.
  int revokes = 0;
  int peer_mappings = 0;   ///< Live ones.
  int memory_handles = 0;  ///< Live ones.
  int live_graphs = 0;
};

Counts counts();

/// Whether this thread is in the simulator, whose use of the heap is not the library's.
bool inside();

/// The next `times` calls whose names start so do nothing, and return the status.
/// With this status, they never return.
inline constexpr int kHang = -1;
void inject(const std::string& calls, int status, int times = 1);

/// NCCL's next operation waits for a peer on the host, until its communicator is revoked or
/// aborted.
void stall_next_operation();

/// Gives all communicators an asynchronous error, after which their work never ends.
void break_network();

/// Streams are numbered in the order of their making. The legacy stream is 0.
int number_of(cudaStream_t stream);
int streams_made();

/// cudaStreamWaitEvent does nothing where this says so.
void drop_waits(std::function<bool(int waiting_stream, int recording_stream)> which);

/// Kernels are not launched where this says so.
void drop_kernels(std::function<bool(const std::string& name)> which);

/// A kernel, copy or NCCL operation.
struct Launch {
  std::string name;
  int stream = 0;
  std::vector<std::uint32_t> clock;  ///< By stream: how much of its work must be done first.
  std::thread::id thread{};          ///< That enqueued it.
  std::vector<kernels::cuda::Footprint> footprints{};  ///< Only in launches_of. None repeats.
  int nccl_ranks = 0;  ///< Only in launches_of: the size of an NCCL operation's communicator.

  [[nodiscard]] bool follows(const Launch& other) const {
    return other.stream < std::ssize(clock) && clock[other.stream] >= other.clock[other.stream];
  }
};

/// What `action` enqueues.
std::vector<Launch> launches_of(const std::function<void()>& action);

}  // namespace meshard::sim
