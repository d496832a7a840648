#include "checkpoint/shared_catalog.hpp"

#include <sys/stat.h>

#include <set>

#include "comm/api/communicator.hpp"
#include "core/bytes.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kCheckingACheckpoint = "checking a checkpoint";

void write_array(ByteWriter& out, const StoredArray& array) {
  out.text(array.file).numbers(array.shape).put(array.begin).numbers(array.corner);
  out.put(array.is_column_major).put(array.is_big_endian);
}

StoredArray read_array(ByteReader& in) {
  StoredArray array{in.text(), in.numbers(), static_cast<std::uint64_t>(in.number()), in.numbers()};
  in.get(array.is_column_major);
  in.get(array.is_big_endian);
  return array;
}

void write_tensor(ByteWriter& out, const StoredTensor& tensor) {
  write_array(out, tensor);
  out.text(tensor.dtype_name).number(tensor.dtype ? static_cast<int>(*tensor.dtype) : -1);
  out.put(tensor.bytes).numbers(tensor.rank_sizes).put(tensor.by_meshard).put(tensor.is_alias);
  out.put(tensor.is_nameless).number(std::ssize(tensor.pieces));
  for (const StoredArray& piece : tensor.pieces) write_array(out, piece);
}

StoredTensor read_tensor(ByteReader& in) {
  StoredTensor tensor{read_array(in), in.text(), std::nullopt};
  if (const std::int64_t dtype = in.number(); dtype >= 0) tensor.dtype = static_cast<DType>(dtype);
  in.get(tensor.bytes);
  tensor.rank_sizes = in.numbers();
  in.get(tensor.by_meshard);
  in.get(tensor.is_alias);
  in.get(tensor.is_nameless);
  tensor.pieces.resize(in.number());
  for (StoredArray& piece : tensor.pieces) piece = read_array(in);
  return tensor;
}

std::string encode_catalog(const Catalog& catalog) {
  ByteWriter out;
  out.text(catalog.folder.native()).number(std::ssize(catalog.sections));
  for (const auto& [section, tensors] : catalog.sections) {
    out.text(section).number(std::ssize(tensors));
    for (const auto& [name, tensor] : tensors) write_tensor(out.text(name), tensor);
  }
  if (!catalog.manifest) return std::move(out.bytes);
  out.put(catalog.manifest->block_bytes).put(catalog.manifest->checksum);
  for (const auto& [name, listed] : catalog.manifest->files) {
    out.text(name).put(listed.bytes).number(std::ssize(listed.checksums));
    for (const std::uint64_t checksum : listed.checksums) out.put(checksum);
  }
  return std::move(out.bytes);
}

Catalog decode_catalog(std::string_view bytes) {
  ByteReader in(bytes);
  Catalog catalog{.folder = in.text(), .manifest = {}, .sections = {}};
  for (std::int64_t sections = in.number(); sections > 0; --sections) {
    StoredTensors& tensors = catalog.sections[in.text()];
    for (std::int64_t left = in.number(); left > 0; --left) {
      std::string name = in.text();
      tensors.emplace_hint(tensors.end(), std::move(name), read_tensor(in));
    }
  }
  if (in.at_end()) return catalog;
  Manifest& manifest = catalog.manifest.emplace();
  in.get(manifest.block_bytes);
  in.get(manifest.checksum);
  while (!in.at_end()) {
    Manifest::Listed& listed = manifest.files[in.text()];
    in.get(listed.bytes);
    listed.checksums.resize(in.number());
    for (std::uint64_t& checksum : listed.checksums) in.get(checksum);
  }
  return catalog;
}

Catalog read_for_a_load(const fs::path& path, const std::vector<std::string>& sections) {
  Catalog catalog = read_catalog(path, sections);
  std::error_code ignored;
  if (catalog.manifest && equivalent(catalog.folder, path, ignored))
    check_unshadowed(catalog.folder, *catalog.manifest);
  // The model's files alone are often copied elsewhere. A whole checkpoint has lost something.
  if (lacks_its_manifest(catalog) && sections != std::vector<std::string>{"model"})
    fail(ErrorCode::io, "{} is missing", (catalog.folder / kManifestName).string());
  return catalog;
}

/// Equal for two ranks if they see the same files, and not files of their own under the same names.
std::uint64_t identity_of_files(const Catalog& catalog) {
  ByteWriter out;
  struct stat found{};
  // The checksums vouch for the data, so the inode is left out: some mounts give each client its
  // own.
  if (catalog.manifest) {
    if (stat((catalog.folder / kManifestName).c_str(), &found) != 0) return 0;
    return fingerprint(
        out.put(found.st_size).put(found.st_mtim.tv_sec).put(found.st_mtim.tv_nsec).bytes);
  }
  std::set<std::string> files;
  for (const auto& [section, tensors] : catalog.sections) {
    for (const auto& [name, tensor] : tensors) {
      files.insert(tensor.file);
      for (const StoredArray& piece : tensor.pieces) files.insert(piece.file);
    }
  }
  for (const std::string& file : files) {
    if (stat(file.c_str(), &found) != 0) continue;
    out.put(found.st_ino).put(found.st_size).put(found.st_ctim.tv_sec).put(found.st_ctim.tv_nsec);
  }
  return fingerprint(out.bytes);
}

}  // namespace

Catalog read_catalog_together(const Group& group, const fs::path& path,
                              const std::vector<std::string>& sections) {
  Communicator& ranks = Access::state(group);
  Bootstrap& setup = ranks.bootstrap();
  std::error_code ignored;
  const std::string spelling =
      ByteWriter().text(path.native()).text(fs::absolute(path, ignored).native()).bytes;
  const bool is_first = group.rank() == 0;
  const bool reads = setup.broadcast(kCheckingACheckpoint, spelling, 0) != spelling || is_first;

  Catalog catalog;
  std::string encoded;
  setup.all_or_none(kCheckingACheckpoint, [&] {
    if (reads) catalog = read_for_a_load(path, sections);
    if (is_first && group.size() > 1) encoded = encode_catalog(catalog);
    if (encoded.size() > Bootstrap::kLongestBroadcast)
      refuse("{} lists too many tensors: their description takes over 1 GiB", path.string());
  });
  encoded = setup.broadcast(kCheckingACheckpoint, encoded, 0);
  const std::uint64_t identity =
      setup.broadcast_number(kCheckingACheckpoint, is_first ? identity_of_files(catalog) : 0, 0);
  setup.all_or_none(kCheckingACheckpoint, [&] {
    if (reads) return;
    catalog = decode_catalog(encoded);
    if (identity_of_files(catalog) != identity) catalog = read_for_a_load(path, sections);
  });
  if (is_first && lacks_its_manifest(catalog)) {
    ranks.environment().log().write(LogLevel::warn, "{} has no {}, so its data is not verified",
                                    path.string(), kManifestName);
  }
  return catalog;
}

}  // namespace meshard::detail
