#include "core/settings.hpp"

#include <array>
#include <cstdlib>
#include <string_view>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kMinChunkBytes = 64;
constexpr std::size_t kMaxChunkBytes = std::size_t{1} << 28;
constexpr std::size_t kMaxStagingBytes = std::size_t{1} << 36;

class Variable {
 public:
  explicit Variable(const char* name) : name_(name) {
    if (const char* value = std::getenv(name)) value_ = value;
  }

  explicit operator bool() const { return !value_.empty(); }

  template <class Number>
  [[nodiscard]] Number number(std::string_view expected) const {
    return parse<Number>(value_, expected);
  }

  [[nodiscard]] std::vector<int> integers() const {
    std::vector<int> values;
    for (const std::string_view piece : split(value_, ',')) {
      values.push_back(parse<int>(piece, "integers with commas between"));
    }
    return values;
  }

  /// `names` are in the order of the enumerators.
  template <class Enum>
  [[nodiscard]] Enum choice(std::initializer_list<std::string_view> names) const {
    int index = 0;
    for (const std::string_view name : names) {
      if (name == value_) return static_cast<Enum>(index);
      ++index;
    }
    reject("one of " + join(names));
  }

 private:
  template <class Number>
  [[nodiscard]] Number parse(std::string_view text, std::string_view expected) const {
    const auto value = parse_number<Number>(text);
    if (!value) reject(expected);
    return *value;
  }

  [[noreturn]] void reject(std::string_view expected) const {
    refuse("{} is \"{}\", but must be {}", name_, value_, expected);
  }

  std::string_view name_;
  std::string_view value_;
};

void apply_environment(ContextOptions& options) {
  if (const Variable timeout{"MESHARD_TIMEOUT"}) {
    options.timeout = std::chrono::duration<double>(timeout.number<double>("a number of seconds"));
  }
  if (const Variable progress{"MESHARD_PROGRESS"}) {
    options.progress = progress.choice<ProgressMode>({"auto", "thread", "caller"});
  }
  if (const Variable log{"MESHARD_LOG"}) {
    options.log = log.choice<LogLevel>({"off", "warn", "info", "debug"});
  }
  if (const Variable chunk{"MESHARD_CHUNK_BYTES"}) {
    options.chunk_bytes = chunk.number<std::size_t>("a number of bytes");
  }
  if (const Variable gpu{"MESHARD_GPU"}) options.gpu = gpu.number<int>("the number of a GPU");
  if (const Variable staging{"MESHARD_GPU_STAGING_BYTES"}) {
    options.gpu_staging_bytes = staging.number<std::size_t>("a number of bytes");
  }
  if (const Variable shm{"MESHARD_SHM_BYTES"}) {
    options.shm_bytes = shm.number<std::size_t>("a number of bytes");
  }
  if (const Variable single{"MESHARD_SINGLE_COPY"}) {
    options.single_copy = single.choice<bool>({"off", "on"});
  }
  if (const Variable nodes{"MESHARD_PRETEND_NODES"}) options.pretend_nodes = nodes.integers();
}

}  // namespace

ContextOptions resolve_settings(ContextOptions options) {
  apply_environment(options);
  const double seconds = options.timeout.count();
  if (!(seconds > 0 && seconds <= 1e9)) {
    refuse("the timeout (MESHARD_TIMEOUT) is {} seconds, but must be above 0 and at most 1e9",
           seconds);
  }
  if (options.chunk_bytes < kMinChunkBytes || options.chunk_bytes > kMaxChunkBytes) {
    refuse("the chunk size (MESHARD_CHUNK_BYTES) is {} bytes, but must be from {} to {}",
           options.chunk_bytes, kMinChunkBytes, kMaxChunkBytes);
  }
  if (options.gpu_staging_bytes > kMaxStagingBytes) {
    refuse(
        "the GPU's staging memory (MESHARD_GPU_STAGING_BYTES) is {} bytes, but must be at most {}",
        options.gpu_staging_bytes, kMaxStagingBytes);
  }
  if (options.device > Device::cuda) refuse("the context's device is unknown");
  return options;
}

std::string describe_shared_settings(const ContextOptions& settings) {
  return fmt::format(
      "device {}\nMESHARD_CHUNK_BYTES={}\nMESHARD_GPU_STAGING_BYTES={}\nMESHARD_PRETEND_NODES={}",
      name_of(settings.device), settings.chunk_bytes, settings.gpu_staging_bytes,
      join(settings.pretend_nodes, ","));
}

}  // namespace meshard::detail
