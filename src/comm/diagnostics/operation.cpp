#include "comm/diagnostics/operation.hpp"

#include "core/text.hpp"

namespace meshard::detail {

bool Operation::needs_all() const {
  if (number == 0 || call_kind == CallKind::setup) return false;
  switch (signature.collective) {
    case Collective::barrier: return true;
    case Collective::all_reduce:
    case Collective::reduce_scatter:
    case Collective::all_gather:
    case Collective::shared_gather:
    case Collective::all_to_all: return signature.count > 0;
    default: return false;
  }
}

std::string describe_call(const Operation& operation) {
  std::string text = operation.was_refused ? std::string(name_of(operation.signature.collective))
                                           : describe(operation.signature);
  if (operation.call_kind == CallKind::cuda && operation.order != SumOrder::automatic) {
    text += operation.order == SumOrder::native ? ", in NCCL's order" : ", in the fixed order";
  }
  if (!operation.subject.view().empty()) text += fmt::format(" for {}", operation.subject.view());
  if (operation.caller.line() != 0) {
    text += fmt::format(" ({}:{})", file_of(operation.caller), operation.caller.line());
  }
  return text;
}

std::string describe(const Operation& operation, bool with_peers) {
  const std::string& group = operation.scope->label;
  if (operation.call_kind == CallKind::setup)
    return fmt::format("{} on {}", operation.subject.view(), group);
  std::string text = operation.number != 0 ? fmt::format("call {}", operation.number) : "a call";
  if (operation.call_kind == CallKind::cuda) text += " of the GPU";
  text += fmt::format(" on {}, {}", group, describe_call(operation));
  if (with_peers && operation.to != kNobody) text += fmt::format(", to rank {}", operation.to);
  if (with_peers && operation.from != kNobody)
    text += fmt::format(", from rank {}", operation.from);
  return text;
}

std::string list_entries(std::span<const Entry> entries) {
  constexpr std::array<std::string_view, 5> kStages = {"queued", "running", "done", "failed",
                                                       "refused"};
  std::string text;
  for (const auto& [operation, stage] : entries) {
    text +=
        fmt::format("\n  {:8}{}", kStages.at(static_cast<std::size_t>(stage)), describe(operation));
    if (operation.call_kind == CallKind::setup || operation.was_refused) continue;
    const std::string_view stream = operation.stream.view();
    text += fmt::format(", {}, {}", describe_bytes(operation.bytes),
                        stream.empty() ? "blocking" : fmt::format("stream \"{}\"", stream));
  }
  return text;
}

}  // namespace meshard::detail
