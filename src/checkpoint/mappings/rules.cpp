#include "checkpoint/mappings/rules.hpp"

#include <algorithm>
#include <array>
#include <iterator>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

/// What meshard's optimizers, like PyTorch's, append to a parameter's name. A name that matches a
/// mapping as it is comes first.
constexpr std::array<std::string_view, 5> kStateSuffixes = {"", ".exp_avg", ".exp_avg_sq",
                                                            ".momentum_buffer", ".step"};

/// So that no sum of sizes overflows.
constexpr std::int64_t kLargestPart = std::int64_t{1} << 40;

template <class... Args>
[[noreturn]] void refuse_mapping(const Mapping& mapping, fmt::format_string<Args...> text,
                                 Args&&... args) {
  throw Error(ErrorCode::invalid_argument,
              format_printable("the mapping of \"{}\" ", mapping.state[0]) +
                  format_printable(text, std::forward<Args>(args)...));
}

std::set<std::string> common_placeholders(const Mapping& mapping,
                                          const std::vector<NamePattern>& patterns,
                                          std::string_view side) {
  std::set first = patterns[0].placeholders();
  for (const NamePattern& pattern : patterns) {
    if (pattern.placeholders() == first) continue;
    refuse_mapping(mapping,
                   "has other placeholders in one name of `{}` than in another; give all "
                   "those names the same placeholders",
                   side);
  }
  return first;
}

void check_numbers(const MappingRule& rule) {
  const Mapping& mapping = rule.mapping;
  if (!mapping.sizes.empty() && mapping.sizes.size() != rule.part_count()) {
    refuse_mapping(mapping, "has {}, but {}; give one size for each part",
                   counted(rule.part_count(), "part"), counted(mapping.sizes.size(), "size"));
  }
  const auto is_size = [](std::int64_t size) { return size >= 1 && size <= kLargestPart; };
  if (!std::ranges::all_of(mapping.sizes, is_size))
    refuse_mapping(mapping, "has the sizes [{}], but each must be from 1 to 2^40",
                   join(mapping.sizes));
  if (mapping.groups < 1)
    refuse_mapping(mapping, "has {} groups, but needs at least 1", mapping.groups);
  if (!mapping.unpadded_size) return;
  if (*mapping.unpadded_size < 1) {
    refuse_mapping(mapping, "has the unpadded_size {}, but needs at least 1",
                   *mapping.unpadded_size);
  }
  if (rule.splits) {
    refuse_mapping(mapping, "both splits and pads, which is not possible; remove unpadded_size");
  }
}

std::optional<NameMatch> match_rule(const MappingRule& rule, std::string_view name,
                                    std::string_view suffix) {
  for (std::size_t part = 0; part < rule.state.size(); ++part) {
    std::optional values = rule.state[part].match(name);
    if (!values) continue;
    std::int64_t slice = 0;
    if (const auto index = values->extract(rule.stack_index)) {
      // A name such as "experts.shared.weight" is no slice of the stack.
      slice = parse_number<std::int32_t>(index.mapped()).value_or(-1);
      if (slice < 0 || std::to_string(slice) != index.mapped()) continue;
    }
    return NameMatch{&rule, std::move(*values), suffix, slice, part};
  }
  return std::nullopt;
}

}  // namespace

MappingRule::MappingRule(const Mapping& given) : mapping(given) {
  if (given.state.empty()) refuse("a mapping has no name in `state`; give it at least one");
  for (const std::string& name : given.state) state.emplace_back(name);
  for (const std::string& name : given.stored.empty() ? given.state : given.stored)
    stored.emplace_back(name);
  const std::set in_state = common_placeholders(given, state, "state");
  std::vector<std::string> one_sided;
  std::ranges::set_symmetric_difference(in_state, common_placeholders(given, stored, "stored"),
                                        std::back_inserter(one_sided));
  if (one_sided.size() > 1) {
    refuse_mapping(
        given,
        "has the placeholders {{{}}} and {{{}}} on one side only, but just one can count "
        "the slices of a stack; use the other in both `state` and `stored`",
        one_sided[0], one_sided[1]);
  }
  if (!one_sided.empty()) stack_index = one_sided[0];
  splits = state.size() > 1 || in_state.contains(stack_index);
  if (splits && (stored.size() > 1 || (is_stacked() && !in_state.contains(stack_index)))) {
    refuse_mapping(given,
                   "has several tensors both in the state and in the files, but one side must be a "
                   "single tensor; write a mapping for each tensor");
  }
  check_numbers(*this);
}

bool MappingRule::has_form_of(const MappingRule& other) const {
  const auto form = [](const MappingRule& rule) {
    const Mapping& given = rule.mapping;
    return std::tuple(rule.splits, rule.is_stacked(), rule.part_count(), given.dim, given.sizes,
                      given.groups, given.transpose, given.unpadded_size);
  };
  return form(*this) == form(other);
}

std::vector<std::string> NameMatch::stored_names(std::int64_t slices) const {
  std::vector<std::string> names;
  NamePattern::Values all = values;
  if (rule->splits || !rule->is_stacked()) slices = 1;
  for (std::int64_t index = 0; index < slices; ++index) {
    all[rule->stack_index] = std::to_string(index);
    for (const NamePattern& pattern : rule->stored)
      names.push_back(pattern.fill(all).append(suffix));
  }
  return names;
}

std::string NameMatch::name_of_part(std::int64_t of_slice, std::size_t of_part) const {
  NamePattern::Values all = values;
  all[rule->stack_index] = std::to_string(of_slice);
  return rule->state[of_part].fill(all).append(suffix);
}

std::optional<NameMatch> MappingRules::find(const std::string& section,
                                            std::string_view name) const {
  for (const std::string_view suffix : kStateSuffixes) {
    if (!name.ends_with(suffix)) continue;
    for (const MappingRule& rule : rules_) {
      if (!rule.mapping.section.empty() && rule.mapping.section != section) continue;
      if (auto match = match_rule(rule, name.substr(0, name.size() - suffix.size()), suffix))
        return match;
    }
  }
  return std::nullopt;
}

std::string MappingRules::first_stored_name(const std::string& section,
                                            const std::string& name) const {
  const std::optional match = find(section, name);
  return match ? match->stored_names(1)[0] : name;
}

std::string describe_mappings(std::span<const Mapping> mappings) {
  std::string text = counted(mappings.size(), "mapping") + "\n";
  for (const Mapping& each : mappings) {
    text += fmt::format(
        "the mapping of [{}] from [{}]: dim {}, sizes [{}], groups {}, transpose {}, "
        "unpadded_size {}, section \"{}\", is_optional {}\n",
        join(each.state), join(each.stored), each.dim, join(each.sizes), each.groups,
        each.transpose, each.unpadded_size ? std::to_string(*each.unpadded_size) : "none",
        each.section, each.is_optional);
  }
  return text;
}

}  // namespace meshard::detail
