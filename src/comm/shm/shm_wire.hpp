#pragma once

#include <cstdint>
#include <vector>

#include "comm/members.hpp"
#include "comm/shm/windows.hpp"
#include "comm/wire.hpp"

namespace meshard::detail {

/// Rounds through a shared window, for a group on one node. Each member writes only its own part:
/// two slots, used in turn, each a cache line with the round's number and note, then the data.
///
/// No slot needs an acknowledgement. A member refills a slot two rounds later, so it has seen all
/// peers post the round between, and a peer posts only when it has done reading.
class ShmWire final : public Wire {
 public:
  /// The size of each member's part of the window, which starts out zeroed.
  static std::size_t part_bytes(std::size_t chunk_bytes, int size);

  ShmWire(const Window& window, const Members& members, std::size_t chunk_bytes);

  [[nodiscard]] std::size_t capacity(Pattern pattern) const override;
  [[nodiscard]] bool shares_memory() const override { return true; }
  [[nodiscard]] std::byte* outbox(Pattern pattern, int peer) override;
  void post(const Note& note, Pattern pattern, std::size_t bytes) override;
  bool poll() override;
  [[nodiscard]] bool allows(Poller /*poller*/) const override { return true; }
  [[nodiscard]] const Note& note_from(int peer) const override;
  [[nodiscard]] const std::byte* inbox(Pattern pattern, int peer) const override;
  [[nodiscard]] std::vector<int> absent() override;
  void give_up() noexcept override;
  void check_peers() const override;

 private:
  struct Header;

  [[nodiscard]] Header& header(int member, std::uint64_t round) const;
  [[nodiscard]] std::byte* message(Pattern pattern, int from, int to, std::uint64_t round) const;
  [[nodiscard]] bool has_posted(int member) const;
  [[nodiscard]] bool has_given_up(int member) const;
  [[noreturn]] void report_given_up(int member) const;

  const Members& members_;
  std::size_t slot_bytes_;
  std::size_t piece_bytes_;
  std::vector<std::byte*> parts_;
  std::uint64_t round_ = 0;
  int first_unseen_ = 0;
};

}  // namespace meshard::detail
