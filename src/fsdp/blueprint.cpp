#include "fsdp/blueprint.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

void check_pass_dtype(DType dtype, std::string_view role) {
  if (dtype != DType::f32 && dtype != DType::bf16 && dtype != DType::f16) {
    refuse("the {} dtype is {}, but must be f32, bf16 or f16", role, name_of(dtype));
  }
}

}  // namespace

Blueprint::Blueprint(const FsdpOptions& options) : options_(options) {
  check_pass_dtype(param_dtype(), "parameter");
  check_pass_dtype(grad_dtype(), "gradient");
  if (options.order > SumOrder::native) refuse("the order of the sum is unknown");
  if (options.prefetch < 0) refuse("prefetch is {}, but must be 0 or more", options.prefetch);
}

int Blueprint::add_unit(const std::string& name, const UnitOptions& options) {
  if (name.empty()) refuse("a unit needs a name, for errors and logs to use");
  if (!unit_names_.insert(name).second) refuse("the model already has a unit \"{}\"", name);
  units_.push_back({.name = name,
                    .prefix = options.prefix.value_or(name + "."),
                    .label = fmt::format("unit \"{}\"", name),
                    .params = {},
                    .tied = {}});
  return static_cast<int>(units_.size()) - 1;
}

int Blueprint::add_param(int unit, const std::string& name, const Shape& shape) {
  Unit& owner = units_[unit];
  if (name.empty()) refuse("{}: a parameter needs a name", owner.label);
  const std::string full_name = owner.prefix + name;
  try {
    static_cast<void>(element_count(shape));
  } catch (const Error& error) {
    refuse("{}: parameter \"{}\": {}", owner.label, full_name, error.what());
  }
  if (!param_names_.insert(full_name).second) {
    refuse("{}: the model already has a parameter \"{}\"; to share it, call Unit::uses",
           owner.label, full_name);
  }
  owner.params.push_back(static_cast<int>(params_.size()));
  params_.push_back({.name = full_name, .shape = shape, .unit = unit});
  return owner.params.back();
}

void Blueprint::tie(int unit, int param) {
  if (!can_use(unit, param)) units_[unit].tied.push_back(param);
}

bool Blueprint::can_use(int unit, int param) const {
  const std::vector<int>& tied = units_[unit].tied;
  return params_[param].unit == unit || std::find(tied.begin(), tied.end(), param) != tied.end();
}

std::string Blueprint::describe() const {
  std::string text = fmt::format(
      "parameter dtype {}\ngradient dtype {}\nprefetch {}\nreshard_after_forward {}\nsum order "
      "{}\n",
      name_of(param_dtype()), name_of(grad_dtype()), prefetch(), reshard_after_forward(),
      name_of(order()));
  for (const Unit& unit : units_) {
    text += unit.label + "\n";
    for (const int param : unit.params) {
      text += fmt::format("parameter {} [{}]\n", params_[param].name, join(params_[param].shape));
    }
    for (const int param : unit.tied) {
      text += fmt::format("{} uses {}\n", unit.label, params_[param].name);
    }
  }
  return text;
}

}  // namespace meshard::detail
