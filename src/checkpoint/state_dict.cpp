#include "meshard/state_dict.hpp"

#include <utility>

#include "checkpoint/sections.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard {

StateDict::StateDict(Group group)
    : state_(std::make_unique<State>(State{.group = std::move(group), .sections = {}})) {}

StateDict::~StateDict() = default;

void StateDict::add(const std::string& section, Stateful& owner) {
  State& state = *state_;
  if (!detail::is_identifier(section)) {
    detail::refuse("\"{}\" cannot name a section: use letters, digits and underscores", section);
  }
  for (const State::Section& existing : state.sections) {
    if (existing.name == section) detail::refuse("the state has two sections \"{}\"", section);
  }
  state.sections.push_back({.name = section, .owner = &owner});
}

}  // namespace meshard
