#pragma once

#include <set>
#include <string>
#include <vector>

#include "comm/api/communicator.hpp"
#include "core/access.hpp"
#include "meshard/state_dict.hpp"

namespace meshard::detail {

/// What was added to a StateDict.
struct Contents {
  struct Owner {
    std::string section;
    Stateful* owner;
  };

  struct Tensor {
    std::string section;
    std::string name;
    DistTensor kept;
    const DistTensor* followed = nullptr;  ///< The application's handle, instead of that.
  };

  struct Small {
    std::string section;
    StateEntry entry;
  };

  struct RowArray {
    std::string section;
    std::string name;
    Rows rows;
    const void* counter = nullptr;  ///< The application's count, which other arrays may share.
  };

  struct Extra {
    std::string section;
    std::string name;
    ExtraState functions;
  };

  [[nodiscard]] Communicator& ranks() const { return Access::state(group); }

  /// Collective. Throws on all ranks if any has skipped a step on its GPU, and has not heard so
  /// yet.
  void throw_deferred_error() const {
    if (!ranks().environment().has_gpu()) return;
    ranks().bootstrap().all_or_none("waiting for optimizer steps",
                                    [&] { ranks().environment().device().throw_deferred_error(); });
  }

  /// Throws the first exception only at the end, since the next owner's peers may wait for it.
  void for_each_owner(const std::function<void(const std::string&, Stateful&)>& visit) const {
    std::exception_ptr first;
    for (const Owner& each : owners) {
      try {
        visit(each.section, *each.owner);
      } catch (...) {
        if (!first) first = std::current_exception();
      }
    }
    if (first) std::rethrow_exception(first);
  }

  Group group;
  std::set<std::string> sections{};
  std::vector<Owner> owners{};
  std::vector<Tensor> tensors{};
  std::vector<Small> smalls{};
  std::vector<RowArray> row_arrays{};
  std::vector<Extra> extras{};
  /// Fresh pages would take longer than the copy into them.
  std::shared_ptr<Allocation> snapshot{};
};

}  // namespace meshard::detail
