#pragma once

#include <filesystem>
#include <string>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/diagnostics/setup_wait.hpp"
#include "core/trace_json.hpp"

namespace meshard::detail {

/// Merges the traces of all ranks into one file, with all times converted to rank 0's clock. One
/// thread at a time may use it.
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

  /// Not collective. Writes this rank's trace to a file of its own, unless `finish` has collected
  /// it. This is for a context that has lost a rank.
  void finish_alone();

 private:
  /// The same moment on two clocks.
  struct Reading {
    Clock::time_point own;
    Clock::time_point of_rank_0;
  };

  Reading read_clocks();
  Reading query_parent_clock(int parent, const SetupWaits::Step& step);
  void serve_clock_to_child(int child, Clock::duration ahead, const SetupWaits::Step& step);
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
  /// Shared, because the endpoint keeps the buffers if a transfer is abandoned.
  std::shared_ptr<Buffers> buffers_ = std::make_shared<Buffers>();
};

}  // namespace meshard::detail
