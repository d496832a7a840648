#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

struct XXH3_state_s;

namespace meshard::detail {

/// XXH3, of 64 bits and without a seed, over bytes that come in pieces.
class Checksum {
 public:
  /// What is hashed next to being read or written, while it is still in the cache.
  static constexpr std::size_t kStride = std::size_t{256} * 1024;

  Checksum();

  void add(std::span<const std::byte> bytes);

  /// Of all that was added since the last call.
  std::uint64_t take();

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

std::uint64_t checksum_of(std::string_view bytes);

}  // namespace meshard::detail
