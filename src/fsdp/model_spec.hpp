#pragma once

#include <algorithm>
#include <deque>
#include <set>
#include <string>
#include <vector>

#include "fsdp/precision.hpp"
#include "layout/mesh_shape.hpp"
#include "meshard/fsdp_options.hpp"
#include "meshard/shape.hpp"

namespace meshard::detail {

/// Names of mesh axes.
using Axes = std::vector<std::string>;

inline bool has(const Axes& axes, const std::string& axis) {
  return std::find(axes.begin(), axes.end(), axis) != axes.end();
}

/// Where a model's ranks run.
struct Placement {
  Device device = Device::host;
  std::vector<int> nodes{};  ///< By position of the mesh. If it is empty, all share one node.
};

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

  ModelSpec(MeshShape mesh, int position, FsdpOptions options, Placement placement = {});

  int add_unit(const std::string& name, const UnitOptions& options);
  int add_param(int unit, const std::string& name, const Shape& shape,
                const ParamOptions& options = {});
  void tie(int unit, int param, const std::string& alias = {});
  void set_trainable(int param, bool trainable);
  void set_local_accumulation(bool is_on) { options_.local_accumulation = is_on; }

  /// Refuses a parameter of a dtype that has no gradients.
  void check_can_train(int param) const;

  // Deques, because the public handles give out references to names and shapes.
  [[nodiscard]] const std::deque<Unit>& units() const { return units_; }
  [[nodiscard]] const std::deque<Param>& params() const { return params_; }

  [[nodiscard]] const MeshShape& mesh() const { return mesh_; }
  [[nodiscard]] const FsdpOptions& options() const { return options_; }
  [[nodiscard]] const Placement& placement() const { return placement_; }
  [[nodiscard]] int position() const { return position_; }
  [[nodiscard]] bool offloads() const {
    return options_.offload && placement_.device == Device::cuda;
  }

  /// The parameter's distinct parts, and the index among them of a position's part.
  [[nodiscard]] std::vector<Box> parts_of(const Param& param) const;
  [[nodiscard]] int part_at(const Param& param, int position) const;

  /// Whether the unit owns the parameter, or has declared that it uses it.
  [[nodiscard]] bool can_use(int unit, int param) const;

  /// A line for each fact, for ranks to compare.
  [[nodiscard]] std::string describe() const;

 private:
  void check_axes(const Axes& axes, std::string_view role) const;
  void find_part(Param& param, const Split& split) const;
  void check_whole_blocks(const Param& param) const;

  MeshShape mesh_;
  int position_;
  FsdpOptions options_;
  Placement placement_;
  std::deque<Unit> units_;
  std::deque<Param> params_;
  std::set<std::string> unit_names_;
  std::set<std::string> param_names_;
};

}  // namespace meshard::detail
