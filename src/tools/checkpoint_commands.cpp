#include "tools/checkpoint_commands.hpp"

#include <memory>
#include <nlohmann/json.hpp>

#include "checkpoint/files/verify.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "tools/drawing.hpp"

namespace meshard::tools {
namespace {

using Listing = nlohmann::ordered_json;

constexpr const char* kPathHelp =
    "A checkpoint, a Hugging Face folder, a safetensors file or index, or a .npy file";

struct CheckpointFlags {
  std::string path;
  bool json = false;
  bool needs_checksums = false;
};

/// Every row of the table is as wide as its widest.
std::string as_cell(const std::string& text) { return detail::printable(text, 150); }

Listing listing_of(const detail::Catalog& catalog) {
  Listing tensors = Listing::array();
  Listing extras = Listing::array();
  std::uint64_t bytes = 0;
  for (const auto& [section, stored] : catalog.sections) {
    for (const auto& [name, tensor] : stored) {
      if (tensor.is_alias) continue;
      bytes += tensor.bytes;
      Listing entry = {{"section", section}, {"name", name}, {"bytes", tensor.bytes}};
      if (name.ends_with(detail::kExtraSuffix)) {
        entry["rank_sizes"] = tensor.rank_sizes;
        extras.push_back(std::move(entry));
        continue;
      }
      entry["shape"] = tensor.shape;
      entry["dtype"] = dtype_name_of(tensor);
      const std::filesystem::path file = tensor.file;
      entry["file"] =
          catalog.folder.empty() ? file.filename() : file.lexically_relative(catalog.folder);
      tensors.push_back(std::move(entry));
    }
  }
  Listing aliases = Listing::array();
  Listing files = Listing::array();
  if (catalog.manifest) {
    for (const auto& [section, listed] : catalog.manifest->sections) {
      for (const auto& [alias, name] : listed.aliases) {
        aliases.push_back({{"section", section}, {"name", alias}, {"tied_to", name}});
      }
    }
    for (const auto& [name, listed] : catalog.manifest->files) {
      files.push_back({{"name", name}, {"bytes", listed.bytes}});
    }
  }
  return {{"version", catalog.manifest ? Listing(catalog.manifest->version) : Listing()},
          {"bytes", bytes},
          {"tensors", std::move(tensors)},
          {"aliases", std::move(aliases)},
          {"extra_state", std::move(extras)},
          {"files", std::move(files)}};
}

void print_listing(const Listing& listing) {
  Table rows = {{"section", "name", "dtype", "shape", "size"}};
  const auto add = [&](const Listing& entry, const std::string& dtype, const std::string& shape) {
    rows.push_back({as_cell(entry["section"]), as_cell(entry["name"]), dtype, shape,
                    entry.contains("bytes") ? detail::describe_bytes(entry["bytes"]) : ""});
  };
  for (const Listing& tensor : listing["tensors"]) {
    add(tensor, as_cell(tensor["dtype"]),
        as_cell(fmt::format("[{}]", detail::join(tensor["shape"].get<Shape>()))));
  }
  for (const Listing& alias : listing["aliases"])
    add(alias, "", "tied to " + as_cell(alias["tied_to"]));
  for (const Listing& extra : listing["extra_state"]) {
    const std::size_t ranks = extra["rank_sizes"].size();
    add(extra, "", ranks > 0 ? "per rank, from " + detail::counted(ranks, "rank") : "");
  }
  fmt::print("{}{}, {}; {}\n", align(rows), detail::counted(listing["tensors"].size(), "tensor"),
             detail::describe_bytes(listing["bytes"]),
             listing["version"].is_null() ? "no manifest, and so no checksums"
                                          : "format version " + listing["version"].dump());
}

void verify(const CheckpointFlags& flags) {
  const detail::Catalog catalog = detail::read_catalog(flags.path, {});
  std::vector<std::string> faults = detail::find_damage_without_checksums(catalog);
  if (catalog.manifest) {
    detail::ProgressLine progress(detail::terminal(), "verifying");
    std::ranges::move(detail::find_damage(catalog.folder, *catalog.manifest, progress),
                      std::back_inserter(faults));
  }
  if (!faults.empty()) throw Error(ErrorCode::bad_file, detail::join(faults, "\n       "));
  if (catalog.manifest) {
    fmt::print("{} is whole: all {} match their checksums\n", detail::printable(flags.path),
               detail::counted(catalog.manifest->files.size(), "file"));
    if (const std::string* name = catalog.manifest->first_diverged()) {
      fmt::print("its parameter \"{}\" is not finite, so a series does not resume from it\n",
                 as_cell(*name));
    }
    return;
  }
  if (detail::lacks_its_manifest(catalog)) {
    detail::fail(ErrorCode::io, "meshard saved the files in {}, but their {} is missing",
                 flags.path, detail::kManifestName);
  }
  if (flags.needs_checksums) detail::fail(ErrorCode::bad_file, "{} has no checksums", flags.path);
  const detail::StoredTensors& first = catalog.sections.begin()->second;
  fmt::print(
      "{} has sound headers and sizes, but no checksums: a changed byte{} would not show\n",
      detail::printable(flags.path),
      !first.empty() && !first.begin()->second.pieces.empty() ? ", or a missing last shard," : "");
}

}  // namespace

void add_checkpoint_commands(CLI::App& app) {
  const auto flags = std::make_shared<CheckpointFlags>();
  CLI::App* inspect =
      app.add_subcommand("inspect", "Lists a checkpoint's names, shapes, dtypes and sizes");
  inspect->add_option("PATH", flags->path, kPathHelp)->required();
  inspect->add_flag("--json", flags->json, "Prints JSON");
  inspect->callback([flags] {
    const Listing listing = listing_of(detail::read_catalog(flags->path, {}));
    flags->json ? fmt::print("{}\n", listing.dump(-1, ' ', /*ensure_ascii=*/true,
                                                  Listing::error_handler_t::replace))
                : print_listing(listing);
  });

  CLI::App* check =
      app.add_subcommand("verify", "Reads a checkpoint, and exits with 0 only if it is whole");
  check->add_option("PATH", flags->path, kPathHelp)->required();
  check->add_flag("--need-checksums", flags->needs_checksums, "Fails for files that have none");
  check->callback([flags] { verify(*flags); });
}

}  // namespace meshard::tools
