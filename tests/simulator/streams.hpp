#pragma once

#include <chrono>
#include <memory>

#include "kernels/cuda/grid.hpp"
#include "simulator/state.hpp"

// The order of work. Nothing runs until the host or a peer waits for it, and then only what it
// depends on, in a random order. Conflicts are found earlier, from vector clocks, when work is
// enqueued: so they are found whichever order is drawn.

namespace meshard::sim {

using kernels::cuda::Footprint;
using Clock = std::vector<std::uint32_t>;

struct Work : Launch {
  /// Says whether it has finished; if not, it is called again.
  std::function<bool()> run;
  /// For NCCL's work: whether a peer waits for it, and whether it still waits for peers.
  std::function<bool()> awaited;
  std::function<bool()> needs_peers;
  bool polls = false;  ///< It waits for memory, so nothing says when it can go on.
  std::vector<Footprint> in_shared_memory;  ///< Until it starts.
  std::vector<std::shared_ptr<Work>> after;
  std::chrono::steady_clock::time_point done_at;
  int queries = 0;
  bool wanted = false;
  bool done = false;
};

using WorkPtr = std::shared_ptr<Work>;

struct Graph;

struct Stream {
  int number = 0;
  int gpu = 0;
  int priority = 0;
  bool blocking = true;
  bool alive = true;
  std::shared_ptr<Graph> capture{};
  bool nccl_in_progress = false;
  int unfinished = 0;  ///< Pieces of work.
  WorkPtr last{};
};

cudaStream_t make_stream(bool blocking, int priority);
Stream& stream_of(cudaStream_t handle);
bool a_stream_captures();
bool a_blocking_stream_captures();

/// This thread's.
cudaStreamCaptureMode& capture_mode();

/// Adds work that starts after the stream's last, and after `also`.
WorkPtr enqueue(Stream& stream, const std::string& name, const std::vector<Footprint>& footprints,
                std::function<bool()> run, const WorkPtr& also = nullptr);

/// Whether the work is done. Asking again and again makes it run.
bool query(const WorkPtr& work);

/// Blocks until the stream's queue has room for more work.
void wait_for_room(const Stream& stream);

/// Runs all that is waited for and can run.
void advance();

/// Has a thread of the simulator call advance soon. It needs no lock.
void poke();

bool nccl_is_pending();

/// For calls that may wait for the whole GPU.
void refuse_beside_nccl(std::string_view call);
void finish_all();

/// Whether the host has seen this work finish.
bool host_knows(const Launch& work);

}  // namespace meshard::sim
