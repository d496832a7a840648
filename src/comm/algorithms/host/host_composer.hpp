#pragma once

#include <functional>
#include <vector>

#include "comm/algorithms/composer.hpp"

namespace meshard::detail {

/// The Composer of the host. Using it needs the HostBackend's lock.
class HostComposer final : public Composer {
 public:
  using Step = std::function<Coroutine(const Call&)>;

  HostComposer(const Members& members, std::size_t chunk_bytes, Step run_part, Step compare);

 protected:
  Coroutine run_part(const Call& part) override { return run_part_(part); }
  Coroutine compare(const Call& call) override { return compare_(call); }
  [[nodiscard]] std::size_t longest_row(std::size_t rows) const override;
  [[nodiscard]] std::size_t most_gathered() const override { return chunk_bytes_; }
  View scratch(std::size_t count, DType dtype) override;
  void reduce(const Terms& terms) override;
  void scan_rows(View all, std::size_t rows, Op op) override;
  void fill_identity(View output, Op op) override;

 private:
  std::size_t chunk_bytes_;
  bool spans_nodes_;
  Step run_part_;
  Step compare_;
  std::vector<std::byte> memory_;  ///< It grows to the most that a call has needed.
  std::vector<const void*> terms_;
};

}  // namespace meshard::detail
