#pragma once

#include <list>
#include <memory>
#include <string>

#include "comm/members.hpp"
#include "comm/watch/watch.hpp"
#include "core/deadline.hpp"
#include "device/cuda/marker.hpp"

namespace meshard::detail {

/// The collectives that are enqueued on a GPU and not known to be finished, oldest first.
/// Needs that GPU current, and one thread at a time.
class Launches {
 public:
  struct Options {
    Seconds timeout;
    bool timed = false;
    bool mpi_from_any_thread = false;
  };

  Launches(Watch& watch, const Options& options);

  /// Before and after a call's work is put on the stream.
  void begin(const Call& call, cudaStream_t stream);
  void add(const Members& members, const Call& call, cudaStream_t stream);

  /// Forgets those that have finished.
  void retire();

  /// Throws if the oldest has been so for too long.
  void check_deadline();

  /// None of them will finish.
  void give_up() noexcept;

  [[nodiscard]] bool empty() const { return pending_.empty(); }

  /// The start of an error about the oldest.
  [[nodiscard]] std::string describe_oldest() const;

 private:
  struct Launch {
    explicit Launch(bool timed);

    std::unique_ptr<Marker> begun;  ///< Null without timing.
    std::unique_ptr<Marker> done;
    Clock::time_point enqueued;
    const Members* members = nullptr;
    Call call;
  };

  void finish(Launch& launch);

  Watch& watch_;
  Options options_;
  std::list<Launch> pending_;
  std::list<Launch> spare_;
  Deadline deadline_;

  /// CUDA gives only the time between two events. So this is one whose time on the host is known.
  std::unique_ptr<Marker> anchor_;
  std::optional<Clock::time_point> anchor_time_;
};

}  // namespace meshard::detail
