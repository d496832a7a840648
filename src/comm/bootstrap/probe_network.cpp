#include "comm/bootstrap/probe_network.hpp"

#include <algorithm>

#include "comm/bootstrap/group_channel.hpp"
#include "comm/bootstrap/mpi_calls.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kTimingTheNetwork = "timing the network";

// A round trip takes 2 to 8 µs over InfiniBand, RoCE or Slingshot, and 20 µs or more over TCP.
constexpr std::chrono::microseconds kSlowestFastRoundTrip{10};

// The first trips make the connection, and any trip may be interrupted.
constexpr int kRoundTrips = 50;

/// One empty message each way.
class RoundTrip {
 public:
  RoundTrip(const GroupChannel& channel, int peer, bool sends_first)
      : channel_(channel), peer_(peer), sends_first_(sends_first) {
    channel_.receive(Traffic::probe, nullptr, 0, peer_, received_);
    if (sends_first_) channel_.send(Traffic::probe, nullptr, 0, peer_, sent_);
  }
  RoundTrip(const RoundTrip&) = delete;
  RoundTrip& operator=(const RoundTrip&) = delete;
  ~RoundTrip() {
    channel_.endpoint().abandon(received_, /*receives=*/true, nullptr);
    channel_.endpoint().abandon(sent_, /*receives=*/false, nullptr);
  }

  bool is_complete() {
    if (received_ != MPI_REQUEST_NULL) {
      if (!test(received_)) return false;
      taken = Clock::now() - start_;
      if (!sends_first_) channel_.send(Traffic::probe, nullptr, 0, peer_, sent_);
    }
    return test(sent_);
  }

  Clock::duration taken{};

 private:
  const GroupChannel& channel_;
  int peer_;
  bool sends_first_;
  MPI_Request received_ = MPI_REQUEST_NULL;
  MPI_Request sent_ = MPI_REQUEST_NULL;
  Clock::time_point start_ = Clock::now();
};

}  // namespace

bool has_fast_network(const GroupChannel& channel, const WaitPolicy& waits, Bootstrap& everyone,
                      const Topology& topology) {
  if (topology.node_count == 1) return true;
  const auto other =
      static_cast<int>(std::ranges::find(topology.node_of, 1) - topology.node_of.begin());
  const bool asks = topology.rank == 0;
  const int peer = asks ? other : 0;
  Clock::duration quickest = Clock::duration::max();
  for (int trip = 0; trip < kRoundTrips && (asks || topology.rank == other); ++trip) {
    RoundTrip round_trip(channel, peer, asks);
    waits.wait_until(kTimingTheNetwork, [&] { return round_trip.is_complete(); }, peer);
    quickest = std::min(quickest, round_trip.taken);
  }
  return everyone.all(kTimingTheNetwork, !asks || quickest <= kSlowestFastRoundTrip);
}

}  // namespace meshard::detail
