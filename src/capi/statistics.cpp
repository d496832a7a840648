#include "capi/handles.hpp"

using namespace meshard;
using namespace meshard::capi;

static_assert(MESHARD_STATISTIC_MAX == static_cast<int>(Statistic::Kind::max));

meshard_status meshard_evaluate(const meshard_statistic* statistics, size_t count,
                                meshard_statistic_value* values) {
  return guarded([&](Caller caller) {
    if (count > 0) NEEDED(values);
    std::vector<Statistic> wanted;
    for (const auto& [kind, tensor, other] : list_of(statistics, count, "statistics")) {
      wanted.push_back({enum_of<Statistic::Kind>(kind), NEEDED(tensor)->tensor,
                        kind == MESHARD_STATISTIC_DOT ? NEEDED(other)->tensor : DistTensor()});
    }
    for (const StatisticValue& result : evaluate(wanted, caller)) {
      *values = {result.value, result.imaginary, {}};
      std::ranges::fill(values->place, -1);
      std::ranges::copy(result.place, std::begin(values++->place));
    }
  });
}
