#pragma once

#include <filesystem>
#include <string>

#include "comm/bootstrap/bootstrap.hpp"
#include "core/trace_json.hpp"

namespace meshard::detail {

/// Makes one file of the traces of all ranks, on rank 0's clock.
class Timeline {
 public:
  /// `comm` is the watch's.
  Timeline(const Trace& trace, const Topology& topology, Bootstrap& everyone, MPI_Comm comm)
      : trace_(trace), topology_(topology), everyone_(everyone), comm_(comm) {}

  /// Collective. Throws on all ranks if the file cannot be written.
  void begin(const std::string& path);

  /// Collective. Throws on all ranks if the file was not written.
  void finish();

  /// Where ranks are lost, each writes a file of its own, unless `finish` was through.
  void finish_alone();

 private:
  /// The same moment on two clocks.
  struct Reading {
    Clock::time_point own;
    Clock::time_point of_rank_0;
  };

  Reading read_clocks();
  Reading ask_the_time(int parent, const Waiter::Step& step);
  void tell_the_time(int child, Clock::duration ahead, const Waiter::Step& step);
  void collect(const Waiter::Step& step, std::exception_ptr& failure);
  void transfer(bool sends, void* data, std::size_t bytes, int peer, const Waiter::Step& step);
  [[nodiscard]] std::string own_events() const;

  const Trace& trace_;
  const Topology& topology_;
  Bootstrap& everyone_;
  MPI_Comm comm_;
  std::filesystem::path path_;
  Reading first_;
  TraceClock clock_;
  bool is_due_ = false;

  // MPI's buffers are members, because a request that timed out cannot be taken back.
  Clock::rep time_ = 0;
  std::size_t length_ = 0;
  std::string text_;
};

}  // namespace meshard::detail
