#include "checkpoint/files/verify.hpp"

#include "checkpoint/files/blocks.hpp"
#include "meshard/error.hpp"

namespace meshard::detail {

std::vector<std::string> find_damage(const std::filesystem::path& folder, const Manifest& manifest,
                                     ProgressLine& progress) {
  std::uint64_t all = 0;
  for (const auto& [name, listed] : manifest.files) all += listed.bytes;
  std::vector<std::string> faults;
  std::vector<std::byte> buffer;
  BlockReader reader;
  std::uint64_t before = 0;
  for (const auto& [name, listed] : manifest.files) {
    try {
      check_size(folder, manifest, name);
      BlockMap blocks(manifest.block_bytes);
      blocks.add_file(name, listed.bytes);
      for (std::size_t number = 0; number < blocks.count(); ++number) {
        const Block block = blocks.block(number);
        buffer.resize(block.bytes);
        const std::span<std::byte> segment = buffer;
        reader.read(folder / name, block, {&segment, 1}, listed.checksums[number]);
        progress.show(before + block.begin + block.bytes, all);
      }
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
