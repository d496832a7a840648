#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "meshard/axis.hpp"
#include "meshard/reduction.hpp"
#include "meshard/version.h"

namespace meshard {

/// A mesh axis of size k that cuts a dimension of a tensor. It cuts each piece that the axes before
/// it left, of n elements, into k of ceil(n / k). So the last ones can be short or empty.
struct Cut {
  Cut(const char* name) : axis(name) {}
  Cut(std::nullptr_t) = delete;  ///< Or {{0}}, meant as a dimension, would be a null name.
  Cut(std::string name) : axis(std::move(name)) {}

  /// Cuts before these indices of the whole dimension instead, in ascending order: k - 1 of them
  /// for each piece that the axes before it left.
  Cut(std::string name, std::vector<std::int64_t> at)
      : axis(std::move(name)), points(std::move(at)) {}

  /// Cuts into lengths that differ by at most 1 instead, the longer ones first.
  [[nodiscard]] static Cut balanced(std::string name) {
    Cut cut(std::move(name));
    cut.is_balanced = true;
    return cut;
  }

  std::string axis;
  std::vector<std::int64_t> points;
  bool is_balanced = false;

  friend bool operator==(const Cut&, const Cut&) = default;
};

/// For each dimension of a tensor, the axes that cut it, first cut first.
using Split = std::vector<std::vector<Cut>>;

/// Reads a split as a command line gives it: "tp+dp,-" cuts the first of two dimensions by tp and
/// then by dp, "x:3:7" cuts by x before the indices 3 and 7, and "x:balanced" is a balanced cut.
[[nodiscard]] MESHARD_API Split parse_split(std::string_view text);

/// An axis whose ranks each hold a term. The tensor's value is their reduction by `op`.
struct PartialAxis {
  std::string axis;
  Op op = Op::sum;

  friend bool operator==(const PartialAxis&, const PartialAxis&) = default;
};

// What a mesh axis does, as PyTorch says it.

struct Shard {
  /// A negative dimension counts from the end.
  explicit Shard(int dimension) : dim(dimension) {}
  int dim;

  friend bool operator==(const Shard&, const Shard&) = default;
};

struct Replicate {
  friend bool operator==(const Replicate&, const Replicate&) = default;
};

struct Partial {
  explicit Partial(Op reduction = Op::sum) : op(reduction) {}
  Op op;

  friend bool operator==(const Partial&, const Partial&) = default;
};

/// One of those three.
class AxisRole {
 public:
  AxisRole(Shard role) : role_(role) {}
  AxisRole(Replicate role) : role_(role) {}
  AxisRole(Partial role) : role_(role) {}

  /// Null for a role of another kind.
  template <class Role>
  [[nodiscard]] const Role* get_if() const noexcept {
    return std::get_if<Role>(&role_);
  }

  friend bool operator==(const AxisRole&, const AxisRole&) = default;

 private:
  std::variant<Shard, Replicate, Partial> role_;
};

/// How a tensor lies on a mesh. An axis cuts one dimension, or is partial, or else replicates.
/// It is checked when it meets a mesh and a shape.
class Layout {
 public:
  /// All ranks hold the whole tensor, whatever its dimensions.
  Layout() = default;

  /// `{{"tp", "dp"}, {}}` cuts the first of two dimensions by tp, and each piece by dp.
  Layout(std::initializer_list<std::vector<Cut>> split) : split_(split) {}
  Layout(Split split) : split_(std::move(split)) {}

  /// One role for each axis of the mesh. Axes that shard one dimension cut it in the mesh's order.
  Layout(std::initializer_list<AxisRole> roles) : roles_(roles) {}
  Layout(std::vector<AxisRole> roles) : roles_(std::move(roles)) {}

  /// Each of these axes makes a balanced cut of one dimension, in order. "-" leaves one uncut.
  [[nodiscard]] static Layout balanced(const AxisNames& axes) {
    Split split(axes.size());
    for (std::size_t dim = 0; dim < axes.size(); ++dim) {
      if (axes[dim] != "-") split[dim] = {Cut::balanced(axes[dim])};
    }
    return split;
  }

  /// This layout with one more partial axis, by sum, avg, min or max.
  /// Sums and averages can be mixed in a layout; the others cannot.
  [[nodiscard]] Layout with_partial(std::string axis, Op op = Op::sum) const {
    Layout more = *this;
    more.partial_.push_back({std::move(axis), op});
    return more;
  }

  /// As they were given. A tensor's own layout has a full split, partial axes, and no roles.
  [[nodiscard]] const Split& split() const { return split_; }
  [[nodiscard]] const std::vector<PartialAxis>& partial() const { return partial_; }
  [[nodiscard]] const std::vector<AxisRole>& roles() const { return roles_; }

  friend bool operator==(const Layout&, const Layout&) = default;

 private:
  Split split_;
  std::vector<PartialAxis> partial_;
  std::vector<AxisRole> roles_;
};

/// "[tp+dp,-] partial x=sum", for people to read.
[[nodiscard]] MESHARD_API std::string to_string(const Layout& layout);

/// How a tensor goes from one layout to another.
enum class TransferKind : std::uint8_t {
  local,
  all_gather,
  broadcast,
  all_reduce,
  reduce_scatter,
  exchange,             ///< Each rank receives what it lacks, in an all_to_all_v.
  reduce_and_exchange,  ///< The same for the results of a reduce_scatter_v.
};

[[nodiscard]] MESHARD_API std::string_view name_of(TransferKind kind) noexcept;

}  // namespace meshard
