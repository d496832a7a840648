#pragma once

#include <filesystem>
#include <string>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/diagnostics/setup_wait.hpp"
#include "core/trace_json.hpp"

namespace meshard::detail {

/// Makes one file of the traces of all ranks, on rank 0's clock.
class Timeline {
 public:
  Timeline(const Trace& trace, const Topology& topology, Bootstrap& everyone,
           const SetupWaits& waits, Endpoint& endpoint)
      : trace_(trace),
        topology_(topology),
        everyone_(everyone),
        waits_(waits),
        endpoint_(endpoint) {}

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
  Reading ask_the_time(int parent, const SetupWaits::Step& step);
  void tell_the_time(int child, Clock::duration ahead, const SetupWaits::Step& step);
  void collect(const SetupWaits::Step& step, std::exception_ptr& failure);
  void transfer(bool sends, void* data, std::size_t bytes, int peer, const SetupWaits::Step& step);
  [[nodiscard]] std::string own_events() const;

  const Trace& trace_;
  const Topology& topology_;
  Bootstrap& everyone_;
  const SetupWaits& waits_;
  Endpoint& endpoint_;
  std::filesystem::path path_;
  Reading first_;
  TraceClock clock_;
  bool is_due_ = false;

  struct Buffers {
    Clock::rep time = 0;
    std::size_t length = 0;
    std::string text;
  };
  /// Shared, because MPI keeps them if a transfer is given up.
  std::shared_ptr<Buffers> buffers_ = std::make_shared<Buffers>();
};

}  // namespace meshard::detail
