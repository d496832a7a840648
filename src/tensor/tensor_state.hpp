#pragma once

#include <array>
#include <memory>
#include <vector>

#include "comm/api/mesh_state.hpp"
#include "core/access.hpp"
#include "kernels/box_copy.hpp"
#include "layout/distribution.hpp"
#include "meshard/dist_tensor.hpp"
#include "tensor/patch.hpp"

namespace meshard::detail {

class Halo;

/// A distributed tensor behind its public handle. Making one is local.
struct TensorState {
  /// It has no memory yet.
  TensorState(const Mesh& on, const Shape& shape, const Layout& layout, DType dtype, Device device,
              const Ghosts& given_ghosts = {});

  [[nodiscard]] Environment& environment() const { return *Access::state(mesh).environment; }
  [[nodiscard]] int rank() const { return environment().topology().rank; }

  /// Throws once the context has ended, which takes a tensor's own storage with it.
  [[nodiscard]] View view() const {
    environment().check_running();
    return lender ? lender() : memory;
  }

  [[nodiscard]] Patch patch() const {
    return {environment(),
            distribution.shape(),
            box,
            strides,
            view(),
            count,
            count > 0 && distribution.takes_values(rank())};
  }

  void check_writable() const {
    if (!read_only_because.empty()) fail(ErrorCode::misuse, "{}", read_only_because);
  }

  /// Refuses memory that cannot hold this rank's part, whose shape the caller has checked.
  void lay_on(const LocalArray& array);

  /// Of a box that lies inside this rank's.
  [[nodiscard]] kernels::Placing placing_of(const Box& part) const;

  /// A line for each fact that the ranks must agree on.
  [[nodiscard]] std::string describe() const;

  /// One line on what a plan for this tensor depends on.
  [[nodiscard]] std::string describe_form() const;

  Mesh mesh;
  Distribution distribution;
  Box box;
  std::size_t count;  ///< Of the box, but 0 for a scalar on a rank that is not in the mesh.
  std::vector<std::int64_t> strides;
  View memory;
  Ghosts ghosts;  ///< Resolved.
  /// The memory from the first ghost cell on, and the elements of it before `memory`.
  View padded;
  std::int64_t ghosts_before = 0;
  std::uint64_t print;  ///< A hash of the description.
  std::shared_ptr<Allocation> owned;
  /// For memory that is another's, and moves or ends. It throws while there is none.
  std::function<View()> lender;
  std::string read_only_because;

  // What the tensor's collective calls keep for the next.
  mutable std::shared_ptr<Communicator> participants;
  mutable std::shared_ptr<Halo> halo;
  mutable std::array<std::shared_ptr<Allocation>, 2> sum_workspace;
};

}  // namespace meshard::detail
