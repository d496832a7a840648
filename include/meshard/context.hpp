#pragma once

#include <mpi.h>

#include <chrono>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "meshard/context_options.hpp"
#include "meshard/graph.hpp"
#include "meshard/group.hpp"
#include "meshard/stream.hpp"

namespace meshard {

namespace detail {
struct Access;
class ContextState;
}  // namespace detail

/// The library's state for one set of ranks. Making and destroying one is collective.
///
/// Meshes, groups, buffers and models are made by one thread at a time, in the same order on all
/// ranks. With Device::cuda, making a context leaves its GPU current on the calling thread.
///
/// It may be destroyed after MPI_Finalize. When it ends, or MPI does, so do its buffers; its
/// groups, meshes and streams can then only be destroyed. While an exception unwinds, its
/// destructor drops its work, tells the other ranks without waiting for them, and leaves MPI
/// running. It also leaves MPI running if a rank stays away: beyond the timeout or, once a group
/// has failed, beyond two seconds.
class MESHARD_API Context {
 public:
  /// Works on a duplicate of `comm`. MPI must be running, at any thread level.
  explicit Context(MPI_Comm comm, const ContextOptions& options = {});

  /// Works on all ranks, or on a world of one without mpirun. If MPI is not running yet, this
  /// starts it and the destructor ends it.
  Context(int& argc, char**& argv, const ContextOptions& options = {});
  explicit Context(const ContextOptions& options = {});

  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  /// Collective. Ends the context as the destructor does, but throws the error of a failed group or
  /// save, a mismatch that shows only now, or a rank that stays away. The destructor logs those,
  /// and if no call has thrown the error, has the process exit with 1 instead of 0. After such an
  /// error on one rank, `close` throws peer_failed on the others. If it throws, the context has not
  /// ended, so `abort` still works.
  void close();

  /// Ends the context on this rank at once, and leaves the job and its other contexts running.
  /// Pending work is dropped. The context's other ranks get a peer_failed error with this message
  /// from their present or next wait. It does not wait for them, and any number of ranks may call
  /// it. Afterwards the context can only be destroyed, which frees its memory and leaves MPI
  /// running.
  void fail(const std::exception& error) const;

  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] Group world() const;

  /// Collective over `ranks` alone, and blocking: a new group of those context ranks, in that
  /// order. This rank must be among them.
  [[nodiscard]] Group make_group(const std::vector<int>& ranks,
                                 const GroupOptions& options = {}) const;

  /// All of this rank's groups that are alive, with those of tensors and models, oldest first.
  [[nodiscard]] std::vector<Group> groups() const;

  /// Nodes are sets of ranks that share memory, numbered from 0 in the order of their first ranks.
  [[nodiscard]] int node_count() const;
  [[nodiscard]] int node_of(int rank) const;

  /// This rank's place among the ranks of its node, and their number.
  [[nodiscard]] int local_rank() const;
  [[nodiscard]] int local_size() const;

  /// Where streams, buffers and models lie unless they are told otherwise.
  [[nodiscard]] Device device() const;

  /// This rank's GPU, as cudaSetDevice counts them. Nothing on the host.
  [[nodiscard]] std::optional<int> gpu() const;

  /// Both are local.
  [[nodiscard]] Stream make_stream(const std::string& name,
                                   const StreamOptions& options = {}) const;
  [[nodiscard]] Event make_event(const EventOptions& options = {}) const;

  /// Records the work that `work` enqueues on a GPU's stream as a CUDA graph, without running it.
  /// That may be your own kernels, calls with `.stream`, and the steps of models on that stream.
  /// Collective over the groups of those calls, and blocking. `name` is for errors.
  ///
  /// A call that waits for the GPU, allocates or returns a Request throws `misuse` inside `work`.
  [[nodiscard]] Graph capture(const Stream& stream, const std::string& name,
                              const std::function<void()>& work) const;

  /// Memory of this rank alone, on the context's device. Local, but on a GPU it first waits for
  /// all pending work, because allocating beside a running collective can deadlock.
  [[nodiscard]] Buffer allocate(std::size_t count, DType dtype) const;

  /// The same for host memory that the context's GPU, if it has one, copies to and from directly.
  [[nodiscard]] Buffer allocate_pinned(std::size_t count, DType dtype) const;

  /// The time that this rank's own threads have spent blocked in collectives and on streams.
  [[nodiscard]] std::chrono::duration<double> time_waited() const;

  /// This rank's last few hundred operations, a line each: state, group, call, size and stream.
  [[nodiscard]] std::string flight_record() const;

  /// Ends the whole job with status 1, and prints one message for all ranks to stderr.
  /// Any number of ranks may call it. Ranks that wait inside meshard get a peer_failed error;
  /// ranks that have not called it a few seconds later are ended by MPI_Abort.
  [[noreturn]] void abort(const std::exception& error) const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::ContextState> state_;
};

/// The body of a `main`: starts MPI, calls `program` with a context of all ranks, ends MPI and
/// returns 0. An exception on any rank, or a collective that failed, ends the job as
/// Context::abort does.
MESHARD_API int run(int& argc, char**& argv, const std::function<void(Context&)>& program,
                    const ContextOptions& options = {});

/// A status that the program returned would be lost. Have it throw instead.
template <class Program>
  requires(!std::is_void_v<std::invoke_result_t<Program&, Context&>>)
int run(int& argc, char**& argv, Program&& program, const ContextOptions& options = {}) = delete;

}  // namespace meshard
