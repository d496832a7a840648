#include "meshard/state_dict.hpp"

#include <algorithm>
#include <utility>

#include "checkpoint/contents.hpp"
#include "checkpoint/files/manifest.hpp"
#include "core/text.hpp"
#include "core/views.hpp"

namespace meshard {

using detail::Access;

namespace {

detail::Contents& with_section(detail::Contents& contents, const std::string& section) {
  if (!detail::is_identifier(section) || section == detail::kExtraSection) {
    detail::refuse("\"{}\" cannot name a section: use letters, digits and underscores, but not {}",
                   section, detail::kExtraSection);
  }
  contents.sections.insert(section);
  return contents;
}

void add_small(detail::Contents& contents, const std::string& section, const std::string& name,
               Shape shape, View values) {
  detail::check_view(values, fmt::format("view of \"{}\"", name));
  if (values.device() != Device::host) {
    detail::refuse("the values \"{}\" lie on a GPU; wrap them in a DistTensor", name);
  }
  const Box all = {Shape(shape.size(), 0), shape};
  with_section(contents, section)
      .smalls.push_back({section, {name, std::move(shape), {all}, values}});
}

bool is_in_first_replica(const DistTensor& tensor) {
  std::set<std::string> cutting;
  for (const std::vector<Cut>& cuts : tensor.layout().split()) {
    for (const Cut& cut : cuts) cutting.insert(cut.axis);
  }
  return std::ranges::all_of(tensor.mesh().axes(), [&](const Axis& axis) {
    return cutting.contains(axis.name) || tensor.mesh().coordinate(axis.name) == 0;
  });
}

}  // namespace

StateEntry state_entry(const std::string& name, const DistTensor& tensor) {
  if (!tensor.layout().partial().empty()) {
    detail::refuse("\"{}\" has partial axes, so its ranks hold only terms; redistribute it first",
                   name);
  }
  StateEntry entry{.name = name, .shape = tensor.shape(), .boxes = {}, .data = tensor.storage()};
  if (entry.data.count() > 0 && element_count(tensor.box().shape) > 0) {
    entry.boxes = {tensor.box()};
    entry.strides = tensor.strides();
    entry.replica = tensor.mesh().ranks()[0];
    entry.is_duplicate = !is_in_first_replica(tensor);
  }
  // Without strides to skip it, the padding must go.
  if (entry.strides.empty()) entry.data = entry.data.slice(0, entry.boxes.size());
  return entry;
}

StateDict::StateDict(Group group)
    : state_(std::make_unique<detail::Contents>(detail::Contents{.group = std::move(group)})) {
  static_cast<void>(state_->ranks());
}

StateDict::StateDict(StateDict&&) noexcept = default;
StateDict& StateDict::operator=(StateDict&&) noexcept = default;
StateDict::~StateDict() = default;

void StateDict::add(const std::string& section, Stateful& owner) {
  with_section(Access::state(*this), section).owners.push_back({section, &owner});
}

void StateDict::add(const std::string& section, const std::string& name, const DistTensor& tensor) {
  static_cast<void>(state_entry(name, tensor));
  with_section(Access::state(*this), section).tensors.push_back({section, name, tensor});
}

void StateDict::add(const std::string& section, const std::string& name,
                    std::reference_wrapper<DistTensor> handle) {
  static_cast<void>(state_entry(name, handle.get()));
  with_section(Access::state(*this), section).tensors.push_back({section, name, {}, &handle.get()});
}

void StateDict::add_value(const std::string& section, const std::string& name, View value) {
  if (value.count() != 1) {
    detail::refuse("the value \"{}\" has {} elements; use add_values", name, value.count());
  }
  add_small(Access::state(*this), section, name, {}, value);
}

void StateDict::add_values(const std::string& section, const std::string& name, View values) {
  add_small(Access::state(*this), section, name, {static_cast<std::int64_t>(values.count())},
            values);
}

void StateDict::add_extra(const std::string& section, const std::string& owner, ExtraState extra) {
  if (owner.empty() || !extra.get || (!extra.set && !extra.set_all)) {
    detail::refuse("the extra state of \"{}\" needs an owner's name, a getter and a setter", owner);
  }
  with_section(Access::state(*this), section)
      .extras.push_back({section, owner + std::string(detail::kExtraSuffix), std::move(extra)});
}

}  // namespace meshard
