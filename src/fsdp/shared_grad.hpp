#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "fsdp/shards.hpp"

namespace meshard::detail {

/// Adds up the gradient of a weight that several models each hold, as the first and the last stage
/// of a pipeline hold a tied embedding. Each rank trades only the runs of its own pieces, with the
/// ranks of the other stages that keep those runs.
class SharedGrad {
 public:
  struct Member {
    Shards* shards;
    const Mesh* mesh;
  };

  /// One of this rank's models that has the weight.
  struct Holder {
    [[nodiscard]] View grad() const { return shards->grad(param); }

    std::size_t model = 0;  ///< Its index among the members.
    Shards* shards = nullptr;
    int param = 0;
    std::shared_ptr<Allocation> received{};
    /// This rank's piece of each stage's gradient. That of the own stage is left empty, because a
    /// frozen weight has no gradient yet.
    std::vector<View> terms{};
    std::size_t own_term = 0;
  };

  /// Collective over `across`, and blocking. Takes this rank's models, which share a stream. A rank
  /// that has no parameter of that name only takes part in this.
  SharedGrad(std::span<const Member> models, Communicator& across, const std::string& name);

  [[nodiscard]] const std::vector<Holder>& holders() const { return holders_; }

  /// Enqueues the sum. All stages add in one order, so they get the same bits.
  void run(Caller caller) const;

 private:
  /// Either half may be empty.
  struct Trade {
    std::size_t sender = 0;  ///< Among the holders.
    std::size_t offset = 0;
    std::size_t count = 0;
    int to = kNobody;
    View received{};
    int from = kNobody;
  };

  void carry_out(const Trade& trade, Caller caller) const;

  Communicator& across_;
  std::vector<Holder> holders_;
  std::vector<Trade> trades_;
};

}  // namespace meshard::detail
