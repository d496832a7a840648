#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "fsdp/shards.hpp"

namespace meshard::detail {

/// Measures and clips the gradients on their device. Each norm is also sent to the host, which
/// waits for it only if it is asked for.
class Clipper {
 public:
  explicit Clipper(Shards& shards);

  /// Returns the norm's number.
  std::uint64_t clip(double max_norm);

  [[nodiscard]] double norm(std::uint64_t number) const;

 private:
  Shards& shards_;
  std::shared_ptr<Allocation> pieces_;
  std::shared_ptr<Allocation> workspace_;
  /// A ring of squared norms, and the end of the copy into each.
  std::shared_ptr<Allocation> results_;
  std::vector<std::shared_ptr<DeviceEvent>> arrived_;
  std::uint64_t measured_ = 0;
};

}  // namespace meshard::detail
