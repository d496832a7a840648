#include "fsdp/model_spec.hpp"

#include <bit>
#include <numeric>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "kernels/float8.hpp"
#include "layout/boxes.hpp"
#include "layout/distribution.hpp"

namespace meshard::detail {
namespace {

/// On a mesh of only the axes that cut the parameter, so that the cost does not grow with the
/// others.
Distribution distribution_of(const ModelSpec::Param& param, const Layout& layout,
                             const MeshShape& mesh) {
  std::vector<Axis> axes;
  int size = 1;
  for (const std::string& axis : param.cut_axes) {
    axes.push_back({axis, mesh.size(axis)});
    size *= axes.back().size;
  }
  if (axes.empty()) axes.push_back({"whole", 1});
  std::vector<int> positions(size);
  std::iota(positions.begin(), positions.end(), 0);
  return {{axes, size}, positions, param.shape, layout};
}

/// Whether each run of the part starts at a multiple of `block` in the whole tensor, and all runs
/// but the tensor's last hold whole blocks.
bool has_whole_blocks(const Shape& shape, const Box& part, std::int64_t block) {
  if (element_count(part.shape) == 0) return true;
  const std::vector<std::int64_t> strides = strides_of(shape);
  auto cut = std::ssize(shape) - 1;
  while (cut >= 0 && part.shape[cut] == shape[cut]) --cut;
  if (cut < 0) return true;
  const bool has_rows = element_count(shape) > shape[cut] * strides[cut];
  return part.offset[cut] * strides[cut] % block == 0 &&
         (!has_rows || shape[cut] * strides[cut] % block == 0);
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

ModelSpec::ModelSpec(MeshShape mesh, int position, FsdpOptions options, Placement placement)
    : mesh_(std::move(mesh)),
      position_(position),
      options_(std::move(options)),
      placement_(std::move(placement)) {
  check_precision(options_.precision);
  if (const auto block = static_cast<std::size_t>(options_.block_size);
      !std::has_single_bit(block) || block < kernels::kLeastBlock || block > kernels::kMostBlock) {
    refuse("block_size is {}, but must be a power of two from {} to {}", options_.block_size,
           kernels::kLeastBlock, kernels::kMostBlock);
  }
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

void ModelSpec::find_part(Param& param, const Split& split) const {
  for (const std::vector<Cut>& cuts : split) {
    for (const Cut& cut : cuts) {
      if (!has(param.cut_axes, cut.axis)) param.cut_axes.push_back(cut.axis);
    }
  }
  const Distribution parts = distribution_of(param, split, mesh_);
  const int own = part_at(param, position_);
  param.layout = parts.layout();
  param.box = parts.box_of(own);
  param.count = parts.count_of(own);
  param.room = parts.padded_count();
}

std::vector<Box> ModelSpec::parts_of(const Param& param) const {
  const Distribution parts = distribution_of(param, param.layout, mesh_);
  std::vector<Box> boxes;
  boxes.reserve(parts.ranks().size());
  for (const int part : parts.ranks()) boxes.push_back(parts.box_of(part));
  return boxes;
}

int ModelSpec::part_at(const Param& param, int position) const {
  int part = 0;
  for (const std::string& axis : param.cut_axes)
    part = (part * mesh_.size(axis)) + mesh_.coordinate(position, axis);
  return part;
}

// Otherwise the blocks, and with them the values in passes, would depend on the mesh.
void ModelSpec::check_whole_blocks(const Param& param) const {
  for (const Box& part : parts_of(param)) {
    if (has_whole_blocks(param.shape, part, options_.block_size)) continue;
    refuse(
        "its split into parts such as [{}] cuts a block of {} quantized elements; choose a smaller "
        "FsdpOptions::block_size, pad the parameter, or do not quantize it",
        join(part.shape), options_.block_size);
  }
}

void ModelSpec::check_can_train(int param) const {
  if (is_trainable_dtype(params_[param].policy.stored)) return;
  refuse("\"{}\" is stored in {}, and cannot be trained; store it in f32, bf16 or f16",
         params_[param].name, name_of(params_[param].policy.stored));
}

void ModelSpec::set_trainable(int param, bool trainable) {
  if (trainable) check_can_train(param);
  params_[param].trainable = trainable;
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
  param.trainable = options.trainable;
  naming(fmt::format("{}: parameter \"{}\"", owner.label, param.name), [&] {
    check_precision(options.precision);
    param.policy =
        resolve_precision(options.precision, owner.options.precision, options_.precision);
    if (param.trainable && !is_trainable_dtype(param.policy.stored)) {
      refuse("the stored dtype is {}, but must be f32, bf16 or f16, unless trainable is false",
             name_of(param.policy.stored));
    }
    check_axes(options.partial_grad, "partial_grad");
    find_part(param, options.split);
    if (param.policy.quantize) check_whole_blocks(param);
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
      "reshard_after_forward {}\nlocal_accumulation {}\nsum order {}\n"
      "reshard_within_node {}\noffload {}\nblock_size {}\n",
      describe_axes(mesh_.axes()), join(options_.shard), join(options_.replicate),
      join(options_.tensor_parallel), or_default(options_.prefetch),
      or_default(options_.memory_budget), options_.reshard_after_forward,
      options_.local_accumulation, name_of(options_.order), options_.reshard_within_node,
      options_.offload, options_.block_size);
  for (const Unit& unit : units_) {
    text += fmt::format(
        "{0}\n{0} with shard [{1}], sharded {2}, reshard_after_forward {3}, reshard_within_node "
        "{4}, encloses {5}, level {6}\n",
        unit.label, join(unit.options.shard), unit.options.sharded,
        or_default(unit.options.reshard_after_forward),
        or_default(unit.options.reshard_within_node), unit.options.encloses, unit.options.level);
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

}  // namespace meshard::detail
