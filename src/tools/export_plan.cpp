#include "tools/export_plan.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::tools {
namespace {

using detail::refuse;
using detail::StoredTensor;

/// A tensor becomes at most so many attributes. The reader goes through its file for each column.
constexpr std::int64_t kMostParts = 32;

bool is_vector_size(std::int64_t size) { return size == 2 || size == 3; }

/// A complex number becomes a last dimension of 2.
XdmfArray array_of(const StoredTensor& stored) {
  XdmfArray array{stored.file, stored.begin, stored.shape, stored.dtype.value_or(DType::u8),
                  stored.is_big_endian};
  if (!is_complex(array.dtype)) return array;
  array.dtype = array.dtype == DType::c64 ? DType::f32 : DType::f64;
  array.shape.push_back(2);
  return array;
}

XdmfArray columns_of(XdmfArray matrix, Columns part) {
  if (part.count != matrix.shape[1]) matrix.columns = part;
  return matrix;
}

/// Why XDMF cannot describe the tensor's data, or else empty.
std::string obstacle_of(const StoredTensor& stored) {
  const std::string dtype = dtype_name_of(stored);
  if (!stored.dtype || dtype != name_of(*stored.dtype) || !has_xdmf_type(array_of(stored).dtype))
    return fmt::format("VTK's XDMF reader has no {}", dtype);
  if (!stored.pieces.empty()) return "it lies in PyTorch's shards, and not in one piece";
  if (stored.is_column_major) return "it is in Fortran's order; save numpy.ascontiguousarray of it";
  if (stored.shape.empty()) return "it is a single number";
  if (std::ranges::max(stored.shape) > INT32_MAX) return "VTK counts a dimension with 32 bits";
  return {};
}

/// Each column becomes an attribute, apart from those in `skipped`.
void add_columns(const std::string& label, const XdmfArray& matrix, Columns skipped,
                 XdmfGrid& points) {
  for (std::int64_t column = 0; column < matrix.shape[1]; ++column) {
    if (column >= skipped.first && column < skipped.first + skipped.count) continue;
    points.attributes.push_back(
        {fmt::format("{}_{}", label, column), columns_of(matrix, {column, 1})});
  }
}

/// Returns false if the rows are too large for attributes.
bool add_point_values(const std::string& label, const StoredTensor& stored, XdmfGrid& points) {
  XdmfArray array = array_of(stored);
  const std::int64_t width = element_count({array.shape.begin() + 1, array.shape.end()});
  if (width < 1 || width > kMostParts) return false;
  array.shape = {array.shape[0], width};
  if (width <= 3) {
    points.attributes.push_back({label, array, is_vector_size(width)});
  } else {
    add_columns(label, array, {}, points);
  }
  return true;
}

template <class T>
double read_number(const StoredTensor& stored) {
  T value{};
  detail::File(stored.file).read(stored.begin, std::as_writable_bytes(std::span(&value, 1)));
  return static_cast<double>(value);
}

}  // namespace

ExportPlan::Tensor* ExportPlan::find(const std::string& name) {
  Tensor* match = nullptr;
  for (Tensor& tensor : tensors_) {
    if (tensor.name != name && tensor.section + "/" + tensor.name != name) continue;
    if (match != nullptr) refuse("two sections have \"{}\"; write {}", name, tensor.label);
    match = &tensor;
    found_.insert(name);
  }
  return match;
}

bool ExportPlan::is_among(const Tensor& tensor, const std::vector<std::string>& names) {
  return std::ranges::any_of(names, [&](const std::string& name) {
    return name.ends_with(tensor.name) && find(name) == &tensor;
  });
}

bool ExportPlan::is_wanted(const Tensor& tensor) {
  if (!choices_.only.empty() && !is_among(tensor, choices_.only)) return false;
  const std::string obstacle = obstacle_of(*tensor.stored);
  if (!obstacle.empty()) left_out[tensor.label] = obstacle;
  return obstacle.empty();
}

/// None if this step lacks one of them.
std::vector<ExportPlan::Tensor*> ExportPlan::find_positions(const std::string& names) {
  std::vector axes = {find(names)};
  if (axes[0] == nullptr) {
    axes.clear();
    for (const std::string_view name : detail::split(names, ','))
      axes.push_back(find(std::string(name)));
  }
  if (axes.empty() || std::ranges::count(axes, nullptr) > 0) return {};
  found_.insert(names);
  for (const Tensor* axis : axes) {
    const StoredTensor& stored = *axis->stored;
    if (const std::string obstacle = obstacle_of(stored); !obstacle.empty())
      refuse("\"{}\" cannot give positions: {}", axis->label, obstacle);
    const bool fits = axes.size() == 1 ? stored.shape.size() == 2 && stored.shape[1] >= 2
                                       : axes.size() <= 3 && stored.shape.size() == 1 &&
                                             stored.shape == axes[0]->stored->shape;
    if (!fits || (stored.dtype != DType::f64 && stored.dtype != DType::f32)) {
      refuse(
          "\"{}\" is {} [{}], but --points needs f32 or f64: a matrix of 2 or more columns, or 2 "
          "or 3 vectors of one length",
          axis->label, dtype_name_of(stored), detail::join(stored.shape));
    }
  }
  return axes;
}

void ExportPlan::add_points(const std::string& names, XdmfStep& step) {
  const std::vector axes = find_positions(names);
  if (axes.empty()) return;
  const Tensor& first = *axes[0];
  XdmfGrid points{names, {first.stored->shape[0]}};
  for (Tensor* axis : axes) {
    points.positions.push_back(array_of(*axis->stored));
    axis->is_placed = true;
  }
  if (axes.size() == 1) {
    const XdmfArray matrix = points.positions[0];
    const std::int64_t width = matrix.shape[1];
    const Columns part = choices_.columns.value_or(Columns{0, std::min<std::int64_t>(width, 3)});
    if (part.first + part.count > width) {
      refuse("--columns ends at {}, but \"{}\" has {} columns", part.first + part.count,
             first.label, width);
    }
    points.positions[0] = columns_of(matrix, part);
    if (width <= kMostParts) {
      add_columns(first.label, matrix, part, points);
    } else {
      left_out[first.label + "'s other columns"] = fmt::format("it has over {}", kMostParts);
    }
  }
  for (Tensor& tensor : tensors_) {
    const StoredTensor& stored = *tensor.stored;
    // A field may have the length of the rows by chance.
    if (tensor.section != first.section || stored.is_rows != first.stored->is_rows ||
        stored.shape.empty() || stored.shape[0] != points.shape[0] ||
        std::ranges::count(axes, &tensor) > 0 || !is_wanted(tensor))
      continue;
    if (add_point_values(tensor.label, stored, points)) tensor.is_placed = true;
  }
  // The reader fails on a grid of no points.
  if (points.shape[0] > 0) step.grids.push_back(std::move(points));
}

void ExportPlan::add_field(const Tensor& tensor, XdmfStep& step) {
  XdmfArray array = array_of(*tensor.stored);
  const std::string shape = detail::join(tensor.stored->shape);
  const bool is_stack = is_among(tensor, choices_.components);
  const std::int64_t fields = is_stack ? array.shape[0] : 1;
  if (is_stack && (tensor.stored->shape.size() < 2 || fields > kMostParts)) {
    refuse("\"{}\" is [{}], but --components needs up to {} fields along the first dimension",
           tensor.label, shape, kMostParts);
  }
  if (is_stack) array.shape.erase(array.shape.begin());
  const bool has_two_parts = array.dtype != tensor.stored->dtype;
  const bool is_named = is_among(tensor, choices_.vectors);
  if (has_two_parts && is_named)
    refuse("\"{}\" is complex, so --vector cannot take it", tensor.label);
  const bool is_vector = has_two_parts || is_named;
  if (is_vector && (array.shape.size() < 2 || !is_vector_size(array.shape.back()))) {
    refuse("\"{}\" is [{}], but --vector needs a last dimension of 2 or 3; try --components",
           tensor.label, shape);
  }
  Shape points(array.shape.begin(), array.shape.end() - (is_vector ? 1 : 0));
  if (points.size() > 3 || tensor.stored->bytes == 0) {
    left_out[tensor.label] = points.size() > 3
                                 ? "it has over 3 dimensions; see --vector and --components"
                                 : "it is empty";
    return;
  }
  array.shape.insert(array.shape.begin(), 3 - points.size(), 1);
  points.insert(points.begin(), 3 - points.size(), 1);
  auto grid = std::ranges::find(step.grids, points, &XdmfGrid::shape);
  if (grid == step.grids.end())
    grid =
        step.grids.insert(grid, {fmt::format("{}x{}x{}", points[2], points[1], points[0]), points});
  for (std::int64_t field = 0; field < fields; ++field) {
    grid->attributes.push_back(
        {is_stack ? fmt::format("{}_{}", tensor.label, field) : tensor.label, array, is_vector});
    array.seek += element_count(array.shape) * size_of(array.dtype);
  }
}

double ExportPlan::read_time(std::int64_t number) {
  Tensor* tensor = find(choices_.time);
  if (tensor == nullptr) refuse("step {} has no \"{}\" for --time", number, choices_.time);
  tensor->is_placed = true;
  const StoredTensor& stored = *tensor->stored;
  double time = NAN;
  if (element_count(stored.shape) == 1 && stored.pieces.empty()) {
    if (stored.dtype == DType::f64) time = read_number<double>(stored);
    if (stored.dtype == DType::f32) time = read_number<float>(stored);
    if (stored.dtype == DType::i64) time = read_number<std::int64_t>(stored);
    if (stored.dtype == DType::i32) time = read_number<std::int32_t>(stored);
  }
  if (!std::isfinite(time))
    refuse("\"{}\" of step {} is not one finite f64, f32, i64 or i32", tensor->label, number);
  if (const std::optional before = steps.empty() ? std::nullopt : steps.back().time;
      before && time <= *before) {
    refuse("\"{}\" must grow, but is {} in step {}, after {}", tensor->label, time, number,
           *before);
  }
  return time;
}

void ExportPlan::add_step(const detail::Catalog& catalog, std::optional<std::int64_t> number) {
  tensors_.clear();
  std::map<std::string_view, int> uses;
  for (const auto& [section, tensors] : catalog.sections) {
    for (const auto& [name, stored] : tensors) {
      if (name.ends_with(detail::kExtraSuffix)) continue;
      tensors_.push_back({section, name, name, &stored});
      ++uses[name];
    }
  }
  for (Tensor& tensor : tensors_) {
    if (uses[tensor.name] > 1) tensor.label = tensor.section + "/" + tensor.name;
  }
  for (const auto* names : {&choices_.only, &choices_.vectors, &choices_.components}) {
    for (const std::string& name : *names) find(name);
  }
  XdmfStep step;
  if (number) step.time = choices_.time.empty() ? static_cast<double>(*number) : read_time(*number);
  XdmfStep points;
  for (const std::string& names : choices_.points) add_points(names, points);
  for (const Tensor& tensor : tensors_) {
    if (tensor.is_placed || !is_wanted(tensor)) continue;
    if (tensor.stored->is_rows) {
      left_out[tensor.label] = fmt::format(
          "rows need --points with positions in their section, and up to {} columns", kMostParts);
    } else {
      add_field(tensor, step);
    }
  }
  // Points may be absent from a step. Coming last, they do not shift the numbers of other blocks.
  std::ranges::move(points.grids, std::back_inserter(step.grids));
  steps.push_back(std::move(step));
}

void ExportPlan::check_names() const {
  for (const auto* names :
       {&choices_.only, &choices_.vectors, &choices_.components, &choices_.points}) {
    for (const std::string& name : *names) {
      if (!found_.contains(name)) refuse("there is no tensor \"{}\"; see meshard inspect", name);
    }
  }
}

}  // namespace meshard::tools
