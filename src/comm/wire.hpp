#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "comm/call.hpp"
#include "device/host/task.hpp"

namespace meshard::detail {

/// A place in the poster's part of a shared window. Offsets, because each rank maps it elsewhere.
struct Location {
  std::uint64_t window = 0;  ///< 0 for memory that peers cannot read.
  std::uint64_t offset = 0;

  explicit operator bool() const { return window != 0; }
};

/// What a rank tells its peers in each round.
struct Note {
  Signature signature;
  Location lent;             ///< Where peers read its data in place. If nowhere, it is staged.
  DType dtype = DType::f32;  ///< Of that data.
};

/// Moves bytes among the members of a group in rounds. In a round, each member fills its outbox,
/// posts, and polls until all have posted. What it received is valid until it posts again.
class Wire {
 public:
  enum class Pattern {
    broadcast,  ///< One message, for all peers.
    scatter,    ///< A message for each peer.
  };

  Wire() = default;
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  virtual ~Wire() = default;

  /// The most bytes in a message: a multiple of the cache line, and the same on all members.
  [[nodiscard]] virtual std::size_t capacity(Pattern pattern) const = 0;

  /// Whether a peer can follow a Location.
  [[nodiscard]] virtual bool shares_memory() const = 0;

  /// Where the next round's message goes. A broadcast ignores `peer`.
  [[nodiscard]] virtual std::byte* outbox(Pattern pattern, int peer) = 0;

  virtual void post(const Note& note, Pattern pattern, std::size_t bytes) = 0;

  /// Says whether the round is complete.
  virtual bool poll() = 0;

  /// Whether that thread may poll.
  [[nodiscard]] virtual bool allows(Poller poller) const = 0;

  [[nodiscard]] virtual const Note& note_from(int peer) const = 0;
  [[nodiscard]] virtual const std::byte* inbox(Pattern pattern, int peer) const = 0;

  /// The members that the round still waits for.
  [[nodiscard]] virtual std::vector<int> absent() = 0;

  /// Tells peers, where that takes no communication, that this member will not post again.
  virtual void give_up() noexcept {}

  /// Takes back what a round that was given up has left with MPI.
  virtual void close() noexcept {}

  /// Throws if a peer is known to have given up. It may have reused what it had lent.
  virtual void check_peers() const {}
};

}  // namespace meshard::detail
