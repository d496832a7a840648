#include "checkpoint/files/catalog.hpp"

#include <algorithm>

#include "checkpoint/files/checksum.hpp"
#include "checkpoint/files/folder.hpp"
#include "checkpoint/files/json_file.hpp"
#include "checkpoint/files/plain_folder.hpp"
#include "core/bytes.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

namespace fs = std::filesystem;

template <class... Args>
[[noreturn]] void reject_manifest(const Catalog& catalog, fmt::format_string<Args...> text,
                                  Args&&... args) {
  fail(ErrorCode::bad_file, "{} does not fit its files: {}",
       (catalog.folder / kManifestName).string(),
       format_printable(text, std::forward<Args>(args)...));
}

StoredTensors read_listed_files(const Catalog& catalog, const Manifest& manifest,
                                const Manifest::Section& section) {
  StoredTensors all;
  for (const std::string& name : section.files) {
    check_size(catalog.folder, manifest, name);
    const Manifest::Listed& listed = manifest.files.at(name);
    const File file(catalog.folder / name);
    const std::string header =
        listed.header_bytes <= 2 * kLongestHeader ? file.read_text(0, listed.header_bytes) : "";
    if (header.size() != listed.header_bytes || checksum_of(header) != listed.header_checksum)
      reject(file, "is damaged: its header does not match its checksum");
    constexpr std::size_t kLength = sizeof(std::uint64_t);
    if (header.size() < kLength ||
        std::cmp_not_equal(ByteReader(header).number(), header.size() - kLength))
      reject_manifest(catalog, "the header of {} has another length", name);
    StoredTensors tensors = parse_header(file, header.substr(kLength));
    for (const auto& [key, tensor] : tensors) {
      // No element may lie in two blocks.
      if (tensor.dtype && tensor.begin % size_of(*tensor.dtype) != 0) {
        reject_manifest(catalog, "\"{}\" is not aligned", key);
      }
    }
    all.merge(tensors);
    if (!tensors.empty()) reject_manifest(catalog, "two hold \"{}\"", tensors.begin()->first);
  }
  return all;
}

StoredTensor& listed_tensor(const Catalog& catalog, StoredTensors& tensors,
                            const std::string& name) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) reject_manifest(catalog, "none holds \"{}\"", name);
  return found->second;
}

/// Other tensors of the same length take the same counts, so that a load keeps their rows together.
void apply_row_counts(const Catalog& catalog, const Manifest::Section& section,
                      StoredTensors& tensors) {
  std::map<std::int64_t, decltype(StoredTensor::row_counts)> by_length;
  for (const auto& [name, counts] : section.rows) {
    StoredTensor& tensor = listed_tensor(catalog, tensors, name);
    if (tensor.shape.empty() || std::ranges::count(counts, -1) > 0 ||
        !add_up_to(counts, tensor.shape[0])) {
      reject_manifest(catalog, "the ranks' rows of \"{}\" do not add up to its shape [{}]", name,
                      join(tensor.shape));
    }
    tensor.is_rows = true;
    tensor.row_counts = std::make_shared<const std::vector<std::int64_t>>(counts);
    by_length.try_emplace(tensor.shape[0], tensor.row_counts);
  }
  for (auto& [name, tensor] : tensors) {
    if (!tensor.row_counts && !tensor.shape.empty() && by_length.contains(tensor.shape[0]))
      tensor.row_counts = by_length.at(tensor.shape[0]);
  }
}

void apply_metadata(const Catalog& catalog, const Manifest::Section& section, StoredTensors& extras,
                    StoredTensors& tensors) {
  for (const std::string& name : section.c128) {
    StoredTensor& tensor = listed_tensor(catalog, tensors, name);
    if (tensor.dtype != DType::f64 || tensor.shape.empty() || tensor.shape.back() != 2 ||
        tensor.begin % size_of(DType::c128) != 0) {
      reject_manifest(catalog, "\"{}\" holds no complex numbers", name);
    }
    tensor.shape.pop_back();
    tensor.dtype = DType::c128;
    tensor.dtype_name = "C128";
  }
  apply_row_counts(catalog, section, tensors);
  for (const auto& [alias, name] : section.aliases) {
    tensors.emplace(alias, listed_tensor(catalog, tensors, name)).first->second.is_alias = true;
  }
  for (const auto& [name, sizes] : section.extra_state) {
    StoredTensor& extra = tensors[name] = listed_tensor(catalog, extras, name);
    extra.rank_sizes = sizes;
    if (!sizes.empty() && !add_up_to(sizes, extra.bytes)) {
      reject_manifest(catalog, "the ranks' sizes of \"{}\" do not add up", name);
    }
  }
}

void read_by_manifest(Catalog& catalog, Manifest of_folder,
                      const std::vector<std::string>& wanted) {
  const Manifest& manifest = catalog.manifest.emplace(std::move(of_folder));
  std::vector<std::string> names;
  StoredTensors extras;
  for (const auto& [name, section] : manifest.sections) {
    if (name == kExtraSection) continue;
    names.push_back(name);
    if (!wanted.empty() && std::ranges::count(wanted, name) == 0) continue;
    if (extras.empty() && !section.extra_state.empty() &&
        manifest.sections.contains(kExtraSection)) {
      extras = read_listed_files(catalog, manifest, manifest.sections.at(kExtraSection));
    }
    catalog.sections[name] = read_listed_files(catalog, manifest, section);
    apply_metadata(catalog, section, extras, catalog.sections[name]);
  }
  if (catalog.sections.empty() && !wanted.empty()) {
    fail(ErrorCode::bad_file, "{} has no section {}, but only {}", catalog.folder.string(),
         join(wanted, " or "), join(names));
  }
}

/// A section's folder, index or file has the checksums of its checkpoint too. Says whether the
/// path is one of those, in that checkpoint.
bool read_part_of(Catalog& catalog, const fs::path& checkpoint, const fs::path& part,
                  const std::string& as_section) {
  if (!is_listed(checkpoint / kManifestName)) return false;
  const Manifest manifest = read_manifest(checkpoint);
  for (const auto& [section, listed] : manifest.sections) {
    const std::string stem = manifest.stem_of(section);
    const bool is_whole = part == index_name_of(stem) || part == fs::path(stem).parent_path();
    if (section == kExtraSection ||
        (!is_whole && std::ranges::count(listed.files, part.native()) == 0))
      continue;
    catalog.folder = checkpoint;
    catalog.is_part = true;
    read_by_manifest(catalog, manifest, {section});
    StoredTensors tensors = std::move(catalog.sections.extract(section).mapped());
    std::erase_if(tensors, [&](const auto& each) {
      return is_whole ? each.first.ends_with(kExtraSuffix) : each.second.file != checkpoint / part;
    });
    catalog.sections[as_section] = std::move(tensors);
    return true;
  }
  return false;
}

bool read_part_by_manifest(Catalog& catalog, const fs::path& given, const std::string& as_section) {
  std::error_code error;
  fs::path path = fs::absolute(given, error).lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  // Past a link, ".." leads elsewhere than its spelling says.
  if (error || !fs::equivalent(given, path, error)) return false;
  const fs::path folder = path.parent_path();
  return read_part_of(catalog, folder, path.filename(), as_section) ||
         (is_identifier(folder.filename().string()) &&
          read_part_of(catalog, folder.parent_path(), folder.filename() / path.filename(),
                       as_section));
}

}  // namespace

bool add_up_to(const std::vector<std::int64_t>& rank_sizes, std::uint64_t bytes) {
  for (const std::int64_t size : rank_sizes) {
    if (size < -1 || std::cmp_greater(size, bytes)) return false;
    bytes -= std::max<std::int64_t>(size, 0);
  }
  return bytes == 0;
}

bool lacks_its_manifest(const Catalog& catalog) {
  return !catalog.manifest && !catalog.folder.empty() &&
         std::ranges::any_of(catalog.sections, [](const auto& section) {
           return !section.second.empty() && section.second.begin()->second.by_meshard;
         });
}

Catalog read_catalog(const fs::path& path, const std::vector<std::string>& sections) {
  if (path.empty()) refuse("the checkpoint's path is empty");
  const fs::path found = folder_to_read(path);
  Catalog catalog;
  std::error_code ignored;
  const bool is_folder = fs::is_directory(found, ignored);
  const std::string section = sections.empty() ? "model" : sections[0];
  if (is_folder && is_listed(found / kManifestName)) {
    catalog.folder = found;
    read_by_manifest(catalog, read_manifest(found), sections);
  } else if (sections.size() > 1 && fs::is_regular_file(path, ignored)) {
    refuse("{} is one file, but a state of {} sections needs a folder", path.string(),
           sections.size());
  } else if (sections.size() <= 1 && read_part_by_manifest(catalog, path, section)) {
    return catalog;
  } else if (is_folder) {
    catalog.folder = found;
    catalog.sections = read_plain_folder(found, sections);
  } else {
    catalog.sections[section] = read_plain_file(path);
  }
  return catalog;
}

}  // namespace meshard::detail
