#include "checkpoint/files/draft.hpp"

#include <array>

#include "core/fail.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kReceipt = ".receipt-";

using ReceiptLine = std::array<std::uint64_t, 2>;  // A block's number, and its checksum.

}  // namespace

void Draft::open(const std::filesystem::path& path, const Log& log) {
  staging = replacement.emplace(path, log).staging();
  for (const std::string& name : plan.blocks.names()) {
    // Writers that extend one file would contend for its size.
    OpenFile file(staging / name, OpenFile::Mode::create);
    file.resize(plan.manifest.files.at(name).bytes);
    file.close();
  }
}

void Draft::commit(std::span<const std::uint64_t> checksums) {
  if (!replacement) return;
  for (const std::string& name : list_folder(staging)) {
    if (name.starts_with(kReceipt)) remove_entry(staging / name);
  }
  for (const auto& [name, bytes] : plan.small_files) write_file(staging / name, bytes);
  write_file(staging / kManifestName, plan.manifest_text(checksums));
  replacement->commit();
  if (after_commit) after_commit();
}

void Draft::discard() const noexcept {
  if (replacement) replacement->discard();
}

void Draft::leave_receipt(int rank, std::span<const std::uint64_t> checksums) const {
  std::vector<ReceiptLine> lines;
  for (std::size_t block = 0; block < checksums.size(); ++block) {
    if (checksums[block] != 0) lines.push_back({block, checksums[block]});
  }
  const std::string path = staging / fmt::format("{}{}", kReceipt, rank);
  write_file(path + ".part",
             {reinterpret_cast<const char*>(lines.data()), lines.size() * sizeof(ReceiptLine)});
  move_entry(path + ".part", path);
}

bool Draft::read_receipt(int rank, std::span<std::uint64_t> checksums) const {
  const std::filesystem::path path = staging / fmt::format("{}{}", kReceipt, rank);
  if (!is_listed(path)) return false;
  const File file(path);
  std::vector<ReceiptLine> lines(file.size() / sizeof(ReceiptLine));
  file.read(0, std::as_writable_bytes(std::span(lines)));
  for (const auto& [block, checksum] : lines) {
    if (block >= checksums.size()) fail(ErrorCode::bad_file, "{} is damaged", file.name());
    checksums[block] = checksum;
  }
  return true;
}

}  // namespace meshard::detail
