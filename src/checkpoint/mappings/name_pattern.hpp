#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace meshard::detail {

/// A tensor's name with placeholders, such as "layers.{i}.fc{n}.weight". A placeholder stands for
/// one or more characters other than a dot.
class NamePattern {
 public:
  /// By placeholder.
  using Values = std::map<std::string, std::string>;

  /// Refuses unpaired braces, and two placeholders without a dot between them.
  explicit NamePattern(std::string_view text);

  [[nodiscard]] std::optional<Values> match(std::string_view name) const;

  /// `values` has all of the pattern's placeholders.
  [[nodiscard]] std::string fill(const Values& values) const;

  [[nodiscard]] std::set<std::string> placeholders() const;

 private:
  /// What lies between two dots. Without a placeholder, that is only `prefix`.
  struct Component {
    std::string prefix;
    std::string placeholder{};
    std::string suffix{};
  };

  static Component parse(std::string_view component, std::string_view pattern);

  std::vector<Component> components_;
};

}  // namespace meshard::detail
