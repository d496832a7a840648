#pragma once

#include <map>
#include <string>
#include <vector>

#include "layout/halo.hpp"
#include "meshard/halo_exchange.hpp"
#include "tensor/tensor_state.hpp"

namespace meshard::detail {

/// What a rank copies in a halo exchange, and where it lies in the messages. Making it is local,
/// and it does not change once it is cut into pieces.
///
/// A message has the boxes of the first field, then those of the second, and so on. On the host
/// each neighbor has tables of its own, with offsets in its message. On a GPU one table serves all,
/// with offsets in a buffer that holds all messages, so that one launch packs for many neighbors.
struct HaloPlan {
  /// By field.
  using Tables = std::vector<kernels::BoxTable>;

  /// Copies between one kind of cells and the messages.
  struct Side {
    Tables pack;
    Tables unpack;
  };

  struct Messages {
    Side owned;
    Side ghosts;
    Tables direct{};  ///< On a node: from the neighbor's fields to the ghost cells.
  };

  /// What a field must match to be run with.
  struct Form {
    explicit Form(const TensorState& field);
    [[nodiscard]] bool fits(const TensorState& field) const;

    std::uint64_t print;
    std::vector<std::int64_t> strides;
    Ghosts ghosts;
    std::string text;
  };

  /// `group` has the ranks of the fields' mesh.
  HaloPlan(Fields fields, const Members& group);

  /// Collective, for the host. Learns how the neighbors on this node keep their fields.
  void find_direct_copies(Fields fields, Communicator& group);

  /// About how many bytes of the cache a run on the host touches in the fields.
  [[nodiscard]] std::size_t footprint() const;
  void cut_into(std::size_t pieces);

  std::vector<Neighbor> neighbors;  ///< With the sizes of a fill.
  std::vector<int> neighbor_ranks;
  std::vector<Messages> messages;
  /// Where this rank is its own neighbor: from its elements to its ghost cells, and back.
  Tables own_fill;
  Tables own_add;
  std::size_t cell_bytes_sent = 0;

 private:
  /// By neighbor's context rank, and by field.
  std::map<int, std::vector<HaloBoxes>> boxes_;
};

}  // namespace meshard::detail
