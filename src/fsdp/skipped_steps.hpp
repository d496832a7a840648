#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "fsdp/shards.hpp"

namespace meshard::detail {

/// Parameter names, by the id of kernels::Culprits less 1.
using ParamNames = std::shared_ptr<const std::vector<std::string>>;

/// Tells the application of optimizer steps that were skipped because a gradient was not finite.
/// The device counts them, and each step copies that count to the host. It can outlive its model.
class SkippedSteps final : public DeferredCheck {
 public:
  explicit SkippedSteps(const Shards& shards);

  /// Enqueues the copy of the device's kernels::SkipCount, after a step's check.
  void fetch(const Shards& shards, ConstView count);

  void set_joint_names(ParamNames names);

  void check(Clock::time_point until) override;
  [[nodiscard]] bool is_settled() override;

 private:
  /// An event that is older than so many steps finds no error. A later wait does.
  static constexpr std::uint64_t kKeptCounts = 64;

  struct Fetch {
    Clock::time_point enqueued;
    std::shared_ptr<DeviceEvent> arrived;
  };

  [[nodiscard]] View slot_of(std::uint64_t fetch) const;
  [[nodiscard]] kernels::SkipCount read(std::uint64_t fetch) const;

  std::mutex mutex_;  ///< Any thread may wait for the model's stream.
  bool on_gpu_;
  std::vector<std::string> own_names_;
  ParamNames joint_names_;
  std::shared_ptr<Allocation> counts_;  ///< A ring, on the host.
  std::array<Fetch, kKeptCounts> fetches_;
  std::uint64_t fetched_ = 0;
  std::uint64_t checked_ = 0;
  std::int32_t reported_steps_ = 0;
};

}  // namespace meshard::detail
