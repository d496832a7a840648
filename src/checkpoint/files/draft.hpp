#pragma once

#include <functional>
#include <optional>

#include "checkpoint/files/file_plan.hpp"
#include "checkpoint/files/folder.hpp"

namespace meshard::detail {

/// A checkpoint in the making. Only the rank that opened it commits or discards it.
struct Draft {
  /// Makes the staging folder, and the tensors' files at their full sizes.
  void open(const std::filesystem::path& path, const Log& log);

  /// Once all blocks are synced. Takes a checksum for each.
  void commit(std::span<const std::uint64_t> checksums);
  void discard() const noexcept;

  // How ranks that may not call MPI tell the committing one of their blocks.

  /// Takes a checksum for each block, of which those of other ranks are 0.
  void leave_receipt(int rank, std::span<const std::uint64_t> checksums) const;
  /// Fills in that rank's checksums, and says whether its receipt was there.
  [[nodiscard]] bool read_receipt(int rank, std::span<std::uint64_t> checksums) const;

  FilePlan plan;
  std::filesystem::path staging{};
  std::optional<Replacement> replacement{};
  std::function<void()> after_commit{};
};

}  // namespace meshard::detail
