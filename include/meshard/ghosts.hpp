#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#ifdef __CUDACC__
#define MESHARD_HOST_DEVICE __host__ __device__
#else
#define MESHARD_HOST_DEVICE
#endif

namespace meshard {

/// The ghost cells around each rank's part of a tensor. A list has an entry for each dimension, or
/// one for all.
struct Ghosts {
  /// The cells on each side. It may be more than a neighbor's part, but at most the whole dimension
  /// or 16, whichever is larger. Without it, there are none.
  std::vector<std::int64_t> width{};

  /// Whether the dimension wraps around. If not, ghost cells outside the tensor are left to the
  /// application, for its boundary conditions.
  std::vector<bool> periodic{};

  /// Whether the edges and corners are exchanged too, and not the faces alone.
  bool corners = false;

  friend bool operator==(const Ghosts&, const Ghosts&) = default;
};

/// A rank's part of a tensor and its ghost cells, by their indices in the whole tensor. It owns
/// nothing and checks nothing. A CUDA kernel can take it as an argument.
template <class T, std::size_t Dims>
struct Cells {
  template <class... Indices>
    requires(sizeof...(Indices) == Dims)
  MESHARD_HOST_DEVICE T& operator()(Indices... indices) const {
    std::int64_t offset = 0;
    std::size_t dim = 0;
    ((offset += (static_cast<std::int64_t>(indices) - begin[dim]) * stride[dim], ++dim), ...);
    return first[offset];
  }

  T* first;  ///< The part's first element.
  // NOLINTBEGIN(*-c-arrays): std::array's members are host code.
  std::int64_t begin[Dims];  ///< The part's indices run from here to just before `end`.
  std::int64_t end[Dims];
  std::int64_t stride[Dims];
  // NOLINTEND(*-c-arrays)
};

}  // namespace meshard
