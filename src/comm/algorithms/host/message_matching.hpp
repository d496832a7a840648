#pragma once

#include <cstdint>
#include <list>
#include <string>
#include <vector>

#include "comm/descriptors/members.hpp"

namespace meshard::detail {

/// Matches a group's receives with its messages, by MPI's rule: a message goes to the oldest
/// receive that it fits, and a receive takes the oldest message that fits it. It moves no data.
///
/// Messages from one sender arrive in one stream. So a message that fits no receive is copied out
/// as an *unexpected* message, but only while some receive waits for a later one.
class MessageMatching {
 public:
  /// The bound for a second unexpected message: see `may_keep`.
  static constexpr std::size_t kMostUnexpectedBytes = std::size_t{256} << 20;

  struct Unexpected {
    int source = 0;
    Signature signature;
    std::vector<std::byte> data{};
    bool is_complete = false;
    bool is_matched = false;
  };

  struct Receive {
    std::uint64_t id = 0;
    int from = kNobody;
    int tag = 0;
    bool is_probe = false;
    bool has_started = false;  ///< False while it waits behind other work on its stream.
    // Once it is matched:
    int source = kNobody;
    Signature message{};
    Unexpected* unexpected = nullptr;  ///< Null if the message is next in its sender's stream.

    [[nodiscard]] bool is_matched() const { return source != kNobody; }
  };

  explicit MessageMatching(const Members& members) : members_(members), kept_from_(members.size()) {
    posted_.reserve(16);
  }

  /// Returns the id of a new receive or probe.
  std::uint64_t post(const Call& call);
  /// The reference lasts until the next `post` or `remove`.
  [[nodiscard]] Receive& find(std::uint64_t id);
  /// Also frees the unexpected message of a receive.
  void remove(std::uint64_t id);

  /// Matches the next message of a stream. Returns null if it fits no receive or probe.
  const Receive* offer(int source, const Signature& message);
  /// Whether such a message may be copied out. A receive from its sender needs that, so only this
  /// sender's messages count. One from any source may be served by others, so all count.
  [[nodiscard]] bool may_keep(int source, const Signature& message, bool for_any_source);
  /// Makes room for it.
  Unexpected& keep(int source, const Signature& message);

  [[nodiscard]] bool has_unexpected() const { return !unexpected_.empty(); }
  /// For an error: the first message that no receive wants, or nothing.
  [[nodiscard]] std::string describe_unexpected() const;

 private:
  const Members& members_;
  std::uint64_t last_id_ = 0;
  std::vector<Receive> posted_;  ///< In their order of issue.
  std::list<Unexpected> unexpected_;
  std::size_t unexpected_bytes_ = 0;
  std::vector<std::size_t> kept_from_;  ///< Those bytes, by sender.
  bool is_full_ = false;                ///< Whether the last `may_keep` said no.
};

}  // namespace meshard::detail
