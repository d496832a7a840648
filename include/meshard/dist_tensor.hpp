#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <vector>

#include "meshard/fill.hpp"
#include "meshard/ghosts.hpp"
#include "meshard/layout.hpp"
#include "meshard/mesh.hpp"
#include "meshard/shape.hpp"
#include "meshard/view.hpp"

namespace meshard {

namespace detail {
struct TensorState;
}  // namespace detail

/// The part of a tensor that a context rank holds. Local, for any rank. An empty part has a size
/// of 0, and so has each dimension on a rank that is not in the mesh.
[[nodiscard]] MESHARD_API Box box_of(const Mesh& mesh, const Shape& shape, const Layout& layout,
                                     int rank);

/// The application's memory for one rank's part of a tensor.
struct LocalArray {
  View data;
  Shape shape;  ///< Of the part, without ghost cells.

  /// The elements from one index to the next, in each dimension. By default the part is dense and
  /// row-major. Any order of the dimensions works, and the last one is fastest with a stride of 1.
  std::vector<std::int64_t> strides{};

  std::int64_t first = 0;  ///< The element of `data` at which the part begins.

  /// With these, `first` is where the ghost cells begin, and by default the part with its ghost
  /// cells is dense.
  Ghosts ghosts{};
};

struct TensorOptions {
  std::optional<Device> device{};  ///< By default the context's.
  Ghosts ghosts{};
};

/// The result of a Statistic.
struct StatisticValue {
  double value = 0;
  double imaginary = 0;  ///< Of a complex result.
  /// Of a min, a max or a max norm: the index of the first such element, in row-major order.
  std::vector<std::int64_t> place{};
};

struct TargetOptions {
  std::optional<DType> dtype{};  ///< By default the source's.
  Mesh mesh{};                   ///< By default the source's.
};

/// A tensor of up to 8 dimensions, spread over a mesh. Copies name the same tensor.
///
/// Its collective calls are made by all ranks of the mesh, in one order and with the same
/// arguments. Other ranks may make them too: they hold nothing, and take no part. An argument that
/// one rank refuses is an error on all. Calls block; on a GPU they run on CUDA's legacy default
/// stream. Ranks and roots are those of the context.
class MESHARD_API DistTensor {
 public:
  DistTensor() = default;
  explicit operator bool() const noexcept { return state_ != nullptr; }

  /// Collective. Zeroed storage of its own, as from Group::allocate.
  DistTensor(const Mesh& mesh, const Shape& shape, DType dtype, const Layout& layout = {},
             const TensorOptions& options = {});

  /// Collective. The memory must outlive the tensor's use, and gives its dtype and device;
  /// an empty view takes those of the others.
  /// Nothing between the part's elements and its ghost cells is ever read or written.
  [[nodiscard]] static DistTensor wrap(const Mesh& mesh, const Shape& shape, const Layout& layout,
                                       const LocalArray& memory);

  [[nodiscard]] const Mesh& mesh() const;
  [[nodiscard]] const Shape& shape() const;
  [[nodiscard]] const Layout& layout() const;
  [[nodiscard]] DType dtype() const;
  [[nodiscard]] Device device() const;

  /// This rank's part, and any rank's. Both are local.
  [[nodiscard]] const Box& box() const;
  [[nodiscard]] Box box_of(int rank) const;

  /// Local. The rank that holds an element, in this rank's replica. In a periodic dimension any
  /// index counts; outside another the result is kNobody.
  [[nodiscard]] int owner_of(Index index) const;
  [[nodiscard]] int owner_of(std::initializer_list<std::int64_t> index) const {
    return owner_of(Index(index.begin(), index.size()));
  }

  /// With an entry for each dimension in both lists.
  [[nodiscard]] const Ghosts& ghosts() const;

  /// The part's elements, dense and row-major. Throws for memory that is not, as with ghost cells.
  [[nodiscard]] View local() const&;

  /// The memory from the part's first element on, and the part's strides in it. A tensor's own
  /// storage, without ghost cells, is padded at its end with zeros, to one length on all ranks.
  [[nodiscard]] View storage() const&;
  [[nodiscard]] const std::vector<std::int64_t>& strides() const;

  /// The memory from the first ghost cell on, with the same strides.
  [[nodiscard]] View storage_with_ghosts() const&;

  /// The part and its ghost cells as an array, on the tensor's device. Throws unless T is the dtype
  /// and the tensor has so many dimensions.
  template <Element T, std::size_t Dims>
  [[nodiscard]] Cells<T, Dims> cells() const& {
    Cells<T, Dims> cells{static_cast<T*>(checked_start(kDTypeOf<T>, Dims)), {}, {}, {}};
    for (std::size_t dim = 0; dim < Dims; ++dim) {
      cells.begin[dim] = box().offset[dim];
      cells.end[dim] = box().offset[dim] + box().shape[dim];
      cells.stride[dim] = strides()[dim];
    }
    return cells;
  }

  // A temporary's memory may be back in the pool before it is used.
  void local() const&& = delete;
  void storage() const&& = delete;
  void storage_with_ghosts() const&& = delete;
  template <Element T, std::size_t Dims>
  void cells() const&& = delete;

  /// Local. Sets each element to `value_at(Index)`, which runs on the host. A float is rounded to a
  /// float or complex dtype; an integer also wraps into an integer dtype. On a GPU, a part that is
  /// not dense passes through new memory, so the call waits for all pending work there.
  template <class Function>
  void fill(Function value_at) const {
    fill_rows(detail::RowFiller::of(value_at));
  }

  /// Local. Random floats, or parts of complex numbers, whose bits depend only on the arguments,
  /// the dtype and the element's place in the whole tensor. Give each tensor a seed of its own.
  void fill_uniform(Seed seed, double low, double high) const;  ///< Below `high`.
  void fill_uniform(Seed seed) const { fill_uniform(seed, 0, 1); }
  void fill_normal(Seed seed, double mean, double deviation) const;
  void fill_normal(Seed seed) const { fill_normal(seed, 0, 1); }

  /// Collective. `whole` is the whole tensor, row-major, on the host or on the tensor's device, and
  /// may have another float dtype. Only the root's counts, but for all_gather.
  void scatter(ConstView whole, int context_root, Caller caller = Caller::current()) const;
  void gather(View whole, int context_root, Caller caller = Caller::current()) const;
  void all_gather(View whole, Caller caller = Caller::current()) const;

  /// Collective over both meshes. A new tensor with this one's value.
  [[nodiscard]] DistTensor redistribute(const Layout& layout, const TargetOptions& options = {},
                                        Caller caller = Caller::current()) const;

  /// The same into this tensor. To do it often, or on a stream, keep a Redistribution.
  void copy_from(const DistTensor& source, Caller caller = Caller::current()) const;

  /// Collective, but a rank waits only for its neighbors. As HaloExchange::fill and
  /// HaloExchange::add, with a plan that the first call makes and the tensor keeps.
  void fill_ghosts(Caller caller = Caller::current()) const;
  void add_ghosts(Caller caller = Caller::current()) const;

  /// Collective. These are exact until one final rounding to f64, so they have the same bits on any
  /// mesh and device. They leave out ghost cells. A rank that is not in the mesh gets NaN.
  /// `evaluate` computes several with one collective, and takes complex numbers.
  [[nodiscard]] double sum(Caller caller = Caller::current()) const;
  [[nodiscard]] double mean(Caller caller = Caller::current()) const;
  [[nodiscard]] double dot(const DistTensor& other, Caller caller = Caller::current()) const;
  [[nodiscard]] double norm(Norm kind = Norm::two, Caller caller = Caller::current()) const;

  /// Collective. NaN counts as the least and as the largest, and -0 lies below +0.
  [[nodiscard]] StatisticValue min(Caller caller = Caller::current()) const;
  [[nodiscard]] StatisticValue max(Caller caller = Caller::current()) const;

 private:
  friend struct detail::Access;
  [[nodiscard]] void* checked_start(DType dtype, std::size_t dims) const;
  void fill_rows(const detail::RowFiller& filler) const;

  std::shared_ptr<const detail::TensorState> state_;
};

}  // namespace meshard
