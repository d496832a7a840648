#include "fsdp/model_spec.hpp"

#include <numeric>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "layout/distribution.hpp"

namespace meshard::detail {
namespace {

void check_precision(const Precision& precision) {
  for (const auto& [role, dtype] : {std::pair{"parameter", precision.param},
                                    {"gradient", precision.grad},
                                    {"stored", precision.stored},
                                    {"reduce", precision.reduce}}) {
    if (dtype && dtype != DType::f32 && dtype != DType::bf16 && dtype != DType::f16) {
      refuse("the {} dtype is {}, but must be f32, bf16 or f16", role, name_of(*dtype));
    }
  }
}

ResolvedPrecision resolve(const Precision& of_param, const Precision& of_unit,
                          const Precision& of_model) {
  const auto first = [&](std::optional<DType> Precision::* role, DType otherwise) {
    return (of_param.*role)
        .value_or((of_unit.*role).value_or((of_model.*role).value_or(otherwise)));
  };
  ResolvedPrecision policy;
  policy.stored = first(&Precision::stored, DType::f32);
  policy.param = first(&Precision::param, policy.stored);
  policy.grad = first(&Precision::grad, policy.param);
  policy.reduce = first(&Precision::reduce, DType::f32);
  return policy;
}

std::string full_name(const ModelSpec::Unit& unit, const std::string& name) {
  return unit.options.prefix.value_or(unit.name + ".") + name;
}

template <class Step>
void naming(const std::string& subject, const Step& step) {
  try {
    step();
  } catch (const Error& error) {
    refuse("{}: {}", subject, error.what());
  }
}

}  // namespace

ModelSpec::ModelSpec(MeshShape mesh, int position, FsdpOptions options)
    : mesh_(std::move(mesh)), position_(position), options_(std::move(options)) {
  check_precision(options_.precision);
  if (options_.order > SumOrder::native) refuse("the order of the sum is unknown");
  if (const int depth = options_.prefetch.value_or(0); depth < 0) {
    refuse("prefetch is {}, but must be 0 or more", depth);
  }
  Axes all = options_.shard;
  all.insert(all.end(), options_.replicate.begin(), options_.replicate.end());
  all.insert(all.end(), options_.tensor_parallel.begin(), options_.tensor_parallel.end());
  check_axes(all, "shard, replicate and tensor_parallel");
}

void ModelSpec::check_axes(const Axes& axes, std::string_view role) const {
  for (const std::string& axis : axes) {
    static_cast<void>(mesh_.index_of(axis));
    if (std::ranges::count(axes, axis) > 1)
      refuse("the axis \"{}\" is named twice in {}", axis, role);
  }
}

int ModelSpec::add_unit(const std::string& name, const UnitOptions& options) {
  if (name.empty()) refuse("a unit needs a name, for errors and logs to use");
  const std::string label = format_printable("unit \"{}\"", name);
  naming(label, [&] {
    check_precision(options.precision);
    check_axes(options.shard, "shard");
    if (!options.sharded && !options.shard.empty())
      refuse("it has shard axes, but sharded is false");
  });
  if (!unit_names_.insert(name).second) {
    refuse("the model already has a {}; give each unit a name of its own", label);
  }
  units_.push_back({.name = name, .label = label, .options = options, .params = {}, .tied = {}});
  return static_cast<int>(units_.size()) - 1;
}

// On a mesh of only the axes that cut it, so that the cost does not grow with the others.
void ModelSpec::find_part(Param& param, const Split& split) const {
  std::vector<Axis> axes;
  int size = 1;
  int position = 0;
  for (const std::vector<Cut>& cuts : split) {
    for (const Cut& cut : cuts) {
      if (has(param.cut_axes, cut.axis)) continue;
      param.cut_axes.push_back(cut.axis);
      axes.push_back({cut.axis, mesh_.size(cut.axis)});
      size *= axes.back().size;
      position = (position * axes.back().size) + mesh_.coordinate(position_, cut.axis);
    }
  }
  if (axes.empty()) axes.push_back({"whole", 1});
  std::vector<int> positions(size);
  std::iota(positions.begin(), positions.end(), 0);
  const Distribution parts({axes, size}, positions, param.shape, split);
  param.layout = parts.layout();
  param.box = parts.box_of(position);
  param.count = parts.count_of(position);
  param.room = parts.padded_count();
}

int ModelSpec::add_param(int unit, const std::string& name, const Shape& shape,
                         const ParamOptions& options) {
  Unit& owner = units_[unit];
  if (name.empty()) refuse("{}: a parameter needs a name", owner.label);
  Param param;
  param.name = full_name(owner, name);
  param.shape = shape;
  param.unit = unit;
  param.partial_axes = options.partial_grad;
  param.policy = resolve(options.precision, owner.options.precision, options_.precision);
  param.trainable = options.trainable;
  naming(fmt::format("{}: parameter \"{}\"", owner.label, param.name), [&] {
    check_precision(options.precision);
    check_axes(options.partial_grad, "partial_grad");
    find_part(param, options.split);
    for (const std::string& axis : options.partial_grad) {
      if (has(param.cut_axes, axis) || has(options_.shard, axis) || has(options_.replicate, axis)) {
        refuse("its gradient cannot be partial along \"{}\", which splits it or is data-parallel",
               axis);
      }
    }
  });
  if (!param_names_.insert(param.name).second) {
    refuse("{}: the model already has a parameter \"{}\"; to share it, call Unit::uses",
           owner.label, param.name);
  }
  owner.params.push_back(static_cast<int>(params_.size()));
  params_.push_back(std::move(param));
  return owner.params.back();
}

void ModelSpec::tie(int unit, int param, const std::string& alias) {
  if (!alias.empty()) {
    const std::string name = full_name(units_[unit], alias);
    if (!param_names_.insert(name).second) {
      refuse("{}: the model already has a parameter \"{}\"", units_[unit].label, name);
    }
    params_[param].aliases.push_back(name);
  }
  if (!can_use(unit, param)) units_[unit].tied.push_back(param);
}

bool ModelSpec::can_use(int unit, int param) const {
  const std::vector<int>& tied = units_[unit].tied;
  return params_[param].unit == unit || std::find(tied.begin(), tied.end(), param) != tied.end();
}

std::string ModelSpec::describe() const {
  const auto or_default = [](const auto& value) {
    return value ? fmt::format("{}", *value) : "by default";
  };
  std::string text = fmt::format(
      "the mesh {}\nshard [{}]\nreplicate [{}]\ntensor_parallel [{}]\nprefetch {}\nmemory_budget "
      "{}\n"
      "reshard_after_forward {}\nlocal_accumulation {}\nsum order {}\n",
      describe_axes(mesh_.axes()), join(options_.shard), join(options_.replicate),
      join(options_.tensor_parallel), or_default(options_.prefetch),
      or_default(options_.memory_budget), options_.reshard_after_forward,
      options_.local_accumulation, name_of(options_.order));
  for (const Unit& unit : units_) {
    text += fmt::format("{0}\n{0} with shard [{1}], sharded {2}, reshard_after_forward {3}\n",
                        unit.label, join(unit.options.shard), unit.options.sharded,
                        or_default(unit.options.reshard_after_forward));
    for (const int index : unit.params) {
      const Param& param = params_[index];
      text += fmt::format("parameter {0} [{1}]\n{0} split {2}, partial_grad [{3}], {4}, {5}\n",
                          param.name, join(param.shape), to_string(param.layout),
                          join(param.partial_axes), param.trainable ? "trainable" : "frozen",
                          detail::describe(param.policy));
    }
    for (const int param : unit.tied) {
      text += fmt::format("{} uses {}\n", unit.label, params_[param].name);
    }
  }
  return text;
}

std::string describe(const ResolvedPrecision& policy) {
  return fmt::format("{} stored, {} in passes, {} gradients reduced into {}",
                     name_of(policy.stored), name_of(policy.param), name_of(policy.grad),
                     name_of(policy.reduce));
}

}  // namespace meshard::detail
