#include "meshard/load.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "checkpoint/catalog.hpp"
#include "checkpoint/file.hpp"
#include "checkpoint/sections.hpp"
#include "comm/runtime.hpp"
#include "core/access.hpp"
#include "core/text.hpp"
#include "core/views.hpp"
#include "layout/boxes.hpp"
#include "meshard/cast.hpp"

namespace meshard {
namespace detail {
namespace {

// Data that needs a cast passes through this much memory, which stays in the cache.
constexpr std::size_t kBounceBytes = std::size_t{256} * 1024;

// Data for a GPU is put together in this much host memory, and then copied.
constexpr std::size_t kUploadBytes = std::size_t{4} << 20;

struct Reading {
  StoredTensor source;
  DType source_dtype;
  StateEntry target;
};

/// What a load will do on this rank. Making it writes nothing.
struct LoadPlan {
  std::vector<Reading> transfers;
  LoadReport report;
  std::string description;
};

std::string list_names(const std::vector<std::string>& names) {
  constexpr std::size_t kShown = 4;
  std::string text = join(std::span(names).first(std::min(names.size(), kShown)));
  if (names.size() > kShown) text += fmt::format(" and {} more", names.size() - kShown);
  return text;
}

void check_entry(const StateEntry& entry) {
  check_view(entry.data, fmt::format("data of \"{}\"", entry.name));
  static_cast<void>(element_count(entry.shape));
  std::size_t count = 0;
  for (const Box& box : entry.boxes) {
    if (!lies_inside(box, entry.shape)) {
      refuse("the state's \"{}\" has a box of [{}] at [{}], which is not inside its shape [{}]",
             entry.name, join(box.shape), join(box.offset), join(entry.shape));
    }
    count += element_count(box.shape);
  }
  if (count != entry.data.count()) {
    refuse("the state's \"{}\" has boxes of {} elements, but data of {}", entry.name, count,
           entry.data.count());
  }
}

Reading match(const std::string& stored_name, const StoredTensor& source, StateEntry target) {
  if (source.shape != target.shape) {
    fail(ErrorCode::bad_file, "{} holds \"{}\" with the shape [{}], but [{}] is needed",
         source.file.string(), stored_name, join(source.shape), join(target.shape));
  }
  const DType wanted = target.data.dtype();
  if (!source.dtype || !castable(*source.dtype, wanted)) {
    fail(ErrorCode::bad_file, "{} holds \"{}\" as {}, which cannot be read as {}",
         source.file.string(), stored_name, source.dtype_name, name_of(wanted));
  }
  return {.source = source, .source_dtype = *source.dtype, .target = std::move(target)};
}

/// Each name that the state would use, with the name in the files.
std::map<std::string, std::string> rename_all(const StoredTensors& stored,
                                              const LoadOptions& options) {
  std::map<std::string, std::string> names;
  for (const auto& [stored_name, tensor] : stored) {
    const std::optional<std::string> name =
        options.rename ? options.rename(stored_name) : stored_name;
    if (!name) continue;
    if (const auto [first, is_new] = names.emplace(*name, stored_name); !is_new) {
      fail(ErrorCode::bad_file, R"({} holds "{}", but it and "{}" both stand for "{}")",
           tensor.file.string(), stored_name, first->second, *name);
    }
  }
  return names;
}

void plan_section(const std::string& section, Stateful& owner, const std::filesystem::path& path,
                  const LoadOptions& options, LoadPlan& plan) {
  const StoredTensors stored = read_catalog(path, section);
  std::map<std::string, std::string> unclaimed = rename_all(stored, options);
  std::set<std::string> seen;
  for (StateEntry& entry : owner.state_entries()) {
    check_entry(entry);
    if (!seen.insert(entry.name).second) {
      refuse(R"(the section "{}" has two entries "{}")", section, entry.name);
    }
    const auto claim = unclaimed.extract(entry.name);
    plan.description += fmt::format("{}: {} [{}]{}\n", section, entry.name, join(entry.shape),
                                    claim ? "" : ", not in its files");
    if (claim) {
      plan.transfers.push_back(match(claim.mapped(), stored.at(claim.mapped()), std::move(entry)));
    } else {
      plan.report.missing.push_back(entry.name);
    }
  }
  for (const auto& [name, stored_name] : unclaimed) plan.report.unexpected.push_back(stored_name);
}

void check_complete(const LoadReport& report, const std::filesystem::path& path) {
  std::vector<std::string> faults;
  if (!report.missing.empty()) faults.push_back("it lacks " + list_names(report.missing));
  if (!report.unexpected.empty()) {
    faults.push_back("it has the unexpected " + list_names(report.unexpected));
  }
  if (!faults.empty()) {
    fail(ErrorCode::bad_file, "{} does not hold the expected tensors: {}", path.string(),
         join(faults, "; "));
  }
}

void read_into(const File& file, std::uint64_t offset, DType stored_dtype, View target,
               std::span<std::byte> bounce) {
  if (stored_dtype == target.dtype()) {
    file.read(offset, {static_cast<std::byte*>(target.data()), target.bytes()});
    return;
  }
  const std::size_t element = size_of(stored_dtype);
  const std::size_t chunk = bounce.size() / element;
  for (std::size_t done = 0; done < target.count(); done += chunk) {
    const std::size_t count = std::min(chunk, target.count() - done);
    file.read(offset + (done * element), bounce.first(count * element));
    meshard::cast(ConstView(bounce.data(), count, stored_dtype), target.slice(done, count));
  }
}

void read_onto_gpu(const File& file, std::uint64_t offset, DType stored_dtype, View target,
                   std::span<std::byte> bounce, std::vector<std::byte>& upload) {
  upload.resize(kUploadBytes);
  const std::size_t chunk = upload.size() / size_of(target.dtype());
  for (std::size_t done = 0; done < target.count(); done += chunk) {
    const View piece = clamp(target, done, chunk);
    const View on_host(upload.data(), piece.count(), piece.dtype());
    read_into(file, offset + (done * size_of(stored_dtype)), stored_dtype, on_host, bounce);
    meshard::cast(on_host, piece);
  }
}

/// Returns the bytes read.
std::size_t run_transfers(std::vector<Reading>& transfers) {
  // In file order, so that each file is opened once and read forwards.
  std::sort(transfers.begin(), transfers.end(), [](const Reading& left, const Reading& right) {
    return std::tie(left.source.file, left.source.begin) <
           std::tie(right.source.file, right.source.begin);
  });
  std::vector<std::byte> bounce(kBounceBytes);
  std::vector<std::byte> upload;
  std::unique_ptr<File> file;
  std::size_t bytes = 0;
  for (const Reading& transfer : transfers) {
    const StateEntry& target = transfer.target;
    if (target.data.count() == 0) continue;
    if (!file || file->name() != transfer.source.file) {
      file = std::make_unique<File>(transfer.source.file);
    }
    const std::size_t element = size_of(transfer.source_dtype);
    std::size_t filled = 0;
    for_each_range(target.shape, target.boxes, [&](FlatRange range) {
      const std::uint64_t offset = transfer.source.begin + (range.begin * element);
      const View run = target.data.slice(filled, range.count);
      if (run.device() == Device::host) {
        read_into(*file, offset, transfer.source_dtype, run, bounce);
      } else {
        read_onto_gpu(*file, offset, transfer.source_dtype, run, bounce, upload);
      }
      filled += range.count;
    });
    bytes += filled * element;
  }
  return bytes;
}

}  // namespace
}  // namespace detail

LoadReport load(const StateDict& state, const std::filesystem::path& path,
                const LoadOptions& options) {
  const auto& contents = detail::Access::state(state);
  const auto& sections = contents.sections;
  detail::Runtime& runtime = detail::Access::state(contents.group).runtime();
  detail::SetupChannel& setup = detail::Access::state(contents.group).setup();

  detail::LoadPlan plan;
  setup.all_or_none("checking a checkpoint", [&] {
    std::error_code ignored;
    if (sections.empty()) detail::refuse("the state has no sections to load; add one first");
    if (sections.size() > 1 && std::filesystem::is_regular_file(path, ignored)) {
      detail::refuse("{} is one file, but a state of {} sections needs a folder", path.string(),
                     sections.size());
    }
    for (const auto& section : sections) {
      detail::plan_section(section.name, *section.owner, path, options, plan);
    }
    for (const detail::Reading& transfer : plan.transfers) {
      const StateEntry& target = transfer.target;
      runtime.check_place(target.data, fmt::format("data of \"{}\"", target.name));
    }
    if (options.strict) detail::check_complete(plan.report, path);
  });
  setup.agree("loading a checkpoint", plan.description);
  setup.all_or_none("preparing a load", [&] {
    for (const auto& section : sections) section.owner->before_load();
  });
  setup.all_or_none("reading a checkpoint", [&] {
    try {
      plan.report.bytes_read = detail::run_transfers(plan.transfers);
    } catch (const Error& error) {
      detail::fail(error.code(), "{}; the state is now partly overwritten", error.what());
    }
  });
  return std::move(plan.report);
}

}  // namespace meshard
