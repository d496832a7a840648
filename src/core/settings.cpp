#include "core/settings.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <numeric>
#include <span>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kVariablePrefix = "MESHARD_";
constexpr std::size_t kMinChunkBytes = 64;
constexpr std::size_t kMaxChunkBytes = std::size_t{1} << 28;
constexpr std::size_t kMaxStagingBytes = std::size_t{1} << 36;
constexpr std::size_t kMaxTraceEvents = 5'000'000;
constexpr double kMaxPretendedCores = 1024;

// In the order of the enumerators.
constexpr std::array<std::string_view, 3> kProgressModes = {"auto", "thread", "caller"};
constexpr std::array<std::string_view, 5> kLogLevels = {"off", "error", "warn", "info", "debug"};
constexpr std::array<std::string_view, 4> kThreadLevels = {"single", "funneled", "serialized",
                                                           "multiple"};
constexpr std::array<std::string_view, 3> kNetworks = {"auto", "fast", "tcp"};
constexpr std::array<std::string_view, 4> kSwitchPositions = {"off", "on", "0", "1"};
constexpr std::array<std::string_view, 5> kSwitchPositionsOrAuto = {"off", "on", "0", "1", "auto"};

class Variable {
 public:
  explicit Variable(const char* name) : name_(name) {
    if (const char* value = std::getenv(name)) value_ = value;
  }

  explicit operator bool() const { return !value_.empty(); }

  void read(std::chrono::duration<double>& field) const {
    field =
        value_ == "off"
            ? kNoTimeout
            : std::chrono::duration<double>(parse<double>(value_, "a number of seconds, or off"));
  }
  void read(std::size_t& field) const {
    field = parse<std::size_t>(value_,
                               name_.ends_with("BYTES") ? "a number of bytes" : "a whole number");
  }
  void read(std::optional<int>& field) const { field = parse<int>(value_, "the number of a GPU"); }
  void read(std::string& field) const { field = value_; }
  void read(bool& field) const { field = choice(kSwitchPositions) % 2 == 1; }
  void read(std::optional<bool>& field) const {
    const int position = choice(kSwitchPositionsOrAuto);
    field = value_ == "auto" ? std::nullopt : std::optional(position % 2 == 1);
  }
  void read(ProgressMode& field) const {
    field = static_cast<ProgressMode>(choice(kProgressModes));
  }
  void read(ThreadLevel& field) const { field = static_cast<ThreadLevel>(choice(kThreadLevels)); }
  void read(Network& field) const { field = static_cast<Network>(choice(kNetworks)); }
  void read(LogLevel& field) const { field = static_cast<LogLevel>(choice(kLogLevels)); }
  void read(std::vector<int>& field) const {
    field.clear();
    for (const std::string_view piece : split(value_, ',')) {
      field.push_back(parse<int>(piece, "integers with commas between"));
    }
  }

 private:
  [[nodiscard]] int choice(std::span<const std::string_view> names) const {
    const auto found = std::ranges::find(names, value_);
    if (found == names.end()) reject("one of " + join(names));
    return static_cast<int>(found - names.begin());
  }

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

std::string as_text(std::chrono::duration<double> value) {
  return value == kNoTimeout ? "off" : fmt::format("{}", value.count());
}
std::string as_text(std::size_t value) {
  return value == std::numeric_limits<std::size_t>::max() ? "" : std::to_string(value);
}
std::string as_text(std::optional<int> value) { return value ? std::to_string(*value) : ""; }
std::string as_text(const std::string& value) { return value; }
std::string as_text(bool value) { return value ? "on" : "off"; }
std::string as_text(std::optional<bool> value) { return value ? as_text(*value) : "auto"; }
std::string as_text(ProgressMode value) {
  return std::string(kProgressModes.at(static_cast<std::size_t>(value)));
}
std::string as_text(ThreadLevel value) {
  return std::string(kThreadLevels.at(static_cast<std::size_t>(value)));
}
std::string as_text(Network value) {
  return std::string(kNetworks.at(static_cast<std::size_t>(value)));
}
std::string as_text(LogLevel value) {
  return std::string(kLogLevels.at(static_cast<std::size_t>(value)));
}
std::string as_text(const std::vector<int>& value) { return join(value, ","); }

/// Calls `visit` with the variable and the field of each setting.
template <class Options, class Visit>
void for_each_setting(Options& options, const Visit& visit) {
  visit("MESHARD_TIMEOUT", options.timeout);
  visit("MESHARD_PROGRESS", options.progress);
  visit("MESHARD_THREAD_LEVEL", options.thread_level);
  visit("MESHARD_LOG", options.log);
  visit("MESHARD_CHECK", options.check);
  visit("MESHARD_FLIGHT_RECORD", options.flight_record);
  visit("MESHARD_TRACE", options.trace);
  visit("MESHARD_TRACE_EVENTS", options.trace_events);
  visit("MESHARD_CHUNK_BYTES", options.chunk_bytes);
  visit("MESHARD_SHM_BYTES", options.shm_bytes);
  visit("MESHARD_SINGLE_COPY", options.single_copy);
  visit("MESHARD_NETWORK", options.network);
  visit("MESHARD_ALGORITHMS", options.algorithms);
  visit("MESHARD_GPU", options.gpu);
  visit("MESHARD_GPU_STAGING_BYTES", options.gpu_staging_bytes);
  visit("MESHARD_GPU_TIMING", options.gpu_timing);
  visit("MESHARD_GPU_WINDOWS", options.gpu_windows);
  visit("MESHARD_GPU_PEERS", options.gpu_peers);
  visit("MESHARD_PRETEND_NODES", options.pretend_nodes);
  visit("MESHARD_PRETEND_TOPOLOGY", options.pretend_topology);
}

/// The letters to add, drop or change, whatever their case.
std::size_t edits_between(std::string_view typed, std::string_view meant) {
  std::vector<std::size_t> row(meant.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : typed) {
    const int capital = std::toupper(static_cast<unsigned char>(letter));
    std::size_t diagonal = row[0]++;
    for (std::size_t at = 1; at < row.size(); ++at) {
      const std::size_t changed = diagonal + (capital == meant[at - 1] ? 0 : 1);
      diagonal = row[at];
      row[at] = std::min({changed, row[at] + 1, row[at - 1] + 1});
    }
  }
  return row.back();
}

void refuse_misspelt_variables() {
  for (const std::string& typed : unknown_variables()) {
    for (const SettingValue& setting : list_settings({})) {
      const std::size_t letters = setting.variable.size() - kVariablePrefix.size();
      if (edits_between(typed, setting.variable) <= (letters < 7 ? 1U : 2U)) {
        refuse("{} is set, but is no setting; did you mean {}?", typed, setting.variable);
      }
    }
  }
}

void check_pretended(const std::vector<int>& topology) {
  double cores = 1;
  for (const int count : topology) cores *= std::max(count, 0);
  if (topology.empty() || (topology.size() == 4 && cores >= 1 && cores <= kMaxPretendedCores))
    return;
  refuse(
      "the pretended topology (MESHARD_PRETEND_TOPOLOGY) is \"{}\", but must count packages, "
      "domains, caches and cores, as in 2,2,2,8, and have 1 to {} cores in all",
      as_text(topology), kMaxPretendedCores);
}

void check_ranges(const ContextOptions& options) {
  check_timeout(options.timeout, "the timeout (MESHARD_TIMEOUT)");
  if (options.end_timeout) check_timeout(*options.end_timeout, "the timeout of the context's end");
  if (options.chunk_bytes < kMinChunkBytes || options.chunk_bytes > kMaxChunkBytes) {
    refuse("the chunk size (MESHARD_CHUNK_BYTES) is {} bytes, but must be from {} to {}",
           options.chunk_bytes, kMinChunkBytes, kMaxChunkBytes);
  }
  if (options.gpu_staging_bytes > kMaxStagingBytes) {
    refuse(
        "the GPU's staging memory (MESHARD_GPU_STAGING_BYTES) is {} bytes, but must be at most {}",
        options.gpu_staging_bytes, kMaxStagingBytes);
  }
  if (options.trace_events == 0 || options.trace_events > kMaxTraceEvents) {
    refuse("the trace's length (MESHARD_TRACE_EVENTS) is {} events, but must be from 1 to {}",
           options.trace_events, kMaxTraceEvents);
  }
  if (options.thread_level < ThreadLevel::single || options.thread_level > ThreadLevel::multiple)
    refuse("the thread level is unknown");
  if (options.network < Network::automatic || options.network > Network::tcp)
    refuse("the kind of network is unknown");
  check_pretended(options.pretend_topology);
  if (options.device > Device::cuda) refuse("the context's device is unknown");
}

}  // namespace

void check_timeout(std::chrono::duration<double> timeout, std::string_view role) {
  if (const double seconds = timeout.count();
      !(seconds > 0 && seconds <= 1e9) && timeout != kNoTimeout) {
    refuse("{} is {} seconds, but must be above 0 and at most 1e9, or be turned off", role,
           seconds);
  }
}

ContextOptions resolve_settings(ContextOptions options) {
  refuse_misspelt_variables();
  for_each_setting(options, [](const char* name, auto& field) {
    if (const Variable variable{name}) variable.read(field);
  });
  check_ranges(options);
  return options;
}

std::vector<std::string> unknown_variables() {
  const std::vector<SettingValue> known = list_settings({});
  std::vector<std::string> unknown;
  for (const char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string_view name = text.substr(0, text.find('='));
    if (edits_between(name.substr(0, kVariablePrefix.size()), kVariablePrefix) > 0) continue;
    // Module systems and CMake say with these where a package lies.
    const bool locates = name.ends_with("_ROOT") || name.ends_with("_DIR") ||
                         name.ends_with("_HOME") || name.ends_with("_VERSION");
    const bool is_for_python = name == "MESHARD_REPLACE_GLOO" || name == "MESHARD_MPIEXEC";
    if (!locates && !is_for_python &&
        std::ranges::count(known, name, &SettingValue::variable) == 0) {
      unknown.emplace_back(name);
    }
  }
  std::ranges::sort(unknown);
  return unknown;
}

std::vector<SettingValue> list_settings(const ContextOptions& settings) {
  std::vector<SettingValue> values;
  for_each_setting(settings, [&](const char* name, const auto& field) {
    values.push_back({.variable = name,
                      .value = as_text(field),
                      .from_environment = static_cast<bool>(Variable(name))});
  });
  return values;
}

std::string describe_shared_settings(const ContextOptions& settings) {
  return fmt::format(
      "device {}\nMESHARD_CHUNK_BYTES={}\nMESHARD_GPU_STAGING_BYTES={}\nMESHARD_PRETEND_NODES={}\n"
      "MESHARD_CHECK={}\nMESHARD_GPU_TIMING={}\nMESHARD_GPU_WINDOWS={}\nMESHARD_TRACE {}\n"
      "MESHARD_NETWORK={}\nMESHARD_ALGORITHMS={}\nMESHARD_PRETEND_TOPOLOGY={}\n"
      "MESHARD_GPU_PEERS={}",
      name_of(settings.device), settings.chunk_bytes, settings.gpu_staging_bytes,
      as_text(settings.pretend_nodes), as_text(settings.check), as_text(settings.gpu_timing),
      as_text(settings.gpu_windows), settings.trace.empty() ? "not set" : "set",
      as_text(settings.network), settings.algorithms, as_text(settings.pretend_topology),
      as_text(settings.gpu_peers));
}

}  // namespace meshard::detail
