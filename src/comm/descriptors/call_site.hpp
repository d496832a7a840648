#pragma once

#include <string_view>

#include "meshard/caller.hpp"

namespace meshard::detail {

/// Where a call comes from. Errors, the flight recorder and the timeline show this, and no
/// algorithm sees it.
struct CallSite {
  /// What a higher layer makes the call for, such as an FSDP unit. Ranks must agree on it. The text
  /// must outlive the call.
  std::string_view subject{};
  Caller caller{};
  /// The name of the stream, or empty for a blocking call. GroupState::submit fills it in.
  std::string_view stream{};
};

/// The caller's source file, without its folders.
inline std::string_view file_of(const Caller& caller) {
  const std::string_view path = caller.file_name();
  return path.substr(path.rfind('/') + 1);
}

}  // namespace meshard::detail
