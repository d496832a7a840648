// A libFuzzer target for all that reads a checkpoint's folder or a .npy file. ci/fuzz runs it.
// An input is a folder: each file is its name, a line feed and its bytes, and kNextFile parts them.

#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "checkpoint/files/checksum.hpp"
#include "checkpoint/files/json_file.hpp"
#include "checkpoint/files/settings_file.hpp"
#include "checkpoint/files/verify.hpp"

namespace {

namespace detail = meshard::detail;
namespace fs = std::filesystem;

constexpr std::string_view kNextFile = "\n--next--\n";

/// No mutation would ever hit a checksum, and so none would get past the manifest.
void mend_checksums(const fs::path& folder) {
  const auto hex = [](std::string_view bytes) {
    return fmt::format("{:016x}", detail::checksum_of(bytes));
  };
  const detail::File file(folder / detail::kManifestName);
  detail::Json json = detail::parse_object(file, file.read_text(0, file.size()));
  for (const std::string& name : detail::list_folder(folder)) {
    if (!json.at("files").contains(name) || !json["files"][name].contains("header_bytes")) continue;
    const detail::File data(folder / name);
    const auto header =
        std::min(json["files"][name]["header_bytes"].get<std::uint64_t>(), data.size());
    json["files"][name]["header_checksum"] = hex(data.read_text(0, header));
  }
  json.erase("checksum");
  json["checksum"] = hex(json.dump());
  std::ofstream(file.name()) << json.dump();
}

void unpack(std::string_view input, const fs::path& folder) {
  fs::remove_all(folder);
  fs::create_directory(folder);
  for (int files = 0; !input.empty() && files < 16; ++files) {
    const std::string_view file = input.substr(0, input.find(kNextFile));
    input.remove_prefix(std::min(input.size(), file.size() + kNextFile.size()));
    const std::string_view name = file.substr(0, file.find('\n'));
    if (name.size() == file.size() || name.find('/') != std::string_view::npos) continue;
    std::ofstream(folder / name, std::ios::binary) << file.substr(name.size() + 1);
  }
}

/// What a load relies on.
void check_inside(const detail::StoredArray& array, meshard::DType dtype, const fs::path& folder) {
  const std::uint64_t bytes = meshard::element_count(array.shape) * size_of(dtype);
  if (!array.file.starts_with(folder.native()) ||
      (bytes > 0 && array.begin + bytes > fs::file_size(array.file))) {
    std::abort();
  }
}

void read_all(const fs::path& folder) {
  const fs::path npy = folder / "array.npy";
  const detail::Catalog catalog = detail::read_catalog(exists(npy) ? npy : folder, {});
  for (const auto& [section, tensors] : catalog.sections) {
    for (const auto& [name, tensor] : tensors) {
      if (!tensor.dtype) continue;
      if (tensor.pieces.empty()) check_inside(tensor, *tensor.dtype, folder);
      for (const detail::StoredArray& piece : tensor.pieces)
        check_inside(piece, *tensor.dtype, folder);
    }
  }
  detail::ProgressLine quiet(nullptr, {});
  if (!catalog.manifest) return;
  detail::find_damage(folder, *catalog.manifest, quiet);
  detail::read_settings(folder, *catalog.manifest);
}

/// A mutated file of settings would fail its checksum, so the parser gets every JSON file directly.
void parse_all_as_settings(const fs::path& folder) {
  for (const std::string& name : detail::list_folder(folder)) {
    try {
      if (!name.ends_with(".json")) continue;
      const detail::File file(folder / name);
      detail::parse_settings(file, file.read_text(0, file.size()));
    } catch (const meshard::Error&) {  // NOLINT(bugprone-empty-catch): any other is a find.
    }
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const fs::path folder = fs::temp_directory_path() / fmt::format("meshard-fuzz-{}", getpid());
  unpack({reinterpret_cast<const char*>(data), size}, folder);
  try {
    mend_checksums(folder);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the reader gets it as it is.
  }
  try {
    read_all(folder);
  } catch (const meshard::Error&) {  // NOLINT(bugprone-empty-catch): any other exception is a find.
  }
  parse_all_as_settings(folder);
  fs::remove_all(folder);
  return 0;
}
