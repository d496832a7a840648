#pragma once

#include <map>
#include <set>

#include "checkpoint/files/catalog.hpp"
#include "tools/xdmf.hpp"

namespace meshard::tools {

/// What the user has said about tensors, each as NAME or SECTION/NAME.
struct ExportChoices {
  std::vector<std::string> only;
  std::vector<std::string> vectors;
  std::vector<std::string> components;
  std::vector<std::string> points;  ///< A matrix, or vectors as in "x,y,z".
  std::optional<Columns> columns;   ///< Those of such a matrix that are the positions.
  std::string time;
};

/// Turns the tensors of one checkpoint after another into grids and points.
class ExportPlan {
 public:
  explicit ExportPlan(ExportChoices choices) : choices_(std::move(choices)) {}

  /// `number` is the step's, if it belongs to a series.
  void add_step(const detail::Catalog& catalog, std::optional<std::int64_t> number);

  /// Refuses a name among the choices that no step has had.
  void check_names() const;

  std::vector<XdmfStep> steps;
  std::map<std::string, std::string> left_out;  ///< Why, by the tensor's name.

 private:
  struct Tensor {
    std::string section;
    std::string name;
    std::string label;  ///< Its name, after its section's if another section has that name too.
    const detail::StoredTensor* stored = nullptr;
    bool is_placed = false;
  };

  Tensor* find(const std::string& name);
  bool is_among(const Tensor& tensor, const std::vector<std::string>& names);
  /// False for one that XDMF cannot describe, which is then noted in `left_out`.
  bool is_wanted(const Tensor& tensor);
  std::vector<Tensor*> find_positions(const std::string& names);
  void add_points(const std::string& names, XdmfStep& step);
  void add_field(const Tensor& tensor, XdmfStep& step);
  double read_time(std::int64_t number);

  ExportChoices choices_;
  std::vector<Tensor> tensors_;  ///< Of the step that is being added.
  std::set<std::string> found_;  ///< The names among the choices that some step has had.
};

}  // namespace meshard::tools
