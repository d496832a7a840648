#pragma once

#include <memory>
#include <string>
#include <vector>

#include "meshard/group.hpp"
#include "meshard/shape.hpp"
#include "meshard/view.hpp"

namespace meshard {

/// One tensor of a checkpoint, and the part of it that this rank holds.
struct StateEntry {
  std::string name;
  Shape shape;             ///< Of the whole tensor.
  std::vector<Box> boxes;  ///< May be empty, and may overlap those of other ranks.
  View data;               ///< The boxes' elements: box after box, each row-major. On any device.
};

/// Something with tensors to checkpoint. Fsdp is one; applications can write their own.
class Stateful {
 public:
  virtual ~Stateful() = default;

  /// The same names and shapes, in the same order, on all ranks.
  [[nodiscard]] virtual std::vector<StateEntry> state_entries() = 0;

  /// Called on all ranks when a load has passed its checks and is about to write the entries.
  /// Pending GPU work on them must be done when it returns.
  virtual void before_load() {}

 protected:
  Stateful() = default;
  Stateful(const Stateful&) = default;
  Stateful& operator=(const Stateful&) = default;
};

/// What a checkpoint holds: named sections, each with its owner.
class StateDict {
 public:
  /// `group` holds the ranks that load together.
  explicit StateDict(Group group);
  StateDict(const StateDict&) = delete;
  StateDict& operator=(const StateDict&) = delete;
  ~StateDict();

  /// In a folder, the section "model" is model.safetensors, or the files that
  /// model.safetensors.index.json lists. A name is made of letters, digits and underscores.
  /// The owner must outlive this object.
  void add(const std::string& section, Stateful& owner);

 private:
  friend struct detail::Access;
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace meshard
