#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "fsdp/plan.hpp"
#include "kernels/box_copy.hpp"

namespace meshard::detail {

/// Who owns which matrix in Muon's step, and where the data of its two exchanges lies on one rank.
/// Pure data. Counts are in elements, and ranks go by their position in the mesh.
///
/// A rank's *outbox* holds its pieces, in the order of their owners. An owner's *inbox* holds what
/// it gets from each rank. The results go back through the same places. Replicas have the same
/// pieces, so an owner hears only from its own replica, and sends one slice to all of them.
struct MuonPlan {
  struct Matrix {
    int param = 0;
    std::int64_t index = 0;  ///< In a stack of matrices.
    std::int64_t rows = 0;
    std::int64_t columns = 0;
    int owner = 0;

    [[nodiscard]] std::size_t count() const { return rows * columns; }
    [[nodiscard]] std::size_t gram_size() const { return std::min(rows, columns); }
    /// The multiplications of one iteration.
    [[nodiscard]] double cost() const;
  };

  /// What this rank keeps of one matrix.
  struct Run {
    int param = 0;
    std::size_t in_piece = 0;
    std::size_t in_outbox = 0;
    std::size_t count = 0;
  };

  struct Owned {
    Matrix matrix;
    kernels::BoxTable unpacking{};  ///< From the inbox into the whole matrix.
    kernels::BoxTable packing{};
  };

  /// A buffer's slice for one peer.
  struct Slice {
    std::size_t offset = 0;
    std::size_t count = 0;
  };

  struct Peer {
    Slice in_outbox;
    Slice in_inbox;
    bool is_in_own_replica = false;
  };

  /// For the position in `spec`. The parameters have two or three dimensions.
  MuonPlan(const ModelSpec& spec, const Plan& plan, std::span<const int> params);

  /// Two of the largest matrix that this rank owns, and two of the largest Gram matrix.
  [[nodiscard]] std::size_t work_count() const { return 2 * (largest_matrix + largest_gram); }

  std::vector<Matrix> matrices;
  std::vector<Run> runs;
  std::vector<Owned> owned;
  std::vector<Peer> peers;  ///< By position.
  std::size_t outbox_count = 0;
  std::size_t inbox_count = 0;
  std::size_t largest_matrix = 0;
  std::size_t largest_gram = 0;
};

}  // namespace meshard::detail
