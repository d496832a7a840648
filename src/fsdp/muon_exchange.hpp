#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "fsdp/muon_plan.hpp"
#include "fsdp/shards.hpp"
#include "meshard/muon.hpp"

namespace meshard::detail {

/// The middle of Muon's step: takes the directions in the outbox to their owners, makes them
/// orthogonal there, and brings the results back.
class MuonExchange {
 public:
  /// Collective.
  MuonExchange(const Shards& shards, const Mesh& mesh, std::vector<int> params, DType dtype);

  [[nodiscard]] const std::vector<int>& params() const { return params_; }
  [[nodiscard]] const std::vector<MuonPlan::Run>& runs() const { return plan_.runs; }

  /// It lies with the shards.
  [[nodiscard]] View outbox() const { return outbox_->view(); }

  /// Collective. `options_of` takes a parameter.
  void run(const MatrixMultiplier& multiplier,
           const std::function<const MuonOptions&(int)>& options_of) const;

  [[nodiscard]] std::size_t bytes() const;

 private:
  /// A buffer's slices, by member of the model's group.
  struct Slices {
    std::vector<std::size_t> offsets;
    std::vector<std::size_t> for_all;
    std::vector<std::size_t> for_own_replica;
  };

  void exchange(ConstView input, Counts sent, View output, Counts received) const;
  /// The outbox on the model's device.
  [[nodiscard]] View directions() const;
  void send_to_owners() const;
  void send_back() const;
  void orthogonalize(const MuonPlan::Owned& owned, const MatrixMultiplier& multiplier,
                     const MuonOptions& options) const;

  const Shards& shards_;
  std::vector<int> params_;
  MuonPlan plan_;
  Slices of_outbox_;
  Slices of_inbox_;
  std::shared_ptr<Allocation> outbox_;
  std::shared_ptr<Allocation> outbox_on_gpu_;  ///< If the shards are offloaded.
  std::shared_ptr<Allocation> inbox_;
  std::shared_ptr<Allocation> work_;
  std::shared_ptr<Allocation> norm_;
};

}  // namespace meshard::detail
