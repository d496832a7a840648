#pragma once

#include <cstddef>

namespace meshard::detail {

/// A small number that no other living thread has. A thread that ends passes its number on.
std::size_t thread_index();

}  // namespace meshard::detail
