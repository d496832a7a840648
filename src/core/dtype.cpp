#include "meshard/dtype.hpp"

#include <array>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard {
namespace {

constexpr std::array<std::string_view, 22> kNames = {
    "f64",         "f32",         "f16",         "bf16",    "i8",      "u8",
    "i32",         "u32",         "i64",         "u64",     "c64",     "c128",
    "i16",         "u16",         "bool",        "f8_e4m3", "f8_e5m2", "located_f64",
    "located_f32", "located_i64", "located_i32", "bytes"};
static_assert(kNames.size() == detail::kSizes.size());

}  // namespace

std::string_view name_of(DType dtype) noexcept {
  const auto index = static_cast<std::size_t>(dtype);
  return index < kNames.size() ? kNames[index] : "an unknown dtype";
}

DType parse_dtype(std::string_view name) {
  for (std::size_t index = 0; index < kNames.size(); ++index) {
    if (kNames[index] == name) return static_cast<DType>(index);
  }
  detail::refuse("\"{}\" is not a dtype; the dtypes are {}", name, detail::join(kNames));
}

}  // namespace meshard
