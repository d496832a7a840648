#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "fsdp/shards.hpp"

namespace meshard::detail {

/// Measures and clips gradients on their device: its own model's, and those of any others that are
/// measured with it. Each norm is also sent to the host, which waits for it only if it is asked
/// for.
class Clipper {
 public:
  /// Collective.
  Clipper(Shards& shards, const Mesh& mesh);

  /// After a parameter was frozen or unfrozen.
  void list_pieces();

  // A clip is these calls in order, with `measure` and `clip` for each model.
  void begin(Norm kind);
  void measure(const Clipper& model);
  /// Returns the norm's number.
  std::uint64_t combine(GroupState& group, double max_norm);
  void clip(const Clipper& model, double max_norm);

  [[nodiscard]] double norm(std::uint64_t number) const;
  [[nodiscard]] std::size_t memory() const { return bytes_in(workspace_); }

 private:
  static constexpr std::uint64_t kKeptNorms = 64;

  struct Result {
    Norm kind = Norm::two;
    std::shared_ptr<DeviceEvent> arrived;
  };

  [[nodiscard]] View total() const { return workspace_->view().slice(0, 1); }

  Shards& shards_;
  /// By parameter: whether this rank is the first of those that keep its piece.
  std::vector<bool> counts_here_;
  std::vector<View> pieces_;
  std::vector<View> counted_pieces_;
  std::shared_ptr<Allocation> workspace_;
  Norm kind_ = Norm::two;
  /// A ring of what was measured, on the host.
  std::shared_ptr<Allocation> measures_;
  std::vector<Result> results_;
  std::uint64_t measured_ = 0;
};

}  // namespace meshard::detail
