#pragma once

#include <cmath>
#include <map>
#include <string>
#include <type_traits>
#include <vector>

#include "core/fail.hpp"
#include "meshard/state_dict.hpp"

namespace meshard::detail {

/// Reads a checkpoint's settings into typed fields.
class SettingReader {
 public:
  explicit SettingReader(const std::vector<Setting>& stored) {
    for (const Setting& setting : stored) values_[setting.name] = setting.value;
  }

  /// Leaves the field as it is if the checkpoint lacks the name.
  template <class T>
  void read(const std::string& name, T& field) const {
    const auto found = values_.find(name);
    if (found == values_.end()) return;
    const double value = found->second;
    if constexpr (std::is_same_v<T, double>) {
      field = value;
    } else {
      // Flags, enums and counts of iterations are all this small.
      if (!(value >= 0 && value <= 255 && value == std::floor(value)))
        fail(ErrorCode::bad_file, "the checkpoint's setting \"{}\" cannot be {}", name, value);
      field = static_cast<T>(static_cast<int>(value));
    }
  }

 private:
  std::map<std::string, double> values_;
};

}  // namespace meshard::detail
