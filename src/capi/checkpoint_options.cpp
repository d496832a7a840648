#include "capi/checkpoint_options.hpp"

#include "capi/arguments.hpp"
#include "core/text.hpp"

namespace meshard::capi {
namespace {

/// The elements lie as far apart as their stamp says, since the caller's header may be older.
template <class Stamped>
std::vector<Stamped> completed_array(const Stamped* first, std::size_t count, std::string_view name,
                                     const Stamped& defaults) {
  std::vector<Stamped> all;
  if (count == 0) return all;
  const std::size_t stride = needed(first, name)->struct_size;
  for (std::size_t index = 0; index < count; ++index) {
    const auto* each = reinterpret_cast<const Stamped*>(reinterpret_cast<const std::byte*>(first) +
                                                        (index * stride));
    if (each->struct_size != stride) {
      throw BadArgument(
          fmt::format("`{}[{}]` has the struct_size {}, but the first has {}; start "
                      "every element from its _INIT",
                      name, index, each->struct_size, stride));
    }
    all.push_back(completed(each, defaults));
  }
  return all;
}

std::vector<std::string> names_in_list(const char* list) {
  if (list == nullptr || *list == '\0') return {};
  const std::vector names = detail::split(list, ',');
  return {names.begin(), names.end()};
}

std::vector<Mapping> mappings_of(const meshard_mapping* first, std::size_t count) {
  std::vector<Mapping> all;
  for (const meshard_mapping& given :
       completed_array(first, count, "mappings", meshard_mapping MESHARD_MAPPING_INIT)) {
    const std::span sizes = list_of(given.sizes, given.size_count, "mapping.sizes");
    all.push_back({.state = names_in_list(given.state),
                   .stored = names_in_list(given.stored),
                   .dim = given.dim,
                   .sizes = {sizes.begin(), sizes.end()},
                   .groups = given.groups != 0 ? given.groups : 1,
                   .transpose = given.transpose != 0,
                   .section = given.section != nullptr ? given.section : "",
                   .is_optional = given.is_optional != 0});
    if (given.unpadded_size != 0) all.back().unpadded_size = given.unpadded_size;
  }
  return all;
}

std::vector<Narrowing> narrowings_of(const meshard_narrowing* first, std::size_t count) {
  std::vector<Narrowing> all;
  for (const meshard_narrowing& given :
       completed_array(first, count, "narrow", meshard_narrowing MESHARD_NARROWING_INIT)) {
    all.push_back({given.section != nullptr ? given.section : "model",
                   dtype_or_default(given.dtype).value_or(DType::bf16),
                   names_in_list(given.except)});
  }
  return all;
}

}  // namespace

SaveOptions save_options(const meshard_save_options& given, int rank) {
  SaveOptions options = {
      .show_progress = given.show_progress != 0,
      .replicas = given.first_replica != 0 ? Replicas::take_first : Replicas::compare,
      .mappings = mappings_of(given.mappings, given.mapping_count),
      .narrow = narrowings_of(given.narrow, given.narrow_count)};
  for (const meshard_file& file : list_of(given.files, rank == 0 ? given.file_count : 0, "files")) {
    const std::span text = list_of(static_cast<const char*>(file.bytes), file.count, "file.bytes");
    if (!options.files.try_emplace(NEEDED(file.name), text.begin(), text.end()).second) {
      throw BadArgument(fmt::format("two files are named \"{}\"", file.name));
    }
  }
  if (given.file_bytes != 0) options.file_bytes = given.file_bytes;
  if (given.block_bytes != 0) options.block_bytes = given.block_bytes;
  return options;
}

LoadOptions load_options(const meshard_load_options& given) {
  LoadOptions chosen = {.strict = given.strict != 0,
                        .verify_first = given.verify_first != 0,
                        .show_progress = given.show_progress != 0,
                        .mappings = mappings_of(given.mappings, given.mapping_count),
                        .restore_settings = given.restore_settings != 0};
  if (given.rename != nullptr) {
    chosen.rename = [given](std::string_view stored) -> std::optional<std::string> {
      // The answer may point into the question.
      const std::string asked(stored);
      if (const char* name = given.rename(asked.c_str(), given.user)) return name;
      return {};
    };
  }
  if (given.filter != nullptr) {
    chosen.filter = [given](std::string_view name) {
      return given.filter(std::string(name).c_str(), given.user) != 0;
    };
  }
  return chosen;
}

}  // namespace meshard::capi
