#include "fsdp/roles.hpp"

#include "core/fail.hpp"

namespace meshard::detail {

template <class Condition>
Axes Roles::axes_where(const Condition& condition) const {
  Axes chosen;
  for (const Axis& axis : spec_.mesh().axes()) {
    if (condition(axis.name)) chosen.push_back(axis.name);
  }
  return chosen;
}

Roles::Roles(const ModelSpec& spec) : spec_(spec), shard_(spec.options().shard) {
  const FsdpOptions& options = spec.options();
  const Axes left = axes_where([&](const std::string& axis) {
    const auto names_it = [&](const ModelSpec::Param& param) {
      return has(param.cut_axes, axis) || has(param.partial_axes, axis);
    };
    return spec.mesh().size(axis) > 1 && !has(options.shard, axis) &&
           !has(options.replicate, axis) && !has(options.tensor_parallel, axis) &&
           std::ranges::none_of(spec.params(), names_it);
  });
  if (shard_.empty()) {
    shard_ = left;
  } else if (!left.empty()) {
    refuse(
        "the mesh axis \"{}\" has no role in the model; name it in FsdpOptions::shard, replicate "
        "or "
        "tensor_parallel, or pass a sub-mesh without it",
        left[0]);
  }
  data_ = axes_where(
      [&](const std::string& axis) { return has(shard_, axis) || has(options.replicate, axis); });

  for (const ModelSpec::Param& param : spec.params()) {
    for (const std::string& axis : shard_axes(param.unit)) {
      if (!has(param.cut_axes, axis)) continue;
      refuse(
          "{} shards over \"{}\", which also splits \"{}\"; leave that axis out of the model's "
          "shard axes "
          "or, for experts, out of the unit's",
          spec.units()[param.unit].label, axis, param.name);
    }
  }
}

int Roles::size_of(const Axes& axes) const {
  int size = 1;
  for (const std::string& axis : axes) size *= spec_.mesh().size(axis);
  return size;
}

Axes Roles::shard_axes(int unit) const {
  const UnitOptions& options = spec_.units()[unit].options;
  if (!options.sharded) return {};
  Axes axes = options.shard.empty() ? shard_ : options.shard;
  std::erase_if(axes, [&](const std::string& axis) { return spec_.mesh().size(axis) == 1; });
  return axes;
}

Axes Roles::copy_axes(int param) const {
  const ModelSpec::Param& described = spec_.params()[param];
  const Axes shard = shard_axes(described.unit);
  return axes_where([&](const std::string& axis) {
    return spec_.mesh().size(axis) > 1 && !has(shard, axis) && !has(described.cut_axes, axis);
  });
}

Axes Roles::sum_axes(int param) const {
  Axes axes = copy_axes(param);
  std::erase_if(axes, [&](const std::string& axis) {
    return !has(data_, axis) && !has(spec_.params()[param].partial_axes, axis);
  });
  return axes;
}

int Roles::repeats(int param) const {
  const ModelSpec::Param& described = spec_.params()[param];
  Axes axes = shard_axes(described.unit);
  std::erase_if(axes, [&](const std::string& axis) {
    return has(data_, axis) || has(described.partial_axes, axis);
  });
  return size_of(axes);
}

Axes Roles::tensor_axes(int param) const {
  const ModelSpec::Param& described = spec_.params()[param];
  return axes_where(
      [&](const std::string& axis) { return !has(data_, axis) || has(described.cut_axes, axis); });
}

}  // namespace meshard::detail
