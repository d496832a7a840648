#include "checkpoint/catalog.hpp"

#include <system_error>

#include "core/fail.hpp"

namespace meshard::detail {
namespace {

namespace fs = std::filesystem;

// A dangling link, or a name that cannot be looked up, counts: opening it then gives the cause.
bool is_listed(const fs::path& path) {
  std::error_code ignored;
  return fs::symlink_status(path, ignored).type() != fs::file_type::not_found;
}

}  // namespace

StoredTensors read_catalog(const fs::path& path, const std::string& section) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) {
    return path.extension() == ".json" ? read_index(path) : read_header(path);
  }
  // In the order that transformers looks.
  const std::string single = section + ".safetensors";
  const std::string index = single + ".index.json";
  if (is_listed(path / single)) return read_header(path / single);
  if (is_listed(path / index)) return read_index(path / index);

  const bool pickled =
      is_listed(path / "pytorch_model.bin") || is_listed(path / "pytorch_model.bin.index.json");
  fail(ErrorCode::io, "the folder {} has neither {} nor {}{}", path.string(), single, index,
       pickled ? "; meshard does not open PyTorch pickles, so convert them to safetensors" : "");
}

}  // namespace meshard::detail
