#pragma once

#include <span>

#include "checkpoint/mappings/name_pattern.hpp"
#include "meshard/mapping.hpp"

// What a list of mappings says about names. Nothing here knows a shape.

namespace meshard::detail {

/// A Mapping that has passed the checks that need no state.
struct MappingRule {
  explicit MappingRule(const Mapping& given);

  [[nodiscard]] bool is_stacked() const { return !stack_index.empty(); }
  [[nodiscard]] std::size_t part_count() const { return splits ? state.size() : stored.size(); }
  [[nodiscard]] bool is_one_to_one() const { return part_count() == 1 && !is_stacked(); }

  /// Whether both rules move elements alike, whatever names they use.
  [[nodiscard]] bool has_form_of(const MappingRule& other) const;

  Mapping mapping;
  std::vector<NamePattern> state;
  std::vector<NamePattern> stored;
  std::string stack_index;  ///< The placeholder that only the parts have, if there is one.
  bool splits = false;      ///< The parts are in the state, and the single tensor is in the files.
};

/// The rule that a name of the state falls under.
struct NameMatch {
  /// The names in the files, slice after slice. `slices` counts only if a load stacks them.
  [[nodiscard]] std::vector<std::string> stored_names(std::int64_t slices) const;

  /// The state's name of another part of the same split.
  [[nodiscard]] std::string name_of_part(std::int64_t of_slice, std::size_t of_part) const;

  const MappingRule* rule = nullptr;
  NamePattern::Values values;  ///< Without the stack's index.
  std::string_view suffix;     ///< Of an optimizer's state, such as ".exp_avg". Else empty.
  // Which part of a split the name is.
  std::int64_t slice = 0;
  std::size_t part = 0;
};

class MappingRules {
 public:
  explicit MappingRules(std::span<const Mapping> mappings)
      : rules_(mappings.begin(), mappings.end()) {}

  [[nodiscard]] const std::vector<MappingRule>& all() const { return rules_; }

  /// The match refers to this object.
  [[nodiscard]] std::optional<NameMatch> find(const std::string& section,
                                              std::string_view name) const;

  /// The first name that the files have for a name of the state.
  [[nodiscard]] std::string first_stored_name(const std::string& section,
                                              const std::string& name) const;

 private:
  std::vector<MappingRule> rules_;
};

/// A line for each mapping, for the ranks to compare.
std::string describe_mappings(std::span<const Mapping> mappings);

}  // namespace meshard::detail
