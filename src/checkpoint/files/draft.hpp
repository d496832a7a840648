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

  /// Writes one of this rank's blocks, and fills in its FilePlan results. Before each piece of it,
  /// `between_writes` is told that piece's size.
  void write(BlockWriter& writer, const Block& block, Segments segments,
             std::span<std::uint64_t> results,
             const std::function<void(std::size_t)>& between_writes = {}) const;

  /// Once all blocks are synced. Takes all ranks' results.
  void commit(std::span<const std::uint64_t> results);
  void discard() const noexcept;

  // How ranks that may not call MPI tell the committing one of their blocks.

  void leave_receipt(int rank, std::span<const std::uint64_t> results) const;
  /// Fills in that rank's results, and says whether its receipt was there.
  [[nodiscard]] bool read_receipt(int rank, std::span<std::uint64_t> results) const;

  /// Tells the ranks that wait for receipts or for the commit that neither will come.
  void mark_failed() const noexcept;
  [[nodiscard]] bool is_marked_failed() const;

  FilePlan plan;
  std::filesystem::path staging{};
  std::optional<Replacement> replacement{};
  std::function<void(const std::filesystem::path& staging)> before_commit{};
  std::function<void()> after_commit{};
};

}  // namespace meshard::detail
