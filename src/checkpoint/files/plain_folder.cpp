#include "checkpoint/files/plain_folder.hpp"

#include <algorithm>
#include <set>

#include "checkpoint/files/file.hpp"
#include "checkpoint/files/manifest.hpp"
#include "checkpoint/files/npy.hpp"
#include "checkpoint/files/steps.hpp"
#include "checkpoint/files/torch_shards.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

namespace fs = std::filesystem;

using FileNames = std::vector<std::string>;

[[noreturn]] void refuse_two_sets(const fs::path& folder, const std::string& first,
                                  const std::string& second) {
  fail(ErrorCode::bad_file,
       "{} holds two sets of weights, {} and {}; delete the older set, or give the path of the "
       "safetensors file or index that you want",
       folder.string(), first, second);
}

/// PyTorch names them shard-RANK-model-I-of-N.safetensors, with one N in a save.
StoredTensors read_torch_shards(const fs::path& folder, const FileNames& shards) {
  const auto file_count = [](const std::string& name) {
    return name.substr(std::min(name.rfind("-of-"), name.size()));
  };
  std::vector<StoredTensors> files;
  for (const std::string& name : shards) {
    if (file_count(name) != file_count(shards[0])) {
      fail(ErrorCode::bad_file,
           "{} holds two sets of PyTorch's shards, shard-*{} and shard-*{}; delete the older set",
           folder.string(), file_count(shards[0]), file_count(name));
    }
    files.push_back(read_header(folder / name));
  }
  return join_pieces(std::move(files), folder);
}

/// Nothing if the folder has no files with this stem.
std::optional<StoredTensors> read_stem(const fs::path& folder, const FileNames& names,
                                       const std::string& stem) {
  const std::string single = stem + ".safetensors";
  const std::string index = index_name_of(stem);
  FileNames shards;
  if (stem == "model") std::ranges::copy_if(names, std::back_inserter(shards), is_torch_shard);
  const bool has_single = std::ranges::binary_search(names, single);
  const bool has_index = std::ranges::binary_search(names, index);
  if (!has_single && !has_index) {
    return shards.empty() ? std::nullopt : std::optional(read_torch_shards(folder, shards));
  }
  if (!shards.empty()) refuse_two_sets(folder, has_single ? single : index, shards[0]);
  const auto numbered = std::ranges::find_if(names, [&](const std::string& name) {
    return name.starts_with(stem + "-0") && name.ends_with(".safetensors");
  });
  if (has_single && numbered != names.end())
    refuse_two_sets(folder, single, has_index ? index : *numbered);
  StoredTensors tensors = read_plain_file(folder / (has_index ? index : single));
  // Some tools write an index for a single file too.
  if (has_single && std::ranges::any_of(tensors, [&](const auto& each) {
        return each.second.file != folder / single;
      })) {
    refuse_two_sets(folder, single, index);
  }
  return tensors;
}

std::string hint_for(const fs::path& folder, const FileNames& names) {
  const auto find = [&](const auto& is_wanted) {
    const auto found = std::ranges::find_if(names, is_wanted);
    return found != names.end() ? *found : std::string();
  };
  std::string name = find(
      [](const std::string& each) { return each.find(".safetensors.index") != std::string::npos; });
  if (name.empty())
    name = find([](const std::string& each) { return each.ends_with(".safetensors"); });
  if (!name.empty())
    return fmt::format("; it has {}, so to load that, give the path {}", name,
                       (folder / name).string());
  name = find([](const std::string& each) { return step_of(each).has_value(); });
  if (!name.empty())
    return fmt::format("; it is a series, so resume it, or name one of its steps, such as {}",
                       name);
  name = find([](const std::string& each) { return each.ends_with(".npy"); });
  if (!name.empty()) return fmt::format("; load each .npy file, such as {}, by its own path", name);
  name = find([](const std::string& each) {
    const std::set<fs::path> pickles = {".bin", ".pt", ".pth", ".distcp"};
    return pickles.contains(fs::path(each).extension()) || each.ends_with(".bin.index.json");
  });
  if (name.empty()) return "";
  return fmt::format(
      "; meshard does not open PyTorch pickles such as {}, so convert them to safetensors", name);
}

}  // namespace

// One shard's file alone must not pass for whole tensors.
StoredTensors read_plain_file(const fs::path& path) {
  if (is_npy(path)) return read_npy(path);
  StoredTensors tensors = path.extension() == ".json" ? read_index(path) : read_header(path);
  if (std::ranges::all_of(tensors, [](const auto& each) { return each.second.corner.empty(); })) {
    return tensors;
  }
  return join_pieces({std::move(tensors)}, path);
}

std::map<std::string, StoredTensors> read_plain_folder(const fs::path& folder,
                                                       std::vector<std::string> wanted) {
  const FileNames names = list_folder(folder);
  if (wanted.empty()) {
    wanted = {"model"};
    for (const std::string& name : names) {
      const std::string stem = name.substr(0, name.find(".safetensors"));
      if (is_identifier(stem) && stem != wanted.back()) wanted.push_back(stem);
    }
  }
  std::map<std::string, StoredTensors> sections;
  for (const std::string& section : wanted) {
    std::optional tensors = read_stem(folder, names, section);
    // As in a checkpoint that has lost its manifest.
    if (std::error_code ignored; !tensors && fs::is_directory(folder / section, ignored)) {
      tensors = read_stem(folder / section, list_folder(folder / section), "model");
    }
    if (tensors) sections[section] = std::move(*tensors);
  }
  if (!sections.empty()) return sections;
  fail(ErrorCode::io,
       "the folder {0} has neither {1}.safetensors nor {1}.safetensors.index.json{2}",
       folder.string(), wanted[0], hint_for(folder, names));
}

}  // namespace meshard::detail
