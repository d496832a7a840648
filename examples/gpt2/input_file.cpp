#include "input_file.hpp"

#include <cerrno>
#include <string>
#include <system_error>

#include "bad_input.hpp"

namespace gpt2 {

std::ifstream open_input(const std::filesystem::path& path) {
  std::error_code error;
  if (!std::filesystem::is_regular_file(path, error)) {
    bad_input("cannot open {}: {}", path.string(),
              error ? error.message() : "it is not a regular file");
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) bad_input("cannot open {}: {}", path.string(), std::generic_category().message(errno));

  std::string start(32, '\0');
  file.read(start.data(), std::ssize(start));
  if (start.starts_with("version https://git-lfs")) {
    bad_input("{} is a Git LFS pointer, not the data itself; fetch that with \"git lfs pull\"",
              path.string());
  }
  file.clear();
  file.seekg(0);
  return file;
}

}  // namespace gpt2
