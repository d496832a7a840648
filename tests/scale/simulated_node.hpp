#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "comm/descriptors/call.hpp"
#include "comm/transports/shm/node_layout.hpp"
#include "scale/mirror.hpp"

namespace meshard::test {

/// All ranks of the first node of a job, which take turns in this thread. They run the library's
/// own algorithms, with default settings, on a machine of 2 packages and 8 NUMA domains. The other
/// nodes are a Mirror.
class SimulatedNode {
 public:
  explicit SimulatedNode(int ranks_on_node, int nodes = 1);
  SimulatedNode(const SimulatedNode&) = delete;
  SimulatedNode& operator=(const SimulatedNode&) = delete;
  ~SimulatedNode();

  /// Gets a rank, and a function that runs that rank until it pauses or must wait.
  using Turn = std::function<void(int rank, const std::function<void()>& advance)>;

  /// Runs one collective to its end. `call_of` gives a rank's call, which need not be signed.
  void run(const std::function<detail::Call(int rank)>& call_of, const Turn& turn = {});

  /// The part of the shared memory that holds all flags.
  [[nodiscard]] std::span<std::byte> flags() const;

  /// How many pieces the rank has added to the sums of chains.
  [[nodiscard]] std::uint64_t pieces_added_by(int rank) const;

  /// The most that a rank's share of the shared memory and its private staging can grow to.
  [[nodiscard]] std::size_t staging_bytes_of_a_rank() const;

 private:
  struct Rank;

  Mirror mirror_;
  std::shared_ptr<std::byte> block_;
  std::vector<std::unique_ptr<Rank>> ranks_;
};

}  // namespace meshard::test
