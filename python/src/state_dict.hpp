#pragma once

#include "bindings.hpp"

namespace meshard::python {

/// A StateDict and the owners that it refers to.
struct OwningStateDict {
  explicit OwningStateDict(const Group& group) : state(group) {}

  std::vector<std::shared_ptr<Stateful>> owners;
  StateDict state;  ///< Last, so that it is destroyed before its owners.
};

using PyStateDict = Bound<OwningStateDict>;

}  // namespace meshard::python
