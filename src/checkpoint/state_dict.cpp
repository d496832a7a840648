#include "meshard/state_dict.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "checkpoint/contents.hpp"
#include "checkpoint/files/manifest.hpp"
#include "core/text.hpp"
#include "core/views.hpp"
#include "tensor/tensor_state.hpp"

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
  detail::check_tensor_dtype(values.dtype(), fmt::format("\"{}\"", name));
  if (values.device() != Device::host) {
    detail::refuse("the values \"{}\" lie on a GPU; wrap them in a DistTensor", name);
  }
  const Box all = {Shape(shape.size(), 0), shape};
  with_section(contents, section)
      .smalls.push_back({section, {name, std::move(shape), {all}, values}});
}

/// Returns the elements of a row.
std::size_t check_row_shape(const std::string& name, const Shape& row_shape) {
  if (row_shape.size() >= detail::kMostDimensions ||
      std::ranges::any_of(row_shape, [](std::int64_t size) { return size < 1; })) {
    detail::refuse("a row of \"{}\" has the shape [{}], but needs up to {} sizes of at least 1",
                   name, detail::join(row_shape), detail::kMostDimensions - 1);
  }
  return element_count(row_shape);
}

void add_row_array(detail::Contents& contents, detail::Contents::RowArray array) {
  std::vector<detail::Contents::RowArray>& all = with_section(contents, array.section).row_arrays;
  std::erase_if(all, [&](const detail::Contents::RowArray& other) {
    return other.section == array.section && other.name == array.name;
  });
  all.push_back(std::move(array));
}

std::int64_t read_count(View count) {
  if (count.dtype() == DType::i32) return count.as<std::int32_t>()[0];
  return count.dtype() == DType::i64 ? count.as<std::int64_t>()[0]
                                     : static_cast<std::int64_t>(count.as<std::uint64_t>()[0]);
}

void write_count(View count, std::int64_t value) {
  // The capacity keeps the value within the dtype, and its low bytes come first.
  std::memcpy(count.data(), &value, count.bytes());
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
    entry.is_duplicate =
        !Access::state(tensor).distribution.is_in_first_replica(Access::state(tensor).rank());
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

void StateDict::add_rows(const std::string& section, const std::string& name, Rows rows) {
  if (!rows.get || !rows.resize) detail::refuse("the rows \"{}\" need `get` and `resize`", name);
  if (const std::int64_t capacity = rows.capacity.value_or(0); capacity < 0)
    detail::refuse("the rows \"{}\" have the capacity {}, which is negative", name, capacity);
  detail::check_tensor_dtype(rows.dtype, fmt::format("\"{}\"", name));
  check_row_shape(name, rows.row_shape);
  add_row_array(Access::state(*this), {section, name, std::move(rows)});
}

void StateDict::add_row_buffer(const std::string& section, const std::string& name, View storage,
                               Shape row_shape, View count) {
  detail::check_view(storage, fmt::format("storage of \"{}\"", name));
  detail::check_view(count, fmt::format("count of \"{}\"", name));
  // Structs are stored as their bytes, so their row shape is their size.
  if (storage.dtype() == DType::bytes)
    storage = {storage.data(), storage.count(), DType::u8, storage.device()};
  detail::check_tensor_dtype(storage.dtype(), fmt::format("\"{}\"", name));
  const DType dtype = count.dtype();
  if (count.count() != 1 || count.device() != Device::host ||
      (dtype != DType::i32 && dtype != DType::i64 && dtype != DType::u64)) {
    detail::refuse("the count of \"{}\" must be one integer of 32 or 64 bits in host memory", name);
  }
  const std::size_t width = check_row_shape(name, row_shape);
  const auto capacity = static_cast<std::int64_t>(
      std::min<std::size_t>(storage.count() / width, dtype == DType::i32 ? INT32_MAX : INT64_MAX));
  const auto get = [=] {
    const std::int64_t rows = read_count(count);
    if (rows < 0 || rows > capacity) {
      detail::refuse("the count of \"{}\" is {}, but must be from 0 to its capacity of {}", name,
                     rows, detail::counted(capacity, "row"));
    }
    return storage.slice(0, rows * width);
  };
  Rows rows = {storage.dtype(), std::move(row_shape), get, std::bind_front(write_count, count),
               capacity};
  add_row_array(Access::state(*this), {section, name, std::move(rows), count.data()});
}

std::int64_t StateDict::columns_in(const std::string& name, std::size_t row_bytes, DType dtype) {
  detail::check_dtype(dtype);
  if (row_bytes % size_of(dtype) != 0) {
    detail::refuse("a row of \"{}\" has {} bytes, which is no whole number of {}", name, row_bytes,
                   name_of(dtype));
  }
  return static_cast<std::int64_t>(row_bytes / size_of(dtype));
}

void StateDict::add_extra(const std::string& section, const std::string& owner, ExtraState extra) {
  if (owner.empty() || !extra.get || (!extra.set && !extra.set_all)) {
    detail::refuse("the extra state of \"{}\" needs an owner's name, a getter and a setter", owner);
  }
  with_section(Access::state(*this), section)
      .extras.push_back({section, owner + std::string(detail::kExtraSuffix), std::move(extra)});
}

}  // namespace meshard
