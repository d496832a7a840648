#pragma once

#include <cstdint>
#include <string_view>

#include "meshard/version.h"

namespace meshard {

/// Where memory lies and work runs. Pinned memory is the host's.
enum class Device : std::uint8_t { host, cuda };

[[nodiscard]] constexpr std::string_view name_of(Device device) noexcept {
  return device == Device::cuda ? "cuda" : "host";
}

}  // namespace meshard
