#pragma once

#include <deque>
#include <set>
#include <string>
#include <vector>

#include "meshard/fsdp_options.hpp"
#include "meshard/shape.hpp"

namespace meshard::detail {

/// A model as the application describes it. Pure data, checked as it is added.
class Blueprint {
 public:
  struct Param {
    std::string name;
    Shape shape;
    int unit = 0;
  };

  struct Unit {
    std::string name;
    std::string prefix;
    std::string label;        ///< `unit "h.0"`, for errors.
    std::vector<int> params;  ///< Its own.
    std::vector<int> tied;    ///< Parameters of other units that it uses.
  };

  explicit Blueprint(const FsdpOptions& options);

  int add_unit(const std::string& name, const UnitOptions& options);
  int add_param(int unit, const std::string& name, const Shape& shape);
  void tie(int unit, int param);

  // Deques, because the public handles give out references to names and shapes.
  [[nodiscard]] const std::deque<Unit>& units() const { return units_; }
  [[nodiscard]] const std::deque<Param>& params() const { return params_; }

  [[nodiscard]] DType param_dtype() const { return options_.precision.param; }
  [[nodiscard]] DType grad_dtype() const { return options_.precision.grad.value_or(param_dtype()); }
  [[nodiscard]] SumOrder order() const { return options_.order; }
  [[nodiscard]] int prefetch() const { return options_.prefetch; }
  [[nodiscard]] bool reshard_after_forward() const { return options_.reshard_after_forward; }

  /// Whether the unit owns the parameter, or has declared that it uses it.
  [[nodiscard]] bool can_use(int unit, int param) const;

  /// A line for each fact, for ranks to compare.
  [[nodiscard]] std::string describe() const;

 private:
  FsdpOptions options_;
  std::deque<Unit> units_;
  std::deque<Param> params_;
  std::set<std::string> unit_names_;
  std::set<std::string> param_names_;
};

}  // namespace meshard::detail
