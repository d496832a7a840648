#include "core/log.hpp"

#include <cstdio>
#include <mutex>
#include <set>

#include "core/text.hpp"

namespace meshard::detail {
namespace {

bool is_first_time(const std::string& warning) {
  struct Written {
    std::mutex mutex;
    std::set<std::uint64_t> fingerprints;
  };
  // Never destroyed, because a save in the background may warn while the process exits.
  static auto* const written = new Written();
  const std::lock_guard lock(written->mutex);
  return written->fingerprints.insert(fingerprint(warning)).second;
}

}  // namespace

void Log::print(LogLevel level, const std::string& text) const {
  if (level == LogLevel::warn && !is_first_time(text)) return;
  // One write a line, so that the lines of different ranks do not mix.
  std::fputs(fmt::format("meshard: {}: {}\n", speaker_, text).c_str(), stderr);
}

}  // namespace meshard::detail
