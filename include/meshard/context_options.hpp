#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "meshard/device.hpp"

namespace meshard {

/// Who advances enqueued work while the caller is outside the library.
enum class ProgressMode {
  automatic,  ///< A progress thread, which leaves MPI alone below MPI_THREAD_MULTIPLE.
  thread,     ///< A progress thread for all work. An error below MPI_THREAD_MULTIPLE.
  caller,     ///< No one: work advances only inside library calls.
};

/// MPI's thread levels, from MPI_THREAD_SINGLE to MPI_THREAD_MULTIPLE.
enum class ThreadLevel { single, funneled, serialized, multiple };

/// What lies between the nodes. It decides the sizes of messages, and never a result.
enum class Network {
  automatic,  ///< Found by timing a round trip when the context starts.
  fast,       ///< RDMA, such as InfiniBand, RoCE, Slingshot or EFA.
  tcp,
};

/// As a timeout: wait without limit.
inline constexpr std::chrono::duration<double> kNoTimeout{std::numeric_limits<double>::infinity()};

enum class LogLevel {
  off,
  error,  ///< Only errors that no call can throw, as when a destructor meets one.
  warn,   ///< Also, once each, slower paths and steps of a series that are passed over.
  info,
  debug,
};

/// The environment variable named beside a field overrides it, so a job can be tuned unbuilt.
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): initialisers depend on the order.
struct ContextOptions {
  /// With Device::cuda, each rank takes a GPU. Collectives on host memory work beside it.
  Device device = Device::host;

  /// MESHARD_GPU. The GPU to take, among those that the rank sees. By default its place among the
  /// ranks of its machine, modulo the number of those GPUs.
  std::optional<int> gpu{};

  /// MESHARD_TIMEOUT, in seconds, or off for kNoTimeout. The longest that a rank waits for another,
  /// unless the group has a timeout of its own.
  std::chrono::duration<double> timeout{600};

  /// MESHARD_PROGRESS: auto, thread or caller.
  ProgressMode progress = ProgressMode::automatic;

  /// MESHARD_LOG: off, error, warn, info or debug. Lines go to stderr.
  LogLevel log = LogLevel::warn;

  /// MESHARD_CHECK: on or off; the same on all ranks. Calls are always compared. With this,
  /// ranks wait for each other to compare a GPU call before they launch it, so that the call itself
  /// throws, and not a later wait.
  bool check = false;

  /// MESHARD_FLIGHT_RECORD. A folder, into which each rank writes its last operations when
  /// something goes wrong, and at the end.
  std::string flight_record{};

  /// MESHARD_TRACE; set on all ranks or on none. A file, into which rank 0 writes the timeline of
  /// all ranks when the context ends.
  std::string trace{};

  /// MESHARD_TRACE_EVENTS. How many of its latest events a rank keeps for that, at 48 bytes each.
  std::size_t trace_events = 100'000;

  /// MESHARD_CHUNK_BYTES. The unit of staging memory and of messages between nodes; the same on all
  /// ranks.
  std::size_t chunk_bytes = std::size_t{64} * 1024;

  /// MESHARD_GPU_STAGING_BYTES. The GPU memory in which the groups of one list of ranks prepare and
  /// add up the data of their reductions; the same on all ranks.
  std::size_t gpu_staging_bytes = std::size_t{64} * 1024 * 1024;

  /// MESHARD_GPU_TIMING: auto, on or off; the same on all ranks. Whether CUDA events time each call
  /// on a GPU. By default they do if a timeline is kept, and in a group whose counters or lateness
  /// have been read before.
  std::optional<bool> gpu_timing{};

  /// MESHARD_SHM_BYTES. The most shared memory that a rank takes. Beyond it, or where the system
  /// refuses it, buffers are private and data moves through MPI: slower, with the same results.
  std::size_t shm_bytes = std::numeric_limits<std::size_t>::max();

  /// MESHARD_SINGLE_COPY: on or off. Whether a rank may read a large buffer from a peer's own
  /// memory, with process_vm_readv. If one rank may not, or the machine refuses it, none does.
  bool single_copy = true;

  /// MESHARD_PRETEND_NODES, such as "0,0,1"; the same on all ranks. Splits a machine for tests:
  /// rank r has label r of this list, which repeats, and only equal labels share a node.
  std::vector<int> pretend_nodes{};

  /// MESHARD_GPU_WINDOWS: auto, on or off; the same on all ranks. Whether symmetric buffers become
  /// NCCL's windows, on which it has faster kernels. By default they do in groups on one node, if
  /// NCCL can abort all its work on them: from NCCL 2.29.7 on, and on GPUs before Blackwell.
  std::optional<bool> gpu_windows{};

  /// Errors show it, which tells the contexts of an ensemble apart.
  std::string name{};

  /// MESHARD_THREAD_LEVEL: single, funneled, serialized or multiple. What meshard asks for if it
  /// starts MPI. Below multiple, enqueued calls between nodes advance only inside meshard's calls.
  ThreadLevel thread_level = ThreadLevel::multiple;

  /// MESHARD_NETWORK: auto, fast or tcp; the same on all ranks.
  Network network = Network::automatic;

  /// MESHARD_ALGORITHMS, such as "node_chain,flag_tree"; the same on all ranks. Algorithms for host
  /// memory that are used wherever they can run a call, in place of the usual choice.
  std::string algorithms{};

  /// MESHARD_PRETEND_TOPOLOGY, such as "2,2,2,8"; the same on all ranks. Gives a machine this many
  /// packages, NUMA domains in a package, caches in a domain and cores in a cache, for tests. Its
  /// ranks take one core after the other.
  std::vector<int> pretend_topology{};

  /// MESHARD_GPU_PEERS: on or off; the same on all ranks. Whether sums that meshard adds itself
  /// read the GPU memory of the node's other ranks directly. Otherwise NCCL moves the terms.
  bool gpu_peers = false;

  /// How long the context's end waits for the other ranks, if not `timeout`. kNoTimeout suits a
  /// program in which one rank works on alone at the end.
  std::optional<std::chrono::duration<double>> end_timeout{};

  /// Your threads call it again and again while they wait for other ranks. If it returns true, all
  /// pending work is dropped, and the wait throws `cancelled`. It must not call meshard.
  std::function<bool()> is_interrupted{};
};

}  // namespace meshard
