#include "checkpoint/files/checksum.hpp"

#include <xxhash.h>

#include <new>

// Where the library was built with it, this picks AVX2 or AVX-512 at run time.
#ifdef MESHARD_XXH_DISPATCH
#include <xxh_x86dispatch.h>
#endif

namespace meshard::detail {

Checksum::Checksum() : state_(XXH3_createState(), XXH3_freeState) {
  if (!state_) throw std::bad_alloc();
  XXH3_64bits_reset(state_.get());
}

void Checksum::add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
}

std::uint64_t Checksum::take() {
  const std::uint64_t sum = XXH3_64bits_digest(state_.get());
  XXH3_64bits_reset(state_.get());
  return sum;
}

std::uint64_t checksum_of(std::string_view bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace meshard::detail
