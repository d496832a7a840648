#pragma once

#include <algorithm>

#include "comm/descriptors/call.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::detail {

/// Decides whether a call writes its output past the cache. That pays once the output would not
/// stay there, which is the sooner the more ranks share the cache.
class StorePolicy {
 public:
  /// `cache_bytes` is this rank's share, or 0 if that is unknown.
  explicit StorePolicy(std::size_t cache_bytes)
      : streaming_from_(cache_bytes == 0 ? kMost : std::clamp(cache_bytes / 2, kLeast, kMost)) {}

  [[nodiscard]] kernels::host::Stores for_output_of(const Call& call) const {
    // An output that is also read is in the cache already.
    const bool is_read =
        call.accumulate || (reduces(call.collective) && overlap(call.input, call.output));
    return call.bytes_written() >= streaming_from_ && !is_read ? kernels::host::Stores::streaming
                                                               : kernels::host::Stores::cached;
  }

 private:
  static constexpr std::size_t kLeast = std::size_t{1} << 20;
  static constexpr std::size_t kMost = std::size_t{8} << 20;

  std::size_t streaming_from_;
};

}  // namespace meshard::detail
