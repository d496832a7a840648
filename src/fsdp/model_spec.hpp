#pragma once

#include <algorithm>
#include <deque>
#include <set>
#include <string>
#include <vector>

#include "layout/mesh_shape.hpp"
#include "meshard/fsdp_options.hpp"
#include "meshard/shape.hpp"

namespace meshard::detail {

/// Names of mesh axes.
using Axes = std::vector<std::string>;

inline bool has(const Axes& axes, const std::string& axis) {
  return std::find(axes.begin(), axes.end(), axis) != axes.end();
}

/// A model as the application describes it. Pure data, checked as it is added.
class ModelSpec {
 public:
  struct Param {
    std::string name;
    std::vector<std::string> aliases;
    Shape shape;
    int unit = 0;
    Layout layout;
    Axes cut_axes;
    Axes partial_axes;
    ResolvedPrecision policy;
    bool trainable = true;
    Box box;                ///< The part at this position of the mesh.
    std::size_t count = 0;  ///< Of that part.
    std::size_t room = 0;   ///< The most that any position's part counts.
  };

  struct Unit {
    std::string name;
    std::string label;  ///< `unit "h.0"`, for errors.
    UnitOptions options;
    std::vector<int> params;  ///< Its own.
    std::vector<int> tied;    ///< Parameters of other units that it uses.
  };

  ModelSpec(MeshShape mesh, int position, FsdpOptions options);

  int add_unit(const std::string& name, const UnitOptions& options);
  int add_param(int unit, const std::string& name, const Shape& shape,
                const ParamOptions& options = {});
  void tie(int unit, int param, const std::string& alias = {});
  void set_trainable(int param, bool trainable) { params_[param].trainable = trainable; }

  // Deques, because the public handles give out references to names and shapes.
  [[nodiscard]] const std::deque<Unit>& units() const { return units_; }
  [[nodiscard]] const std::deque<Param>& params() const { return params_; }

  [[nodiscard]] const MeshShape& mesh() const { return mesh_; }
  [[nodiscard]] const FsdpOptions& options() const { return options_; }

  /// Whether the unit owns the parameter, or has declared that it uses it.
  [[nodiscard]] bool can_use(int unit, int param) const;

  /// A line for each fact, for ranks to compare.
  [[nodiscard]] std::string describe() const;

 private:
  void check_axes(const Axes& axes, std::string_view role) const;
  void find_part(Param& param, const Split& split) const;

  MeshShape mesh_;
  int position_;
  FsdpOptions options_;
  std::deque<Unit> units_;
  std::deque<Param> params_;
  std::set<std::string> unit_names_;
  std::set<std::string> param_names_;
};

/// "f32 stored, bf16 in passes, bf16 gradients reduced into f32".
std::string describe(const ResolvedPrecision& policy);

}  // namespace meshard::detail
