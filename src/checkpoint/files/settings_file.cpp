#include "checkpoint/files/settings_file.hpp"

#include <cmath>

#include "checkpoint/files/checksum.hpp"
#include "checkpoint/files/json_file.hpp"

namespace meshard::detail {
namespace {

constexpr std::uint64_t kLongestSettings = std::uint64_t{512} << 20;

/// JSON has numbers only for finite values.
Json setting_to_json(double value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
  return value;
}

double setting_from_json(const File& file, const std::string& name, const Json& value) {
  if (value.is_number()) return value.get<double>();
  if (value == "nan") return std::nan("");
  if (value != "inf" && value != "-inf") reject(file, "has no number for the setting \"{}\"", name);
  return value == "inf" ? HUGE_VAL : -HUGE_VAL;
}

}  // namespace

std::string settings_to_text(const StoredSettings& settings) {
  Json json = Json::object();
  std::size_t values = 1;
  for (const auto& [section, by_name] : settings) {
    Json& object = json[section] = Json::object();
    for (const auto& [name, value] : by_name) object[name] = setting_to_json(value);
    values += by_name.size() + 1;
  }
  std::string text = json.dump(1) + "\n";
  if (values > kMostJsonValues || text.size() > kLongestSettings) {
    refuse(
        "the state's settings are over the limit of {} values or 512 MiB; store some of them as "
        "tensors",
        kMostJsonValues);
  }
  return text;
}

StoredSettings parse_settings(const File& file, std::string_view text) {
  const Json json = parse_object(file, text);
  StoredSettings settings;
  for (const auto& [section, object] : json.get_ref<const Json::object_t&>()) {
    if (!object.is_object()) reject(file, "has no object for the section \"{}\"", section);
    std::map<std::string, double>& by_name = settings[section];
    for (const auto& [name, value] : object.get_ref<const Json::object_t&>())
      by_name.emplace_hint(by_name.end(), name, setting_from_json(file, name, value));
  }
  return settings;
}

StoredSettings read_settings(const std::filesystem::path& folder, const Manifest& manifest) {
  const auto listed = manifest.files.find(kSettingsName);
  if (listed == manifest.files.end()) return {};
  check_size(folder, manifest, kSettingsName);
  const File file(folder / kSettingsName);
  if (listed->second.bytes > kLongestSettings) reject(file, "is too long for a file of settings");
  const std::string text = file.read_text(0, listed->second.bytes);
  std::size_t begin = 0;
  for (const std::uint64_t checksum : listed->second.checksums) {
    if (checksum_of(std::string_view(text).substr(begin, manifest.block_bytes)) != checksum)
      reject(file, "is damaged: it does not match its checksum");
    begin += manifest.block_bytes;
  }
  return parse_settings(file, text);
}

}  // namespace meshard::detail
