#pragma once

#include <memory>
#include <set>
#include <vector>

#include "comm/api/communicator.hpp"
#include "fsdp/plan.hpp"
#include "kernels/launch.hpp"
#include "meshard/mesh.hpp"

namespace meshard::detail {

/// What a built model's parts have in common: the plan, the groups and this rank's shards.
struct Shards {
  struct Bucket {
    Communicator* replicas = nullptr;  ///< The group along the sum axes, if there are any.
    std::shared_ptr<Allocation> values;
    std::shared_ptr<Allocation> grads;
  };

  /// Collective over `all`, the group of the whole mesh.
  Shards(const ModelSpec& model, const Mesh& mesh, Communicator& all, DeviceStream& passes);

  /// Collective. Allocates the gradients that the plan has, and this lacks.
  void provide_grads();

  [[nodiscard]] Communicator& group_of(int unit) const {
    return *shard_groups[plan.units[unit].shard_group];
  }
  [[nodiscard]] const std::string& label(int unit) const { return spec.units()[unit].label; }

  [[nodiscard]] Plan::Piece piece(int param) const;
  [[nodiscard]] View value(int param) const;
  [[nodiscard]] View grad(int param) const;

  /// For memory that lies with the shards. If they are offloaded, the GPU can copy it quickly.
  [[nodiscard]] std::shared_ptr<Allocation> allocate_with_shards(std::size_t count,
                                                                 DType dtype) const {
    return spec.offloads() ? device.allocate_pinned(count, dtype) : device.allocate(count, dtype);
  }

  /// This rank's part of a parameter, in a buffer of its whole bucket.
  [[nodiscard]] View part_in(View flat, int param) const {
    return flat.slice(plan.params[param].offset, spec.params()[param].count);
  }

  const ModelSpec& spec;
  Plan plan;
  Communicator& everyone;
  AnyDevice& device;
  /// The stream of the application's passes.
  DeviceStream& compute;
  const kernels::Launcher& kernels;
  /// The same three for the shards, their gradients and the optimizers. They are the host's if the
  /// model is offloaded.
  AnyDevice& shard_device;
  DeviceStream& shard_stream;
  const kernels::Launcher& shard_kernels;
  std::vector<Communicator*> shard_groups;
  std::vector<Bucket> buckets;
  /// By parameter: whether this rank is the first of those that keep its piece.
  std::vector<bool> is_first_copy;
  /// All of those groups, each once.
  std::set<Communicator*> groups;
  /// The application's latest call, for which collectives are made.
  Caller caller{};
};

inline std::size_t bytes_in(const std::shared_ptr<Allocation>& memory) {
  return memory ? memory->view().bytes() : 0;
}

/// `count` elements from `offset` bytes on.
inline View typed_view(const Allocation& bytes, std::size_t offset, std::size_t count,
                       DType dtype) {
  const View slice = bytes.view().slice(offset, count * size_of(dtype));
  return {slice.data(), count, dtype, slice.device()};
}

}  // namespace meshard::detail
