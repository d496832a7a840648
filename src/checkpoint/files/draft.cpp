#include "checkpoint/files/draft.hpp"

#include <array>

#include "core/fail.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kReceipt = ".receipt-";
constexpr std::string_view kFailureMark = ".receipt-failed";

using ReceiptLine = std::array<std::uint64_t, 2>;  // A result's index, and its value.

}  // namespace

void Draft::open(const std::filesystem::path& path, const Log& log) {
  staging = replacement.emplace(path, log).staging();
  for (const std::string& folder : subfolders_of(plan.manifest)) make_folder(staging / folder);
  for (const std::string& name : plan.blocks.names()) {
    // Writers that extend one file would contend for its size.
    OpenFile file(staging / name, OpenFile::Mode::create);
    file.resize(plan.manifest.files.at(name).bytes);
    file.close();
  }
}

void Draft::write(BlockWriter& writer, const Block& block, Segments segments,
                  std::span<std::uint64_t> results,
                  const std::function<void(std::size_t)>& between_writes) const {
  const auto inspect = [&](std::uint64_t offset, std::span<const std::byte> bytes) {
    plan.flag_not_finite(block.file, offset, bytes, results);
    if (between_writes) between_writes(bytes.size());
  };
  results[block.number] = writer.write(plan.blocks.names()[block.file], block, segments, inspect);
}

void Draft::commit(std::span<const std::uint64_t> results) {
  if (!replacement) return;
  for (const std::string& name : list_folder(staging)) {
    if (name.starts_with(kReceipt)) remove_entry(staging / name);
  }
  for (const auto& [name, bytes] : plan.small_files) write_file(staging / name, bytes);
  for (const std::string& folder : subfolders_of(plan.manifest)) sync_folder(staging / folder);
  const Manifest manifest = plan.finished_manifest(results);
  if (const std::string* name = manifest.first_diverged())
    replacement->protect_finite_weights(*name);
  write_file(staging / kManifestName, to_text(manifest));
  if (before_commit) before_commit(staging);
  replacement->commit();
  if (after_commit) after_commit();
}

void Draft::discard() const noexcept {
  if (replacement) replacement->discard();
}

void Draft::leave_receipt(int rank, std::span<const std::uint64_t> results) const {
  std::vector<ReceiptLine> lines;
  for (std::size_t index = 0; index < results.size(); ++index) {
    if (results[index] != 0) lines.push_back({index, results[index]});
  }
  const std::string path = staging / fmt::format("{}{}", kReceipt, rank);
  write_file(path + ".part",
             {reinterpret_cast<const char*>(lines.data()), lines.size() * sizeof(ReceiptLine)});
  move_entry(path + ".part", path);
}

void Draft::mark_failed() const noexcept {
  try {
    OpenFile(staging / kFailureMark, OpenFile::Mode::create).close();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the other ranks then wait until their deadline.
  }
}

bool Draft::is_marked_failed() const { return is_listed(staging / kFailureMark); }

bool Draft::read_receipt(int rank, std::span<std::uint64_t> results) const {
  const std::filesystem::path path = staging / fmt::format("{}{}", kReceipt, rank);
  if (!is_listed(path)) return false;
  const File file(path);
  std::vector<ReceiptLine> lines(file.size() / sizeof(ReceiptLine));
  file.read(0, std::as_writable_bytes(std::span(lines)));
  for (const auto& [index, value] : lines) {
    if (index >= results.size()) fail(ErrorCode::bad_file, "{} is damaged", file.name());
    results[index] = value;
  }
  return true;
}

}  // namespace meshard::detail
