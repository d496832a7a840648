#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "fsdp/joint_norm.hpp"

namespace meshard::detail {

/// Measures and clips gradients on their device: its own model's, and those of any others that are
/// measured with it. Each norm is also sent to the host, which waits for it only if it is asked
/// for.
class Clipper {
 public:
  /// Collective.
  explicit Clipper(Shards& shards);

  /// After a parameter was frozen or unfrozen.
  void list_pieces();

  /// Collective over the group. Measures these models, of which this is the first, and clips them.
  /// `joint` is null only for one model on its own ranks. Returns the norm's number.
  std::uint64_t clip(std::span<const Clipper* const> models, const JointNorm* joint,
                     Communicator& group, Norm kind, double max_norm);

  /// Waits for it, and throws the error of an earlier step that a GPU has skipped.
  [[nodiscard]] double norm(std::uint64_t number) const;
  [[nodiscard]] std::size_t memory() const { return bytes_in(workspace_); }

 private:
  /// So many of the latest norms are kept, and as many again for CUDA graphs.
  static constexpr std::uint64_t kKeptNorms = 64;
  /// Marks the numbers of norms that graphs measure.
  static constexpr std::uint64_t kCaptured = std::uint64_t{1} << 63;

  struct Result {
    Norm kind = Norm::two;
    std::shared_ptr<DeviceEvent> arrived;
    // For a graph's norm.
    std::uint64_t number = 0;
    std::shared_ptr<bool> was_launched;  ///< The graph shares it for as long as it lives.
  };

  [[nodiscard]] std::size_t take_place_for(Capture& capture);
  [[nodiscard]] std::size_t place_of(std::uint64_t number) const;

  [[nodiscard]] View total() const { return workspace_->view().slice(0, 1); }

  void all_reduce(Communicator& group, View values, Op op, double max_norm) const;
  void add_nan_of_copies();
  void measure_squares(std::span<const Clipper* const> models, const JointNorm* joint,
                       Communicator& group, double max_norm);
  void find_culprit(std::span<const Clipper* const> models, const JointNorm& joint,
                    Communicator& group);

  Shards& shards_;
  std::vector<View> pieces_;
  std::vector<int> params_of_pieces_;
  // Lists for one launch. They keep their room, so that a step allocates nothing.
  std::vector<View> counted_;
  std::vector<kernels::InspectedGrad> inspected_;
  std::shared_ptr<Allocation> workspace_;
  std::shared_ptr<Allocation> nan_flag_;
  /// What was measured, on the host: a ring, and then the places of graphs.
  std::shared_ptr<Allocation> measures_;
  std::vector<Result> results_;
  std::uint64_t measured_ = 0;
  std::uint64_t captured_ = 0;
};

}  // namespace meshard::detail
