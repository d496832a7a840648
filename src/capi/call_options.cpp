#include "capi/call_options.hpp"

namespace meshard::capi {

static_assert(MESHARD_NOBODY == kNobody && MESHARD_ANY_SOURCE == kAnySource &&
              MESHARD_ANY_TAG == kAnyTag && MESHARD_BIT_XOR == static_cast<int>(Op::bit_xor) &&
              MESHARD_ORDER_NATIVE == static_cast<int>(SumOrder::native));

namespace {

std::span<const std::size_t> one_for_each(const meshard_group* group, const size_t* list) {
  return {list, list != nullptr ? static_cast<size_t>(group_of(group).size()) : 0};
}

}  // namespace

GivenOptions::GivenOptions(const meshard_call_options* options, unsigned uses)
    : given_(completed(options, MESHARD_CALL_OPTIONS_INIT)) {
  if (options == nullptr) return;
  if (given_.accumulate != 0 && (uses & kAccumulate) == 0)
    throw BadArgument("only a reduce_scatter can accumulate");
  const auto check = [&](std::string_view field, bool is_set, unsigned users) {
    if (is_set && (uses & users) == 0)
      throw BadArgument(fmt::format("the call has no use for the option `{}`", field));
  };
  check("factor", given_.factor != nullptr, kReduction);
  check("custom", given_.custom != nullptr, kReduction);
  check("input_displacements", given_.input_displacements != nullptr, kInputCounts);
  check("output_displacements", given_.output_displacements != nullptr, kOutputCounts);
  check("record_size", given_.record_size > 1, kInputCounts | kOutputCounts | kRecords);
  check("send_tag", given_.send_tag != 0, kSendTag);
  check("recv_tag", given_.recv_tag != 0, kRecvTag);
}

ReduceScatterOptions GivenOptions::scattered(meshard_op op) const {
  return {.op = enum_of<Op>(op),
          .accumulate = given_.accumulate != 0,
          .stream = stream_of(given_.stream),
          .order = enum_of<SumOrder>(given_.order),
          .factor = given_.factor != nullptr ? std::optional(*given_.factor) : std::nullopt,
          .custom = given_.custom != nullptr ? given_.custom->op : CustomOp()};
}

ReduceOptions GivenOptions::reduction(meshard_op op) const {
  ReduceScatterOptions all = scattered(op);
  return {.op = all.op,
          .stream = std::move(all.stream),
          .order = all.order,
          .factor = all.factor,
          .custom = std::move(all.custom)};
}

Counts GivenOptions::input_counts(const meshard_group* group, const size_t* counts) const {
  return {one_for_each(group, counts), one_for_each(group, given_.input_displacements)};
}

Counts GivenOptions::output_counts(const meshard_group* group, const size_t* counts) const {
  return {one_for_each(group, counts), one_for_each(group, given_.output_displacements)};
}

void GivenOptions::refuse_stream() const {
  if (given_.stream != nullptr) throw BadArgument("the call blocks, and takes no stream");
}

meshard_message_info to_c(const MessageInfo& info) {
  return {info.source, info.tag, info.count, static_cast<int>(info.dtype) + 1, 0};
}

}  // namespace meshard::capi
