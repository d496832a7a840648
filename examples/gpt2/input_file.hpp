#pragma once

#include <filesystem>
#include <fstream>

namespace gpt2 {

/// Opens a regular file to read bytes from. Throws if it cannot, or if it is a Git LFS pointer.
std::ifstream open_input(const std::filesystem::path& path);

}  // namespace gpt2
