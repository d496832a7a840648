#pragma once

#include <array>
#include <list>
#include <string>

#include "comm/members.hpp"
#include "core/deadline.hpp"
#include "device/cuda/marker.hpp"

namespace meshard::detail {

/// The collectives that are enqueued on a GPU and not known to be finished, oldest first.
/// Needs that GPU current, and one thread at a time.
class Launches {
 public:
  explicit Launches(Seconds timeout);

  /// The call's work is the last on the stream.
  void add(const Members& members, const Call& call, cudaStream_t stream);

  /// Forgets those that have finished.
  void retire();

  /// Throws if the oldest has been so for too long.
  void check_deadline();

  [[nodiscard]] bool empty() const { return pending_.empty(); }

  /// The start of an error about the oldest.
  [[nodiscard]] std::string describe_oldest() const;

 private:
  /// A copy, because a name's owner may end before the GPU's work does.
  using Name = std::array<char, 96>;

  struct Launch {
    Marker done;
    const Members* members = nullptr;
    Call call;
    Name stream{};
    Name subject{};
  };

  std::list<Launch> pending_;
  std::list<Launch> spare_;
  Deadline deadline_;
};

}  // namespace meshard::detail
