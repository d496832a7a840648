#include "checkpoint/files/catalog.hpp"

#include <algorithm>
#include <set>

#include "checkpoint/files/checksum.hpp"
#include "checkpoint/files/folder.hpp"
#include "checkpoint/files/json_file.hpp"
#include "checkpoint/files/steps.hpp"
#include "checkpoint/files/torch_shards.hpp"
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
    if (listed.header_bytes > 2 * kLongestHeader ||
        checksum_of(file.read_text(0, listed.header_bytes)) != listed.header_checksum) {
      reject(file, "is damaged: its header does not match its checksum");
    }
    StoredTensors tensors = read_header(file.name());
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

void apply_notes(const Catalog& catalog, const Manifest::Section& section, StoredTensors& extras,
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

void read_by_manifest(Catalog& catalog, const std::vector<std::string>& wanted) {
  const Manifest& manifest = catalog.manifest.emplace(read_manifest(catalog.folder));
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
    apply_notes(catalog, section, extras, catalog.sections[name]);
  }
  if (catalog.sections.empty() && !wanted.empty()) {
    fail(ErrorCode::bad_file, "{} has no section {}, but only {}", catalog.folder.string(),
         join(wanted, " or "), join(names));
  }
}

/// One file of a checkpoint has its checksums too. Says whether it is one.
bool read_part_by_manifest(Catalog& catalog, const fs::path& path, const std::string& as_section) {
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  if (!is_listed(folder / kManifestName)) return false;
  const std::string name = path.filename();
  for (const auto& [section, listed] : read_manifest(folder).sections) {
    const bool is_index = name == index_name_of(section);
    if (section == kExtraSection || (!is_index && std::ranges::count(listed.files, name) == 0))
      continue;
    catalog.folder = folder;
    read_by_manifest(catalog, {section});
    StoredTensors tensors = std::move(catalog.sections.extract(section).mapped());
    std::erase_if(tensors, [&](const auto& each) {
      return is_index ? each.first.ends_with(kExtraSuffix) : each.second.file != folder / name;
    });
    catalog.sections[as_section] = std::move(tensors);
    return true;
  }
  return false;
}

StoredTensors read_torch_shards(const fs::path& folder, const std::vector<std::string>& names) {
  std::vector<StoredTensors> files;
  for (const std::string& name : names) {
    if (is_torch_shard(name)) files.push_back(read_header(folder / name));
  }
  return join_pieces(std::move(files), folder);
}

/// One shard's file alone must not pass for whole tensors.
StoredTensors read_one_file(const fs::path& path) {
  StoredTensors tensors = path.extension() == ".json" ? read_index(path) : read_header(path);
  if (std::ranges::all_of(tensors, [](const auto& each) { return each.second.corner.empty(); })) {
    return tensors;
  }
  return join_pieces({std::move(tensors)}, path);
}

[[noreturn]] void refuse_folder(const fs::path& folder, const std::vector<std::string>& names,
                                const std::string& section) {
  std::string hint;
  for (const std::string& name : names) {
    const std::set<fs::path> pickles = {".bin", ".pt", ".pth", ".distcp"};
    if (step_of(name)) {
      hint = fmt::format("; it is a series, so name one of its steps, such as {}", name);
    } else if (pickles.contains(fs::path(name).extension()) || name.ends_with(".bin.index.json")) {
      hint = fmt::format(
          "; meshard does not open PyTorch pickles such as {}, so convert them to safetensors",
          name);
    }
  }
  fail(ErrorCode::io,
       "the folder {0} has neither {1}.safetensors nor {1}.safetensors.index.json{2}",
       folder.string(), section, hint);
}

void read_plain_folder(Catalog& catalog, std::vector<std::string> wanted) {
  const fs::path& folder = catalog.folder;
  const std::vector<std::string> names = list_folder(folder);
  if (wanted.empty()) {
    wanted = {"model"};
    for (const std::string& name : names) {
      const std::string stem = name.substr(0, name.find(".safetensors"));
      if (is_identifier(stem) && stem != wanted.back()) wanted.push_back(stem);
    }
  }
  for (const std::string& section : wanted) {
    // In the order that transformers looks.
    const fs::path single = folder / (section + ".safetensors");
    const fs::path index = folder / index_name_of(section);
    if (is_listed(single) || is_listed(index)) {
      catalog.sections[section] = read_one_file(is_listed(single) ? single : index);
    } else if (section == "model" && std::ranges::any_of(names, is_torch_shard)) {
      catalog.sections[section] = read_torch_shards(folder, names);
    }
  }
  if (catalog.sections.empty()) refuse_folder(folder, names, wanted[0]);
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
  if (fs::is_directory(found, ignored)) {
    catalog.folder = found;
    is_listed(found / kManifestName) ? read_by_manifest(catalog, sections)
                                     : read_plain_folder(catalog, sections);
  } else if (sections.size() > 1 && fs::is_regular_file(path, ignored)) {
    refuse("{} is one file, but a state of {} sections needs a folder", path.string(),
           sections.size());
  } else if (const std::string section = sections.empty() ? "model" : sections[0];
             !is_listed(path) || !read_part_by_manifest(catalog, path, section)) {
    catalog.sections[section] = read_one_file(path);
  }
  return catalog;
}

}  // namespace meshard::detail
