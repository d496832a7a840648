#include "checkpoint/narrowing.hpp"

#include <algorithm>
#include <array>

#include "checkpoint/mappings/name_pattern.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "core/views.hpp"

namespace meshard::detail {
namespace {

/// As JSON strings, in the order of DType.
constexpr std::array<std::string_view, 4> kTorchFloats = {R"("float64")", R"("float32")",
                                                          R"("float16")", R"("bfloat16")"};

void check_narrowing(const Narrowing& narrowing, std::span<const Narrowing> all,
                     std::span<const std::string> sections) {
  if (std::ranges::count(sections, narrowing.section) == 0) {
    refuse("the section \"{}\" cannot be narrowed, since the state has only {}; name one of those",
           narrowing.section, join(sections));
  }
  if (std::ranges::count(all, narrowing.section, &Narrowing::section) > 1)
    refuse("the section \"{}\" is narrowed twice; keep one of the two", narrowing.section);
  check_dtype(narrowing.dtype);
  if (!is_castable_float(narrowing.dtype) || narrowing.dtype == DType::f64) {
    refuse("the section \"{}\" cannot be narrowed to {}; choose bf16, f16 or f32",
           narrowing.section, name_of(narrowing.dtype));
  }
}

/// By item: whether `except` names it.
std::vector<bool> find_exceptions(const Narrowing& narrowing, std::span<const Item> items) {
  std::vector<bool> is_excepted(items.size());
  for (const std::string& text : narrowing.except) {
    const NamePattern pattern(text);
    const auto matches = [&](const std::string& name) { return pattern.match(name).has_value(); };
    bool is_used = false;
    for (std::size_t index = 0; index < items.size(); ++index) {
      const Item& item = items[index];
      if (item.section != narrowing.section) continue;
      if (matches(item.name) || std::ranges::any_of(item.aliases, matches))
        is_excepted[index] = is_used = true;
    }
    if (is_used) continue;
    refuse(
        "Narrowing::except has \"{}\", but the files of the section \"{}\" will hold no such "
        "tensor; correct or remove that name",
        text, narrowing.section);
  }
  return is_excepted;
}

/// Rounding a time or a loss scale would save no room, and would change a run.
bool is_bookkeeping(const Item& item) { return item.shape.empty() || item.print != 0; }

/// Where the value starts, if a colon follows at `position`.
std::size_t value_after_key(const std::string& json, std::size_t position) {
  constexpr std::string_view kBlanks = " \t\r\n";
  const std::size_t colon = json.find_first_not_of(kBlanks, position);
  if (colon == std::string::npos || json[colon] != ':') return json.size();
  return std::min(json.find_first_not_of(kBlanks, colon + 1), json.size());
}

}  // namespace

std::string describe_narrowings(std::span<const Narrowing> narrowings) {
  std::string text = counted(narrowings.size(), "narrowed section") + "\n";
  for (const auto& [section, dtype, except] : narrowings)
    text += fmt::format("{} narrowed to {}, except [{}]\n", section, name_of(dtype), join(except));
  return text;
}

std::map<std::string, DType> narrow_items(std::span<const Narrowing> narrowings,
                                          std::span<const std::string> sections,
                                          std::span<Item> items) {
  std::map<std::string, DType> narrowed;
  for (const Narrowing& narrowing : narrowings) {
    check_narrowing(narrowing, narrowings, sections);
    const std::vector is_excepted = find_exceptions(narrowing, items);
    for (std::size_t index = 0; index < items.size(); ++index) {
      Item& item = items[index];
      if (item.section != narrowing.section || is_excepted[index] || is_bookkeeping(item)) continue;
      if (is_castable_float(item.dtype) && size_of(item.dtype) > size_of(narrowing.dtype))
        narrowed[item.section] = item.dtype = narrowing.dtype;
    }
  }
  return narrowed;
}

// Parsing and printing the JSON would change its layout, and the spelling of its numbers.
std::string with_config_dtype(std::string config, DType dtype) {
  for (const std::string_view key : {R"("dtype")", R"("torch_dtype")"}) {
    for (std::size_t at = config.find(key); at != std::string::npos;
         at = config.find(key, at + 1)) {
      const std::size_t value = value_after_key(config, at + key.size());
      for (const std::string_view name : kTorchFloats) {
        if (config.compare(value, name.size(), name) == 0)
          config.replace(value, name.size(), kTorchFloats.at(static_cast<std::size_t>(dtype)));
      }
    }
  }
  return config;
}

}  // namespace meshard::detail
