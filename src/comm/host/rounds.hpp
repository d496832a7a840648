#pragma once

#include <memory>
#include <vector>

#include "comm/members.hpp"
#include "comm/shm/windows.hpp"
#include "comm/wire.hpp"
#include "core/deadline.hpp"

namespace meshard::detail {

/// One call's rounds on a wire. It gives each a deadline, checks that all members are in the same
/// call, and finds the memory that they lend.
class Rounds {
 public:
  Rounds(std::unique_ptr<Wire> wire, const Members& members, const Windows& windows,
         Seconds timeout);

  [[nodiscard]] Wire& wire() const { return *wire_; }

  void begin(const Call& call);

  /// Where peers could read the view in place, if that is possible and worth it.
  [[nodiscard]] Location offer(ConstView view) const;

  /// Starts a round. The routine must pause before it reads what the round brings.
  void post(Wire::Pattern pattern, std::size_t bytes, Location lent, DType dtype);

  /// Starts a round without data, which is a barrier.
  void post_empty() { post(Wire::Pattern::broadcast, 0, {}, DType::u8); }

  /// Says whether no round is open any more. Throws on a timeout or a mismatch.
  bool poll(Poller poller);

  /// What the last round said: where a peer's data lies, or null if it is staged.
  [[nodiscard]] const std::byte* lent_by(int peer) const { return lent_[peer]; }
  [[nodiscard]] bool all_lent() const { return all_lent_; }

  /// Whether anyone lent memory in this call, and so must hear that it is free again.
  [[nodiscard]] bool any_lent() const { return any_lent_; }

 private:
  void read_notes();
  [[noreturn]] void report_mismatch() const;
  [[noreturn]] void report_timeout() const;

  std::unique_ptr<Wire> wire_;
  const Members& members_;
  const Windows& windows_;
  Deadline deadline_;
  Signature signature_;
  std::uint64_t number_ = 0;
  std::vector<const std::byte*> lent_;
  bool open_ = false;
  bool all_lent_ = false;
  bool any_lent_ = false;
};

}  // namespace meshard::detail
