#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/descriptors/members.hpp"
#include "device/cuda/cuda_device.hpp"

namespace meshard::detail {

/// Where this rank's GPU sees the same view of each member of its node. That of the member with
/// index i starts at `first + i * pitch`. This rank's own place is not mapped.
struct PeerViews {
  std::byte* first = nullptr;
  std::size_t pitch = 0;  ///< In bytes.
};

/// Maps the GPU buffers of a group's members into the other members of their nodes. Changes need
/// the set-up lock. They also take the device's launch lock, under which other threads look buffers
/// up.
class PeerMemory {
 public:
  /// Either all members have a mapping, or all have the same `problem`.
  struct Outcome {
    /// The peers' buffers stay mapped while this lives.
    std::shared_ptr<void> mapping;
    std::string problem;
  };

  PeerMemory(CudaDevice& device, const Members& members) : device_(device), members_(members) {}

  /// Collective. `buffer` is a whole allocation from ncclMemAlloc, of one size on all members.
  [[nodiscard]] Outcome map(Bootstrap& setup, View buffer);

  /// Whether the view lies in a mapped buffer, which it must for `at`.
  [[nodiscard]] bool holds(ConstView view) const { return find(view).has_value(); }
  [[nodiscard]] PeerViews at(ConstView view) const;

 private:
  struct Mapped {
    ConstView own;
    PeerViews peers;
    std::weak_ptr<void> mapping;
  };

  [[nodiscard]] std::optional<PeerViews> find(ConstView view) const;

  CudaDevice& device_;
  const Members& members_;
  std::vector<Mapped> mapped_;
};

}  // namespace meshard::detail
