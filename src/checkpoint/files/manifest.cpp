#include "checkpoint/files/manifest.hpp"

#include "checkpoint/files/checksum.hpp"
#include "checkpoint/files/json_file.hpp"
#include "core/arithmetic.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::uint64_t kLongestManifest = std::uint64_t{1} << 30;
constexpr std::size_t kHexDigits = 16;

std::string to_hex(std::uint64_t sum) { return fmt::format("{:016x}", sum); }

/// A file's name, alone or after a section's name and a slash.
bool is_path_of_a_file(const std::string& path) {
  const std::size_t slash = path.rfind('/');
  const std::string name = path.substr(slash + 1);
  return stays_in_folder(name) && name != "." && path != kManifestName &&
         (slash == std::string::npos || is_identifier(path.substr(0, slash)));
}

/// Throws what nlohmann's accessors do, or a std::invalid_argument.
class ManifestReader {
 public:
  static Manifest read(const Json& json) {
    Manifest manifest;
    manifest.version = json.at("version");
    manifest.block_bytes = number(json, "block_bytes");
    require(Manifest::is_block_size(manifest.block_bytes), "block_bytes is out of range");
    for (const auto& [name, file] : json.at("files").get_ref<const Json::object_t&>()) {
      require(is_path_of_a_file(name), printable(name) + " is no file inside its folder");
      manifest.files[name] = listed(file, manifest.block_bytes);
    }
    for (const auto& [name, each] : json.at("sections").get_ref<const Json::object_t&>()) {
      Manifest::Section& section = manifest.sections[name];
      each.at("files").get_to(section.files);
      each.at("aliases").get_to(section.aliases);
      each.at("c128").get_to(section.c128);
      if (manifest.version > 1) {
        each.at("not_finite").get_to(section.not_finite);
        each.at("diverged").get_to(section.diverged);
      }
      section.extra_state = sizes_by_name(each.at("extra_state"));
      if (each.contains("rows")) section.rows = sizes_by_name(each.at("rows"));
      if (each.contains("narrowed")) each.at("narrowed").get_to(section.narrowed);
      for (const std::string& file : section.files) {
        require(manifest.files.contains(file),
                "a section has the unlisted file " + printable(file));
      }
    }
    return manifest;
  }

 private:
  static void require(bool holds, const std::string& otherwise) {
    if (!holds) throw std::invalid_argument(otherwise);
  }

  static std::uint64_t number(const Json& object, const char* key) {
    const Json& value = object.at(key);
    require(value.is_number_unsigned() && value.get<std::int64_t>() >= 0,
            std::string(key) + " is no size");
    return value;
  }

  static std::map<std::string, std::vector<std::int64_t>> sizes_by_name(const Json& object) {
    std::map<std::string, std::vector<std::int64_t>> all;
    for (const auto& [name, sizes] : object.get_ref<const Json::object_t&>()) {
      require(std::ranges::all_of(sizes, &Json::is_number_integer), "a size is no whole number");
      sizes.get_to(all[name]);
    }
    return all;
  }

  static std::vector<std::uint64_t> sums(const Json& object, const char* key, std::size_t count) {
    const auto& text = object.at(key).get_ref<const std::string&>();
    require(text.size() == count * kHexDigits &&
                text.find_first_not_of("0123456789abcdef") == std::string::npos,
            std::string(key) + " does not fit its file");
    std::vector<std::uint64_t> all(count);
    for (std::size_t index = 0; index < count; ++index) {
      all[index] = std::stoull(text.substr(index * kHexDigits, kHexDigits), nullptr, 16);
    }
    return all;
  }

  static Manifest::Listed listed(const Json& file, std::uint64_t block_bytes) {
    Manifest::Listed result{.bytes = number(file, "bytes")};
    result.checksums = sums(file, "checksums", ceil_div(result.bytes, block_bytes));
    if (file.contains("header_bytes")) {
      result.header_bytes = number(file, "header_bytes");
      result.header_checksum = sums(file, "header_checksum", 1)[0];
      require(result.header_bytes <= result.bytes, "a header is longer than its file");
    }
    return result;
  }
};

}  // namespace

Manifest read_manifest(const std::filesystem::path& folder) {
  const File file(folder / kManifestName);
  reject_impostors(file);
  if (file.size() > kLongestManifest) reject(file, "is too long for a manifest");
  Json json = parse_object(file, file.read_text(0, file.size()), /*most_values=*/SIZE_MAX);
  if (json["format"] != "meshard" || !json["version"].is_number_unsigned() ||
      json["version"] == 0) {
    reject(file, "is no manifest of meshard's, or is damaged: it lacks the format and version");
  }
  const Json stated = json["checksum"];
  json.erase("checksum");
  if (const Json version = json["version"]; version > Manifest::kVersion) {
    for (std::uint64_t known = 1; known <= Manifest::kVersion; ++known) {
      json["version"] = known;
      if (stated == to_hex(checksum_of(json.dump())))
        reject(file, "is damaged: its version was changed");
    }
    fail(ErrorCode::unavailable,
         "{} has the format version {}, but this meshard reads up to {}; use a newer meshard",
         file.name(), version.dump(), Manifest::kVersion);
  }
  const std::uint64_t checksum = checksum_of(json.dump());
  try {
    Manifest manifest = ManifestReader::read(json);
    manifest.checksum = checksum;
    if (stated == to_hex(checksum)) return manifest;
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    reject(file, "is damaged: {:.200}", cause.substr(cause.find("] ") + 2));
  } catch (const std::invalid_argument& error) {
    reject(file, "is damaged: {:.200}", error.what());
  }
  reject(file, "is damaged: it does not match its own checksum");
}

std::string to_text(const Manifest& manifest) {
  Json json = {{"format", "meshard"},
               {"version", Manifest::kVersion},
               {"block_bytes", manifest.block_bytes},
               {"files", Json::object()},
               {"sections", Json::object()}};
  for (const auto& [name, listed] : manifest.files) {
    std::string checksums;
    for (const std::uint64_t sum : listed.checksums) checksums += to_hex(sum);
    Json& file = json["files"][name] = {{"bytes", listed.bytes}, {"checksums", checksums}};
    if (listed.header_bytes == 0) continue;
    file["header_bytes"] = listed.header_bytes;
    file["header_checksum"] = to_hex(listed.header_checksum);
  }
  for (const auto& [name, section] : manifest.sections) {
    json["sections"][name] = {{"files", section.files},       {"aliases", section.aliases},
                              {"c128", section.c128},         {"not_finite", section.not_finite},
                              {"diverged", section.diverged}, {"extra_state", section.extra_state}};
    if (!section.rows.empty()) json["sections"][name]["rows"] = section.rows;
    if (!section.narrowed.empty()) json["sections"][name]["narrowed"] = section.narrowed;
  }
  json["checksum"] = to_hex(checksum_of(json.dump()));
  std::string text = json.dump(1) + "\n";
  if (text.size() > kLongestManifest) {
    refuse("the manifest would take over 1 GiB; use larger blocks, or less per-rank extra state");
  }
  return text;
}

std::set<std::string> subfolders_of(const Manifest& manifest) {
  std::set<std::string> folders;
  for (const auto& [path, listed] : manifest.files) {
    if (const std::size_t slash = path.find('/'); slash != std::string::npos)
      folders.insert(path.substr(0, slash));
  }
  return folders;
}

void check_unshadowed(const std::filesystem::path& folder, const Manifest& manifest) {
  for (const auto& [section, listed] : manifest.sections) {
    const std::string stem = manifest.stem_of(section);
    for (const std::string& name : {stem + ".safetensors", index_name_of(stem)}) {
      if (listed.files.empty() || manifest.files.contains(name) || !is_listed(folder / name))
        continue;
      fail(ErrorCode::bad_file,
           "{} is no part of the checkpoint, but other tools would read it in place of {}; move it "
           "away",
           (folder / name).string(), listed.files[0]);
    }
  }
}

void check_size(const std::filesystem::path& folder, const Manifest& manifest,
                const std::string& name) {
  const File file(folder / name);
  const std::uint64_t bytes = manifest.files.at(name).bytes;
  if (file.size() == bytes) return;
  if (file.size() > 0) reject_impostors(file);
  reject(file, "{}: it has {} bytes, but was saved with {}",
         file.size() < bytes ? "is cut short" : "was changed", file.size(), bytes);
}

}  // namespace meshard::detail
