#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "meshard/dtype.hpp"
#include "meshard/shape.hpp"

// XDMF 2, in the forms that VTK's vtkXdmfReader reads correctly. ci/vtk checks that.

namespace meshard::tools {

/// How every file that xdmf_text makes begins.
inline constexpr std::string_view kXdmfStart =
    "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n"
    "<!-- Written by meshard export, which replaces this file when it runs again. -->\n";

struct Columns {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

/// A row-major array in a file.
struct XdmfArray {
  std::filesystem::path file;
  std::uint64_t seek = 0;
  Shape shape;
  DType dtype = DType::f32;
  bool is_big_endian = false;
  std::optional<Columns> columns{};  ///< Only these, of a matrix.
};

struct XdmfAttribute {
  std::string name;
  XdmfArray values;
  bool is_vector = false;  ///< The last dimension holds 2 or 3 components.
};

/// Values at the points of a regular grid, or at points that have `positions`.
struct XdmfGrid {
  std::string name;
  Shape shape;                         ///< The points along z, y and x, or just their number.
  std::vector<XdmfArray> positions{};  ///< One matrix of 2 or 3 columns, or a vector for each axis.
  std::vector<XdmfAttribute> attributes{};
};

struct XdmfStep {
  std::optional<double> time;  ///< Nothing unless it belongs to a series.
  std::vector<XdmfGrid> grids;
};

/// Of all regular grids, along x, y and z.
struct XdmfGeometry {
  std::array<double, 3> origin = {0, 0, 0};
  std::array<double, 3> spacing = {1, 1, 1};
};

bool has_xdmf_type(DType dtype);

/// For a file in `folder`, from which it gives the paths of the data.
std::string xdmf_text(const std::vector<XdmfStep>& steps, const XdmfGeometry& geometry,
                      const std::filesystem::path& folder);

}  // namespace meshard::tools
