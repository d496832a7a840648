#include "checkpoint/files/verify.hpp"

#include <functional>
#include <set>

#include "checkpoint/files/blocks.hpp"
#include "meshard/error.hpp"

namespace meshard::detail {
namespace {

/// Reads every `stride`-th block of a file from `first` on, and calls done(block) after each.
void check_blocks(const std::filesystem::path& folder, const Manifest& manifest,
                  const std::string& name, std::size_t first, std::size_t stride,
                  const std::function<void(const Block&)>& done) {
  const Manifest::Listed& listed = manifest.files.at(name);
  BlockMap blocks(manifest.block_bytes);
  blocks.add_file(name, listed.bytes);
  std::vector<std::byte> buffer;
  BlockReader reader;
  for (std::size_t number = first; number < blocks.count(); number += stride) {
    const Block block = blocks.block(number);
    buffer.resize(block.bytes);
    const std::span<std::byte> segment = buffer;
    reader.read(folder / name, block, {&segment, 1}, listed.checksums[number]);
    done(block);
  }
}

}  // namespace

void check_assigned_blocks(const std::filesystem::path& folder, int process, int processes) {
  const Manifest manifest = read_manifest(folder);
  // The turn goes on from file to file, or the first processes would get all short files.
  std::size_t first = process;
  for (const auto& [name, listed] : manifest.files) {
    if (listed.header_bytes == 0 && name != kSettingsName) continue;
    check_blocks(folder, manifest, name, first, processes, [](const Block& /*block*/) {});
    first = (first + processes - (listed.checksums.size() % processes)) % processes;
  }
}

std::vector<std::string> find_damage_without_checksums(const Catalog& catalog) {
  namespace fs = std::filesystem;
  std::set<std::string> faults;
  if (catalog.folder.empty()) return {};
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(
           catalog.folder, fs::directory_options::skip_permission_denied)) {
    const std::string name = entry.path().lexically_relative(catalog.folder);
    if (!name.ends_with(".safetensors") ||
        (catalog.manifest && catalog.manifest->files.contains(name)))
      continue;
    try {
      read_header(entry.path());
    } catch (const Error& error) {
      faults.emplace(error.what());
    }
  }
  return {faults.begin(), faults.end()};
}

std::vector<std::string> find_damage(const std::filesystem::path& folder, const Manifest& manifest,
                                     ProgressLine& progress) {
  std::uint64_t all = 0;
  for (const auto& [name, listed] : manifest.files) all += listed.bytes;
  std::vector<std::string> faults;
  std::uint64_t before = 0;
  for (const auto& [name, listed] : manifest.files) {
    try {
      check_size(folder, manifest, name);
      check_blocks(folder, manifest, name, 0, 1, [&](const Block& block) {
        progress.show(before + block.begin + block.bytes, all);
      });
    } catch (const Error& error) {
      faults.emplace_back(error.what());
    }
    before += listed.bytes;
  }
  try {
    check_unshadowed(folder, manifest);
  } catch (const Error& error) {
    faults.emplace_back(error.what());
  }
  return faults;
}

}  // namespace meshard::detail
