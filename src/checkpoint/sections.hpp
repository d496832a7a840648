#pragma once

#include <string>
#include <vector>

#include "meshard/state_dict.hpp"

namespace meshard {

struct StateDict::State {
  struct Section {
    std::string name;
    Stateful* owner;
  };

  Group group;
  std::vector<Section> sections;
};

}  // namespace meshard
