#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "meshard/dist_tensor.hpp"
#include "meshard/group.hpp"
#include "meshard/shape.hpp"
#include "meshard/view.hpp"

namespace meshard {

namespace detail {
struct Contents;
}  // namespace detail

/// One tensor of up to 8 dimensions, and the part of it that this rank holds.
struct StateEntry {
  std::string name;
  Shape shape;  ///< Of the whole tensor.
  /// May be empty. Where those of several ranks overlap, a save checks that their values are equal.
  std::vector<Box> boxes;
  View data;  ///< The boxes' elements: box after box, each row-major. On any device.
  /// For a single box that is not dense: as in LocalArray, from the start of `data`.
  std::vector<std::int64_t> strides{};
  /// The other names of a tied tensor. It is saved once, and loads from any of them.
  std::vector<std::string> aliases{};
  /// Any number from 0 up that is the same on all ranks of the mesh that holds the tensor. With it,
  /// an error can tell replicas that differ from two stages that use one name.
  int replica = -1;
  /// This rank's boxes repeat those of its mesh's first replica. Replicas::take_first skips them.
  bool is_duplicate = false;
  /// A weight that training changes. A Series neither resumes from a step in which it is not
  /// finite, nor deletes older steps for it.
  bool is_trained = false;
  /// A load that has the section, but not this name, sets the data to zero, and is no error.
  bool zero_if_absent = false;
};

/// What a save does about values that several ranks hold.
enum class Replicas : std::uint8_t {
  compare,     ///< It refuses replicas that differ.
  take_first,  ///< It saves the first replica of each mesh, whole, whatever the others hold.
};

/// Local. Refuses a tensor with partial axes, which has no one value to save.
[[nodiscard]] MESHARD_API StateEntry state_entry(const std::string& name, const DistTensor& tensor);
void state_entry(const std::string& name, const DistTensor&& tensor) = delete;

/// A number that configures an owner and is no tensor, such as a parameter's weight decay.
struct Setting {
  std::string name;  ///< Such as "h.0.mlp.weight.weight_decay". Unique in its section.
  double value = 0;
  /// Whether a load reports a stored value that differs. False for one that a schedule changes.
  bool is_compared = true;
};

/// Something with tensors to checkpoint, as Fsdp, its optimizers and LossScaler are.
/// All ranks that have the owner make each of these calls.
class MESHARD_API Stateful {
 public:
  virtual ~Stateful() = default;

  /// Work on them must be done when this returns, unless it is on CUDA's legacy default stream.
  [[nodiscard]] virtual std::vector<StateEntry> state_entries() = 0;

  /// Comes before state_entries in a load, for an owner that makes its state only when it needs it.
  virtual void prepare_entries(const std::function<bool(const std::string& name)>& /*is_stored*/) {}

  /// Around the writing of the entries, once a load has passed its checks.
  virtual void before_load() {}
  virtual void after_load() {}

  /// Local. A save stores these, and a load compares them with the stored ones.
  [[nodiscard]] virtual std::vector<Setting> settings() { return {}; }

  /// With LoadOptions::restore_settings, comes after all owners' after_load. `stored` has those of
  /// this rank's settings() that the checkpoint has, in their order, with the stored values. It
  /// may be empty. Each rank calls its owners in the order in which they were added, so this call
  /// may communicate among the owner's ranks.
  virtual void restore_settings(const std::vector<Setting>& /*stored*/) {}

 protected:
  Stateful() = default;
  Stateful(const Stateful&) = default;
  Stateful& operator=(const Stateful&) = default;
};

using Bytes = std::vector<std::byte>;

/// Bytes that mean nothing to meshard, of any length. The functions must not communicate.
struct ExtraState {
  std::function<Bytes()> get;
  std::function<void(const Bytes&)> set;

  /// If false, a save checks that all ranks that have the owner give the same bytes.
  bool per_rank = false;

  /// Takes all ranks' values, by rank, where `set` cannot have this rank's own: they were saved by
  /// another number of ranks, or without this one. Without it, that is an error.
  std::function<void(const std::map<int, Bytes>&)> set_all{};
};

/// An array of which each rank has any number of rows, such as particles. The ranks' rows are saved
/// end to end, as one tensor. The functions must not communicate.
struct Rows {
  DType dtype = DType::f32;
  Shape row_shape{};  ///< Of one row. If it is empty, a row is one number.

  /// The rows that this rank has now, on any device. Work on them must be done when this returns,
  /// unless it is on CUDA's legacy default stream.
  std::function<View()> get{};

  /// Makes `get` give that many rows, of any values. A load calls it once it has passed its checks.
  std::function<void(std::int64_t count)> resize{};

  /// The most rows that `resize` can make. A load checks its share against that.
  std::optional<std::int64_t> capacity{};
};

/// What a checkpoint holds: named tensors and extra state, in sections. It refers to them and
/// copies nothing, so they must outlive it. Adding is local.
///
/// A section's name is made of letters, digits and underscores, and names its files: "model" is
/// what transformers reads. Ranks may add different things, as the stages of a pipeline do.
class MESHARD_API StateDict {
 public:
  /// `group` holds the ranks that save and load together.
  explicit StateDict(Group group);
  StateDict(StateDict&&) noexcept;
  StateDict& operator=(StateDict&&) noexcept;
  StateDict(const StateDict&) = delete;
  StateDict& operator=(const StateDict&) = delete;
  ~StateDict();

  /// A section can have several owners, if their names differ.
  void add(const std::string& section, Stateful& owner);

  /// The tensor that the handle names now, whatever is assigned to that handle later.
  void add(const std::string& section, const std::string& name, const DistTensor& tensor);

  /// With std::ref, whichever tensor it names at each save or load, as when two are swapped.
  void add(const std::string& section, const std::string& name,
           std::reference_wrapper<DistTensor> handle);

  /// A number or a short list in host memory. A save checks that all ranks have the same.
  template <Element T>
  void add_value(const std::string& section, const std::string& name, T& value) {
    add_value(section, name, View(&value, 1));
  }
  void add_value(const std::string& section, const std::string& name, View value);
  void add_values(const std::string& section, const std::string& name, View values);

  /// Rows, whose number is taken anew at each save. A load on as many ranks gives each its own rows
  /// back. Any other load gives them even shares, in order. Adding a name again replaces its array.
  void add_rows(const std::string& section, const std::string& name, Rows rows);

  /// Numbers, of which each `row_shape` make a row: with {3}, the tensor is [rows, 3].
  template <Element T, class Allocator>
  void add_rows(const std::string& section, const std::string& name,
                std::vector<T, Allocator>& values, Shape row_shape = {}) {
    add_vector(section, name, values, kDTypeOf<T>, std::move(row_shape));
  }

  /// A struct for each row, stored as its bytes, or as columns if all its members have `dtype`.
  template <class T, class Allocator>
    requires(!Element<T> && std::is_trivially_copyable_v<T>)
  void add_rows(const std::string& section, const std::string& name,
                std::vector<T, Allocator>& structs, DType dtype = DType::u8) {
    add_vector(section, name, structs, dtype, {columns_in(name, sizeof(T), dtype)});
  }

  /// Rows at the start of `storage`, which lies on any device and may have room for more. `count`
  /// is their number: one i32, i64 or u64 in host memory, which a save reads and a load sets.
  /// Several arrays may share it.
  void add_row_buffer(const std::string& section, const std::string& name, View storage,
                      Shape row_shape, View count);
  template <detail::OneOf<std::int32_t, std::int64_t, std::uint64_t> Count>
  void add_row_buffer(const std::string& section, const std::string& name, View storage,
                      Shape row_shape, Count& count) {
    add_row_buffer(section, name, storage, std::move(row_shape), View(&count, 1));
  }

  /// Its name is "<owner>._extra_state". No two sections may have the same owner.
  void add_extra(const std::string& section, const std::string& owner, ExtraState extra);

 private:
  friend struct detail::Access;

  static std::int64_t columns_in(const std::string& name, std::size_t row_bytes, DType dtype);

  template <class T, class Allocator>
  void add_vector(const std::string& section, const std::string& name,
                  std::vector<T, Allocator>& values, DType dtype, Shape row_shape) {
    const std::size_t columns = sizeof(T) / size_of(dtype);
    const std::size_t per_row = static_cast<std::size_t>(element_count(row_shape)) / columns;
    const auto get = [&values, columns, dtype] {
      return View(values.data(), values.size() * columns, dtype);
    };
    const auto resize = [&values, per_row](std::int64_t count) {
      // Otherwise growing would copy the old rows, and might double the capacity.
      values.clear();
      values.resize(static_cast<std::size_t>(count) * per_row);
    };
    add_rows(section, name, Rows{dtype, std::move(row_shape), get, resize});
  }

  std::unique_ptr<detail::Contents> state_;
};

}  // namespace meshard
