#include "checkpoint/mappings/name_pattern.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

/// Removes the text up to the first dot, and that dot. Returns the text.
std::string_view take_component(std::string_view& rest) {
  const std::string_view component = rest.substr(0, rest.find('.'));
  rest.remove_prefix(std::min(rest.size(), component.size() + 1));
  return component;
}

}  // namespace

NamePattern::NamePattern(std::string_view text) {
  std::string_view rest = text;
  for (auto left = std::ranges::count(text, '.') + 1; left > 0; --left)
    components_.push_back(parse(take_component(rest), text));
}

NamePattern::Component NamePattern::parse(std::string_view component, std::string_view pattern) {
  const auto braces = std::ranges::count(component, '{') + std::ranges::count(component, '}');
  if (braces == 0) return {std::string(component)};
  const std::size_t open = component.find('{');
  const std::size_t close = component.find('}', open);
  if (braces != 2 || close == std::string_view::npos ||
      !is_identifier(component.substr(open + 1, close - open - 1))) {
    refuse(
        "the name \"{}\" has a malformed placeholder; write a word in braces, such as {{layer}}, "
        "and put a dot between any two placeholders",
        pattern);
  }
  return {std::string(component.substr(0, open)),
          std::string(component.substr(open + 1, close - open - 1)),
          std::string(component.substr(close + 1))};
}

std::optional<NamePattern::Values> NamePattern::match(std::string_view name) const {
  if (std::ranges::count(name, '.') + 1 != std::ssize(components_)) return std::nullopt;
  Values values;
  for (const auto& [prefix, placeholder, suffix] : components_) {
    const std::string_view text = take_component(name);
    if (placeholder.empty()) {
      if (text != prefix) return std::nullopt;
      continue;
    }
    const std::size_t fixed = prefix.size() + suffix.size();
    if (text.size() <= fixed || !text.starts_with(prefix) || !text.ends_with(suffix))
      return std::nullopt;
    const std::string_view value = text.substr(prefix.size(), text.size() - fixed);
    if (values.try_emplace(placeholder, value).first->second != value) return std::nullopt;
  }
  return values;
}

std::string NamePattern::fill(const Values& values) const {
  std::string name;
  for (const auto& [prefix, placeholder, suffix] : components_) {
    name += prefix;
    if (!placeholder.empty()) name += values.at(placeholder);
    name += suffix;
    name += '.';
  }
  name.pop_back();
  return name;
}

std::set<std::string> NamePattern::placeholders() const {
  std::set<std::string> all;
  for (const Component& component : components_) {
    if (!component.placeholder.empty()) all.insert(component.placeholder);
  }
  return all;
}

}  // namespace meshard::detail
