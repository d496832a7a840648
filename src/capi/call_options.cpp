#include "capi/call_options.hpp"

namespace meshard::capi {

static_assert(MESHARD_NOBODY == kNobody && MESHARD_MAX == static_cast<int>(Op::max) &&
              MESHARD_ORDER_NATIVE == static_cast<int>(SumOrder::native));

ReduceScatterOptions scatter_options(meshard_op op, const meshard_call_options* options) {
  const meshard_call_options given = completed(options, MESHARD_CALL_OPTIONS_INIT);
  return {.op = enum_of<Op>(op),
          .accumulate = given.accumulate != 0,
          .stream = stream_of(given.stream),
          .order = enum_of<SumOrder>(given.order)};
}

ReduceOptions reduce_options(meshard_op op, const meshard_call_options* options) {
  ReduceScatterOptions all = scatter_options(op, options);
  if (all.accumulate) throw BadArgument("only a reduce_scatter can accumulate");
  return {.op = all.op, .stream = std::move(all.stream), .order = all.order};
}

CallOptions call_options(const meshard_call_options* options) {
  return {.stream = reduce_options(MESHARD_SUM, options).stream};
}

Counts counts_of(const meshard_group* group, const size_t* counts) {
  return {counts, counts != nullptr ? static_cast<size_t>(group_of(group).size()) : 0};
}

}  // namespace meshard::capi
