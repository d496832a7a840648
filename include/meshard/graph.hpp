#pragma once

#include <memory>

#include "meshard/error.hpp"

namespace meshard {

namespace detail {
struct Access;
class GraphState;
}  // namespace detail

/// Work on a GPU that Context::capture has recorded as a CUDA graph. Copies name the same graph,
/// which one thread at a time may launch.
///
/// The graph keeps its groups and models alive, and the Buffers given to its calls of meshard's.
/// All other memory must outlive its launches. Destroying it is local, and does not wait.
class MESHARD_API Graph {
 public:
  Graph() = default;
  explicit operator bool() const noexcept { return state_ != nullptr; }

  /// Enqueues the work on the stream on which it was captured. Collective over the groups of its
  /// calls. The ranks compare their launches, and each has a deadline, like any call.
  ///
  /// Optimizers use their present options, such as the learning rate. All other arguments are those
  /// of the capture. Throws `misuse`, and enqueues nothing, if a model no longer fits the graph.
  void launch() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::GraphState> state_;
};

}  // namespace meshard
