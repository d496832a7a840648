#pragma once

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <span>
#include <vector>

#include "meshard/dist_tensor.hpp"

namespace meshard {

namespace detail {
class Halo;
}  // namespace detail

/// One tensor, or several in a vector, an array or braces.
class Fields : public std::span<const DistTensor> {
 public:
  using span::span;
  Fields(const DistTensor& field) : span(&field, 1) {}
  Fields(std::initializer_list<DistTensor> fields) : span(fields.begin(), fields.size()) {}
};

/// The plan for exchanging the ghost cells of some tensors, in one message for each neighbor. They
/// lie on one mesh and device, and may differ in all else. Copies name the same plan, which one
/// thread at a time may use.
///
/// All ranks of the mesh make its calls in one order, but each waits only for its neighbors. Its
/// messages never meet those of other plans or groups. On GPUs it counts as a collective for the
/// order among calls.
class MESHARD_API HaloExchange {
 public:
  HaloExchange() = default;
  explicit operator bool() const noexcept { return state_ != nullptr; }

  /// Collective and blocking. It allocates all that a run needs, and keeps no tensor.
  explicit HaloExchange(Fields fields);

  // A run takes these tensors, or any that match them in order, layout, dtype, strides and ghost
  // cells. With a stream it is enqueued, behind the plan's last run. It allocates nothing, but for
  // a host stream's queue at its first use, or if more than four runs or halves are pending at
  // once.

  /// Gives each ghost cell the value of the element that it stands for.
  void fill(Fields fields, const CallOptions& options = {},
            Caller caller = Caller::current()) const;

  /// The reverse: adds each ghost cell to that element, in a fixed order. The ghost cells keep
  /// their values.
  void add(Fields fields, const CallOptions& options = {}, Caller caller = Caller::current()) const;

  /// The first halves of those two. They read all that they send, and wait for no other rank. Until
  /// `finish`, the program may use every cell but those that the run writes: the ghost cells of a
  /// fill, or the elements that they stand for in an add. It may add to those elements itself.
  /// Other ranks may make the whole call instead.
  void begin_fill(Fields fields, const CallOptions& options = {},
                  Caller caller = Caller::current()) const;
  void begin_add(Fields fields, const CallOptions& options = {},
                 Caller caller = Caller::current()) const;

  /// The second half, which writes what the neighbors have sent. The plan keeps the tensors from
  /// the first half until this one.
  void finish(const CallOptions& options = {}, Caller caller = Caller::current()) const;

  /// The other context ranks that this one exchanges cells with, in ascending order.
  [[nodiscard]] const std::vector<int>& neighbors() const;

  /// The cells that this rank sends to them in a fill.
  [[nodiscard]] std::size_t bytes_sent() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::Halo> state_;
};

}  // namespace meshard
