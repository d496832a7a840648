#include "comm/diagnostics/lateness.hpp"

#include <algorithm>

namespace meshard::detail {
namespace {

// Below this, the difference may come from the collective itself.
constexpr std::uint64_t kLeastMicrosecondsLate = 20;

}  // namespace

Lateness find_lateness(const GroupCounters& counters, Bootstrap& members, int self, int size) {
  constexpr std::string_view kWhat = "finding the late ranks";
  Lateness lateness{.times_last = std::vector<std::uint64_t>(size), .most_often_last = {}};
  for (const Device device : {Device::host, Device::cuda}) {
    // Copy the waits now, because enqueued calls keep finishing and overwrite the ring. The minimum
    // of ~x gives the maximum of x.
    const std::uint64_t kept = counters.waits_kept(device);
    std::vector<std::uint32_t> waits(GroupCounters::kWaitsKept);
    for (std::size_t at = 0; at < waits.size(); ++at)
      waits[at] = counters.microseconds_waited(device, at);
    const std::vector ends = members.all_reduce_min(kWhat, {kept, ~counters.waits_kept(device)});
    const std::uint64_t begin =
        std::max(~ends[1], GroupCounters::kWaitsKept) - GroupCounters::kWaitsKept;

    std::vector<std::uint64_t> keys;
    for (std::uint64_t call = begin; call < ends[0]; ++call) {
      const std::uint64_t waited = waits[call % GroupCounters::kWaitsKept];
      // The low half breaks ties. It rotates with the call, so that ties favour no rank.
      keys.insert(keys.end(), {(waited << 32) | ((self + call) % size), ~waited});
    }
    keys = members.all_reduce_min(kWhat, keys);
    for (std::uint64_t call = begin; call < ends[0]; ++call) {
      const std::uint64_t least = keys[2 * (call - begin)];
      const std::uint64_t longest = ~keys[(2 * (call - begin)) + 1];
      if (longest == GroupCounters::kUnknownWait) continue;
      if (longest - (least >> 32) < kLeastMicrosecondsLate) continue;
      ++lateness.times_last[((least & UINT32_MAX) + size - (call % size)) % size];
    }
  }
  const auto most = std::ranges::max_element(lateness.times_last);
  if (*most > 0) lateness.most_often_last = static_cast<int>(most - lateness.times_last.begin());
  return lateness;
}

}  // namespace meshard::detail
