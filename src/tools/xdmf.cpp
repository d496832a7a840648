#include "tools/xdmf.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::tools {
namespace {

/// Empty if there is none. The reader takes any Int or UInt that it does not know for 32 bits, and
/// says nothing. So 16 bits need names of their own, and u64 cannot be given at all.
std::string_view xdmf_type_of(DType dtype) {
  switch (dtype) {
    case DType::f64:
    case DType::f32: return "Float";
    case DType::i64:
    case DType::i32: return "Int";
    case DType::u32: return "UInt";
    case DType::i16: return "Short";
    case DType::u16: return "UShort";
    case DType::i8: return "Char";
    case DType::u8:
    case DType::boolean: return "UChar";
    default: return {};
  }
}

/// What XML cannot hold at all, such as a control character, becomes \xNN.
std::string xml_text(std::string_view text) {
  std::string plain = detail::printable(text, SIZE_MAX);
  for (const auto& [from, to] : {std::pair<std::string_view, std::string_view>{"&", "&amp;"},
                                 {"<", "&lt;"},
                                 {">", "&gt;"},
                                 {"\"", "&quot;"},
                                 {"\xEF\xBF\xBE", R"(\xef\xbf\xbe)"},
                                 {"\xEF\xBF\xBF", R"(\xef\xbf\xbf)"}}) {
    for (auto at = plain.find(from); at != std::string::npos; at = plain.find(from, at + to.size()))
      plain.replace(at, from.size(), to);
  }
  return plain;
}

class XdmfWriter {
 public:
  XdmfWriter(const XdmfGeometry& geometry, const std::filesystem::path& folder)
      : geometry_(geometry), folder_(canonical(folder)) {}

  std::string write(const std::vector<XdmfStep>& steps) {
    // Some of ParaView's filters need a plain grid, so a lone one is not put into a collection.
    const bool is_plain = std::ranges::all_of(steps, [&](const XdmfStep& step) {
      return step.grids.size() == 1 &&
             step.grids[0].positions.empty() == steps[0].grids[0].positions.empty();
    });
    open("Xdmf", R"( Version="2.0")");
    open("Domain");
    if (steps[0].time)
      open("Grid", R"( Name="series" GridType="Collection" CollectionType="Temporal")");
    for (const XdmfStep& step : steps) {
      if (is_plain) {
        write_grid(step.grids[0], step.time);
        continue;
      }
      open("Grid", R"( Name="step" GridType="Collection" CollectionType="Spatial")");
      write_time(step.time);
      for (const XdmfGrid& grid : step.grids) write_grid(grid, std::nullopt);
      close();
    }
    while (!open_tags_.empty()) close();
    return std::move(text_);
  }

 private:
  void line(std::string_view content) {
    text_.append(open_tags_.size(), ' ').append(content) += '\n';
  }

  void open(std::string_view tag, std::string_view attributes = {}) {
    line(fmt::format("<{}{}>", tag, attributes));
    open_tags_.push_back(tag);
  }

  void close() {
    const std::string_view tag = open_tags_.back();
    open_tags_.pop_back();
    line(fmt::format("</{}>", tag));
  }

  void write_time(std::optional<double> time) {
    if (time) line(fmt::format(R"(<Time Value="{}"/>)", *time));
  }

  void write_numbers(std::string_view type, std::string_view shape, const std::string& numbers) {
    line(fmt::format(
        R"(<DataItem Format="XML" NumberType="{}" Precision="8" Dimensions="{}">{}</DataItem>)",
        type, shape, numbers));
  }

  /// Relative, so that the export can move with its data.
  [[nodiscard]] std::string path_of(const std::filesystem::path& file) const {
    const std::filesystem::path real =
        weakly_canonical(absolute(file).parent_path()) / file.filename();
    // The reader drops blanks at either end of a path.
    const std::string path = "./" + real.lexically_relative(folder_).string();
    const std::string text = xml_text(path);
    if (path.ends_with(' ') || std::ranges::count(text, '\\') != std::ranges::count(path, '\\'))
      detail::refuse("XDMF cannot hold the path \"{}\"; rename it", path);
    return text;
  }

  void write_array(const XdmfArray& array) {
    if (const std::optional<Columns> part = array.columns) {
      open("DataItem",
           fmt::format(R"( ItemType="HyperSlab" Dimensions="{} {}")", array.shape[0], part->count));
      write_numbers("Int", "3 2",
                    fmt::format("0 {} 1 1 {} {}", part->first, array.shape[0], part->count));
    }
    line(fmt::format(R"(<DataItem Format="Binary" Endian="{}" NumberType="{}" Precision="{}" )"
                     R"(Dimensions="{}" Seek="{}">{}</DataItem>)",
                     array.is_big_endian ? "Big" : "Little", xdmf_type_of(array.dtype),
                     size_of(array.dtype), detail::join(array.shape, " "), array.seek,
                     path_of(array.file)));
    if (array.columns) close();
  }

  void write_lattice(const XdmfGrid& grid) {
    line(fmt::format(R"(<Topology TopologyType="3DCoRectMesh" Dimensions="{}"/>)",
                     detail::join(grid.shape, " ")));
    open("Geometry", R"( GeometryType="ORIGIN_DXDYDZ")");
    // In spite of that name, z comes first.
    for (const auto& [x, y, z] : {geometry_.origin, geometry_.spacing})
      write_numbers("Float", "3", fmt::format("{} {} {}", z, y, x));
    close();
  }

  void write_points(const XdmfGrid& grid) {
    line(fmt::format(
        R"(<Topology TopologyType="Polyvertex" NumberOfElements="{}" NodesPerElement="1"/>)",
        grid.shape[0]));
    const XdmfArray& first = grid.positions[0];
    const char* type = grid.positions.size() == 2 ? "X_Y" : "X_Y_Z";
    if (grid.positions.size() == 1)
      type = (first.columns ? first.columns->count : first.shape[1]) == 2 ? "XY" : "XYZ";
    open("Geometry", fmt::format(R"( GeometryType="{}")", type));
    for (const XdmfArray& array : grid.positions) write_array(array);
    close();
  }

  void write_grid(const XdmfGrid& grid, std::optional<double> time) {
    open("Grid", fmt::format(R"( Name="{}" GridType="Uniform")", xml_text(grid.name)));
    write_time(time);
    grid.positions.empty() ? write_lattice(grid) : write_points(grid);
    for (const XdmfAttribute& attribute : grid.attributes) {
      open("Attribute",
           fmt::format(R"( Name="{}" AttributeType="{}" Center="Node")", xml_text(attribute.name),
                       attribute.is_vector ? "Vector" : "Scalar"));
      write_array(attribute.values);
      close();
    }
    close();
  }

  XdmfGeometry geometry_;
  std::filesystem::path folder_;
  std::string text_{kXdmfStart};
  std::vector<std::string_view> open_tags_;
};

}  // namespace

bool has_xdmf_type(DType dtype) { return !xdmf_type_of(dtype).empty(); }

std::string xdmf_text(const std::vector<XdmfStep>& steps, const XdmfGeometry& geometry,
                      const std::filesystem::path& folder) {
  return XdmfWriter(geometry, folder).write(steps);
}

}  // namespace meshard::tools
