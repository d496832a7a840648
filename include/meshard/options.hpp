#pragma once

#include <chrono>
#include <cstddef>
#include <limits>
#include <optional>
#include <vector>

#include "meshard/device.hpp"

namespace meshard {

/// Who advances enqueued work while the caller is outside the library.
enum class ProgressMode {
  automatic,  ///< A progress thread, which leaves MPI alone below MPI_THREAD_MULTIPLE.
  thread,     ///< A progress thread for all work. An error below MPI_THREAD_MULTIPLE.
  caller,     ///< No one: work advances only inside library calls.
};

enum class LogLevel { off, warn, info, debug };

/// The environment variable named beside a field overrides it, so a job can be tuned unbuilt.
struct ContextOptions {
  /// With Device::cuda, each rank takes a GPU. Collectives on host memory work beside it.
  Device device = Device::host;

  /// MESHARD_GPU. The GPU to take, among those that the rank sees. By default its place among the
  /// ranks of its machine, modulo the number of those GPUs.
  std::optional<int> gpu{};

  /// MESHARD_TIMEOUT, in seconds. The longest that a rank waits for another.
  std::chrono::duration<double> timeout{600};

  /// MESHARD_PROGRESS: auto, thread or caller.
  ProgressMode progress = ProgressMode::automatic;

  /// MESHARD_LOG: off, warn, info or debug. Lines go to stderr.
  LogLevel log = LogLevel::off;

  /// MESHARD_CHUNK_BYTES. The size of a staging slot; the same on all ranks.
  std::size_t chunk_bytes = std::size_t{64} * 1024;

  /// MESHARD_GPU_STAGING_BYTES. The GPU memory in which each group prepares and adds up the data of
  /// its reductions; the same on all ranks.
  std::size_t gpu_staging_bytes = std::size_t{32} * 1024 * 1024;

  /// MESHARD_SHM_BYTES. The most shared memory that a rank takes. Beyond it, or where the machine
  /// has no more, buffers are private and data moves through MPI: slower, with the same results.
  std::size_t shm_bytes = std::numeric_limits<std::size_t>::max();

  /// MESHARD_SINGLE_COPY: on or off. Whether a rank may read a large buffer from a peer's own
  /// memory, with process_vm_readv. If one rank may not, or the machine refuses it, none does.
  bool single_copy = true;

  /// MESHARD_PRETEND_NODES, such as "0,0,1"; the same on all ranks. Splits a machine for tests:
  /// rank r has label r of this list, which repeats, and only equal labels share a node.
  std::vector<int> pretend_nodes{};
};

}  // namespace meshard
