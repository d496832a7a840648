#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "meshard/dist_tensor.hpp"

namespace meshard {

namespace detail {
class Mover;
}  // namespace detail

struct RedistributionOptions {
  /// The memory in which a rank packs and unpacks; more data than that moves in rounds. A plan may
  /// pass it by 1 KiB and four elements for each rank. By default it is at most 32 MiB.
  std::optional<std::size_t> scratch_bytes{};

  SumOrder order = SumOrder::automatic;  ///< For partial axes, on GPUs.
};

/// The plan for giving one tensor the value of another, of the same shape and device but any mesh,
/// layout and float dtype. Copies name the same plan, which one thread at a time may use.
///
/// Making it and running it are collective over the ranks of both meshes. A run makes its calls on
/// the meshes' groups or on the world, so keep one order between runs and your own calls there.
class MESHARD_API Redistribution {
 public:
  Redistribution() = default;
  explicit operator bool() const noexcept { return state_ != nullptr; }

  /// Blocks, and allocates all that a run needs. It keeps neither tensor.
  Redistribution(const DistTensor& source, const DistTensor& target,
                 const RedistributionOptions& options = {});

  /// For these tensors, or any that match them in mesh, layout, dtype and strides. They may
  /// interleave in memory but must share no element, except that an all_reduce works in place. With
  /// a stream it is enqueued, behind the plan's last run. It allocates nothing, but a host stream's
  /// queue grows to the most runs that were pending at once. On GPUs, the first run can block while
  /// NCCL connects its peers. Destroying the plan waits for its work on a host stream, unless an
  /// exception is unwinding.
  void run(const DistTensor& source, const DistTensor& target, const CallOptions& options = {},
           Caller caller = Caller::current()) const;

  /// The non-blocking form of `run`. It starts as Group::iall_reduce does, and keeps the plan and
  /// both tensors until it is complete.
  [[nodiscard]] Request irun(const DistTensor& source, const DistTensor& target,
                             const CallOptions& options = {},
                             Caller caller = Caller::current()) const;

  /// TransferKind::local means that a run does not communicate.
  [[nodiscard]] TransferKind kind() const;

  /// What this rank sends to others in a run, and receives from them, if each byte goes straight.
  [[nodiscard]] std::size_t bytes_sent() const;
  [[nodiscard]] std::size_t bytes_received() const;

  [[nodiscard]] std::size_t scratch_bytes() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::Mover> state_;
};

}  // namespace meshard
