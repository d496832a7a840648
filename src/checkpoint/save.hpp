#pragma once

#include <functional>

#include "checkpoint/contents.hpp"
#include "core/log.hpp"
#include "meshard/save.hpp"

namespace meshard::detail {

/// What a series does on rank 0, before a save and around its commit.
struct Chores {
  std::function<void(const Log&)> before{};
  std::function<void(const Log&, const std::filesystem::path& staging)> before_commit{};
  std::function<void(const Log&)> after_commit{};
};

void save_now(Contents& contents, const std::filesystem::path& path, const SaveOptions& options,
              const Chores& chores);
PendingSave save_later(Contents& contents, const std::filesystem::path& path,
                       const SaveOptions& options, const Chores& chores);

}  // namespace meshard::detail
