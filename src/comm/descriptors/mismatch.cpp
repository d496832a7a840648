#include "comm/descriptors/mismatch.hpp"

#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

bool has_listed_counts(const Signature& signature) {
  return signature.collective == Collective::all_gather_v ||
         signature.collective == Collective::reduce_scatter_v;
}

std::string describe_side(const CallMismatch::Side& side, const CallMismatch::Names& named) {
  const Signature& signature = side.signature;
  std::string text = fmt::format("rank {} calls {}", side.rank, describe(signature));
  if (named && signature.subject != 0 && !has_listed_counts(signature)) {
    const std::string subject = named(key_of_subject(signature));
    if (!subject.empty()) text += " for " + subject;
  }
  if (signature.line == 0) return text;
  const std::string file = named ? named(key_of_file(signature)) : "";
  return fmt::format("{} ({}{})", text, file.empty() ? "line " : file + ":", signature.line);
}

std::string_view hint_for(const CallMismatch::Side& one, const CallMismatch::Side& other) {
  const Signature& first = one.signature;
  const Signature& second = other.signature;
  if (one.group != other.group)
    return "; they call different groups of the same ranks, but on GPUs all ranks must keep one "
           "order among the calls of all groups";
  if (one.graph != other.graph && (first.matches(second) || one.graph == 0 || other.graph == 0))
    return "; they do not all capture, or launch, the same CUDA graph";
  if (first.matches(second)) {
    return one.slices != other.slices
               ? "; they do not all pass the same slice of a symmetric buffer"
               : "; they ask for different orders of summation";
  }
  if (has_pair_counts(first.collective) && second.collective == first.collective &&
      first.count != second.count)
    return "; one sends another count than the other expects";
  if (first.subject == second.subject || first.collective != second.collective) return "";
  if (has_listed_counts(first)) return "; their lists of counts differ";
  if (((first.reduction | second.reduction) & Signature::kIsCustom) != 0)
    return first.reduction == second.reduction
               ? "; their custom ops have records of different sizes"
               : "";
  if (static_cast<Op>(first.reduction) == kMergeStatistics)
    return "; they ask for different statistics, or of different tensors";
  return "; they are at different places in a model, or divide or clip differently; they must run "
         "its passes in one order";
}

std::string describe_sides(std::uint64_t number, const CallMismatch::Side& first,
                           const CallMismatch::Side& second, const CallMismatch::Names& named) {
  return fmt::format(
      "the ranks disagree{}: {}, but {}{}", number != 0 ? fmt::format(" on call {}", number) : "",
      describe_side(first, named), describe_side(second, named), hint_for(first, second));
}

}  // namespace

CallMismatch::CallMismatch(std::uint64_t number, const Side& first, const Side& second)
    : Error(ErrorCode::mismatch, describe_sides(number, first, second, {})),
      number_(number),
      first_(first),
      second_(second) {}

std::string CallMismatch::describe(const Names& named) const {
  return describe_sides(number_, first_, second_, named);
}

void report_mismatch(std::uint64_t number, int first_rank, const Signature& first, int second_rank,
                     const Signature& second) {
  // The two sides of a call with PairCounts are the members 0 and 1.
  const bool packs_counts = has_pair_counts(first.collective) &&
                            second.collective == first.collective && first.root == second.root;
  for (int sender = 0; packs_counts && sender < 2; ++sender) {
    const std::uint64_t sent = PairCounts::from(sender, sender == 0 ? first : second);
    const std::uint64_t expected = PairCounts::from(sender, sender == 0 ? second : first);
    if (sent == expected || std::max(sent, expected) == PairCounts::kMany) continue;
    throw unequal_counts(sender == 0 ? first_rank : second_rank, sent,
                         sender == 0 ? second_rank : first_rank, expected);
  }
  throw CallMismatch(number, {first_rank, first}, {second_rank, second});
}

Error unequal_counts(int sender, std::size_t sent, int receiver, std::size_t expected) {
  return {ErrorCode::mismatch,
          fmt::format("the ranks disagree: rank {} sends {} to rank {}, which expects {}", sender,
                      counted(sent, "element"), receiver, expected)};
}

}  // namespace meshard::detail
