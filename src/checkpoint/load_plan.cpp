#include "checkpoint/load_plan.hpp"

#include <algorithm>

#include "checkpoint/mappings/advice.hpp"
#include "core/text.hpp"
#include "core/views.hpp"
#include "layout/boxes.hpp"

namespace meshard::detail {
namespace {

std::string list_names(const std::vector<std::string>& names) {
  constexpr std::size_t kShown = 4;
  std::string text = join(std::span(names).first(std::min(names.size(), kShown)));
  if (names.size() > kShown) text += fmt::format(" and {} more", names.size() - kShown);
  return text;
}

void check_fit(const std::string& name, const StoredTensor& stored, const Item& item) {
  const auto row_of = [](const Shape& shape) { return std::span(shape).subspan(1); };
  if (item.is_rows &&
      (stored.shape.empty() || !std::ranges::equal(row_of(stored.shape), row_of(item.shape)))) {
    fail(ErrorCode::bad_file, "{} holds \"{}\" as {} [{}], but rows of {} [{}] are needed",
         stored.file, name, dtype_name_of(stored), join(stored.shape), name_of(item.dtype),
         join(row_of(item.shape)));
  }
  if (!item.is_rows && stored.shape != item.shape) {
    const std::string advice =
        stored.pieces.empty()
            ? advise_on_shape(item.shape, stored.shape)
            : "that is as far as its pieces reach, so a shard's file may be missing";
    fail(ErrorCode::bad_file, "{} holds \"{}\" with the shape [{}], but [{}] is needed{}{}",
         stored.file, name, join(stored.shape), join(item.shape), advice.empty() ? "" : "; ",
         advice);
  }
  check_castable_from(name, stored, item.dtype);
}

std::int64_t bytes_before(const std::vector<std::int64_t>& rank_sizes, int rank) {
  std::int64_t bytes = 0;
  for (const std::int64_t size : std::span(rank_sizes).first(rank))
    bytes += std::max<std::int64_t>(size, 0);
  return bytes;
}

}  // namespace

void check_castable_from(const std::string& name, const StoredTensor& stored, DType dtype) {
  if (stored.dtype && castable(*stored.dtype, dtype)) return;
  fail(ErrorCode::bad_file, "{} holds \"{}\" as {}, which cannot be read as {}", stored.file, name,
       stored.dtype_name, name_of(dtype));
}

StoredNames rename_stored(const Source& source, const LoadOptions& options) {
  StoredNames all;
  for (const auto& [section, tensors] : source.sections) {
    std::map<std::string, std::string>& names = all[section];
    for (const auto& [stored_name, tensor] : tensors) {
      const std::optional name = options.rename ? options.rename(stored_name) : stored_name;
      if (!name) continue;
      const auto [first, is_new] = names.emplace(*name, stored_name);
      if (!is_new && (!options.mappings.empty() || takes_part(options, *name))) {
        fail(ErrorCode::bad_file, R"({} holds "{}", but it and "{}" both stand for "{}")",
             tensor.file, stored_name, first->second, *name);
      }
    }
  }
  return all;
}

void name_nameless(const Source& source, const Inventory& inventory, const LoadOptions& options,
                   const MappingRules& rules, StoredNames& names) {
  if (options.rename || source.sections.size() != 1) return;
  const auto& [section, tensors] = *source.sections.begin();
  if (tensors.size() != 1 || !tensors.begin()->second.is_nameless) return;
  const auto is_wanted = [&](const Item& item) {
    return item.kind == Item::Kind::tensor && takes_part(options, item.name);
  };
  if (std::ranges::count_if(inventory.items, is_wanted) != 1) return;
  const Item& item = *std::ranges::find_if(inventory.items, is_wanted);
  names[section] = {{rules.first_stored_name(section, item.name), tensors.begin()->first}};
}

LoadPlan::LoadPlan(const Source& source, StoredNames names, const Inventory& inventory,
                   MappedState mapped, const LoadOptions& options, const Group& group)
    : description(source.version + "\n"), source_(source), unclaimed_(std::move(names)) {
  mapped.unmap([&](const MappedTensor& tensor) {
    return tensor.may_stay_unmapped() &&
           !unclaimed_[tensor.stored[0].section].contains(tensor.stored[0].name);
  });
  for (const MappedTensor& tensor : mapped.tensors) add_mapped(tensor, inventory, options);
  for (auto& [section, unclaimed] : unclaimed_)
    std::erase_if(unclaimed, [&](const auto& each) { return !takes_part(options, each.first); });
  for (std::size_t index = 0; index < inventory.items.size(); ++index) {
    if (!mapped.is_mapped[index])
      add_item(inventory.items[index], inventory.own_of(index), options, group);
  }
  for (const auto& [section, unclaimed] : unclaimed_) {
    for (const auto& [name, stored_name] : unclaimed) {
      if (!source.sections.at(section).at(stored_name).is_alias)
        report.unexpected.push_back(stored_name);
    }
  }
}

std::vector<LoadPlan::Match> LoadPlan::claim(const Item& item) {
  std::vector<Match> matches;
  const auto claim_name = [&](const std::string& name) {
    if (const auto found = unclaimed_[item.section].extract(name))
      matches.push_back({found.mapped(), &source_.sections.at(item.section).at(found.mapped())});
  };
  claim_name(item.name);
  std::ranges::for_each(item.aliases, claim_name);
  return matches;
}

void LoadPlan::add_item(const Item& item, const Inventory::Own* own, const LoadOptions& options,
                        const Group& group) {
  const std::vector matches = claim(item);
  if (matches.empty()) {
    if (takes_part(options, item.name)) add_unmatched(item, item.name, own);
    return;
  }
  description += fmt::format("{}: {} from {}\n", item.section, item.name, matches[0].name);
  if (item.kind != Item::Kind::tensor) {
    add_extra(matches[0], own, group);
  } else if (item.is_rows) {
    add_rows(item, matches[0], own);
  } else {
    for (const Match& match : matches) check_fit(match.name, *match.stored, item);
    add_tensor(matches, own != nullptr ? std::span(&own->entry, 1) : std::span<const StateEntry>());
  }
}

void LoadPlan::add_unmatched(const Item& item, const std::string& stored_name,
                             const Inventory::Own* own) {
  const auto section = source_.sections.find(item.section);
  // One that is stored, but that `rename` has left out, is not absent.
  if (!item.zero_if_absent || section == source_.sections.end() ||
      section->second.contains(stored_name)) {
    report.missing.push_back(item.name);
    lacking_.push_back(
        stored_name == item.name ? item.name : fmt::format("{} (for {})", stored_name, item.name));
    return;
  }
  absent.push_back(item.name);
  if (own != nullptr) zeroed.push_back(&own->entry);
}

void LoadPlan::add_tensor(std::span<const Match> matches, std::span<const StateEntry> entries,
                          std::string_view tie) {
  const StoredTensor& first = *matches[0].stored;
  for (const Match& match : matches) {
    const bool is_the_same = match.stored->file == first.file && match.stored->begin == first.begin;
    if (!is_the_same) add_twins(matches[0], match, entries, tie);
  }
  for (const StateEntry& entry : entries) tensors.targets.push_back({tensors.stored.size(), entry});
  tensors.stored.push_back(&first);
}

void LoadPlan::add_rows(const Item& item, const Match& match, const Inventory::Own* own) {
  check_fit(match.name, *match.stored, item);
  // Rank 0 works out the shares, so the others must see as many rows in their files.
  description += fmt::format("{} rows of {}\n", match.stored->shape[0], item.name);
  rows_.push_back({match.stored, own != nullptr ? own->rows : nullptr});
}

void LoadPlan::plan_rows(const Group& group) {
  assign_shares(group, rows_);
  Access::state(group).bootstrap().all_or_none("checking the room for rows",
                                               [&] { check_room(rows_); });
  for (const StoredRows& rows : rows_) {
    if (rows.array != nullptr) {
      row_targets_[tensors.targets.size()] = &rows;
      tensors.targets.push_back({tensors.stored.size(), entry_for(rows)});
    }
    tensors.stored.push_back(rows.stored);
  }
}

void LoadPlan::resize_row_arrays(Environment& environment) {
  for (const auto& [target, rows] : row_targets_)
    tensors.targets[target].entry.data = resize_rows(*rows->array, rows->share.count, environment);
}

void LoadPlan::add_twins(const Match& first, const Match& second,
                         std::span<const StateEntry> entries, std::string_view tie) {
  aside.stored.insert(aside.stored.end(), {first.stored, second.stored});
  for (const StateEntry& entry : entries) {
    Twins& twins = twins_.emplace_back();
    twins.complaint = fmt::format(R"({} holds a "{}" that differs from "{}", but {})",
                                  second.stored->file, second.name, first.name, tie);
    const std::size_t count = count_in(entry.boxes);
    const DType dtype = entry.data.dtype();
    for (const std::size_t twin : {0, 1}) {
      twins.values[twin].resize(count * size_of(dtype));
      aside.targets.push_back(
          {aside.stored.size() - 2 + twin,
           {entry.name, entry.shape, entry.boxes, {twins.values[twin].data(), count, dtype}}});
    }
  }
}

void LoadPlan::add_extra(const Match& match, const Inventory::Own* own, const Group& group) {
  StoredTensor& stored = as_bytes_.emplace_back(*match.stored);
  if (stored.pieces.size() > 1) {
    fail(ErrorCode::bad_file, "{} holds the extra state \"{}\" in pieces", stored.file, match.name);
  }
  stored.shape = {static_cast<std::int64_t>(stored.bytes)};
  stored.dtype = DType::u8;
  stored.pieces.clear();
  stored.corner.clear();
  aside.stored.push_back(&stored);
  if (own == nullptr) return;

  const ExtraState& functions = *own->extra;
  const std::vector<std::int64_t>& sizes = stored.rank_sizes;
  Extra& extra = extras_.emplace_back(Extra{&functions, {}, {}});
  Box box = {{0}, stored.shape};
  if (functions.per_rank && functions.set && std::ssize(sizes) == group.size() &&
      sizes[group.rank()] >= 0) {
    box = {{bytes_before(sizes, group.rank())}, {sizes[group.rank()]}};
  } else if (functions.set_all) {
    extra.rank_sizes = sizes;
  } else if (!sizes.empty()) {
    fail(ErrorCode::bad_file,
         "{} holds \"{}\" per rank, from {}, which gives rank {} of these {} no value of its own; "
         "give the owner {}, or leave it out with LoadOptions::filter",
         stored.file, match.name, counted(sizes.size(), "rank"), group.rank(), group.size(),
         functions.per_rank ? "set_all" : "per_rank or set_all");
  }
  extra.bytes.resize(box.shape[0]);
  aside.targets.push_back(
      {aside.stored.size() - 1,
       {match.name, stored.shape, {box}, {extra.bytes.data(), extra.bytes.size(), DType::u8}}});
}

void LoadPlan::check_complete() const {
  detail::check_complete({lacking_, report.unexpected}, source_.name);
}

void LoadPlan::check_twins() const {
  for (const Twins& twins : twins_) {
    if (twins.values[0] != twins.values[1]) fail(ErrorCode::bad_file, "{}", twins.complaint);
  }
}

void LoadPlan::hand_over_extras() const {
  for (const auto& [functions, sizes, bytes] : extras_) {
    if (sizes.empty()) {
      hand_over(*functions, bytes, 0);
      continue;
    }
    std::map<int, Bytes> by_rank;
    auto next = bytes.begin();
    for (int rank = 0; rank < std::ssize(sizes); ++rank) {
      if (sizes[rank] < 0) continue;
      by_rank[rank].assign(next, next + sizes[rank]);
      next += sizes[rank];
    }
    functions->set_all(by_rank);
  }
}

void hand_over(const ExtraState& extra, const Bytes& bytes, int rank) {
  extra.set ? extra.set(bytes) : extra.set_all({{rank, bytes}});
}

void check_complete(const LoadReport& report, const std::string& source) {
  std::vector<std::string> faults;
  if (!report.missing.empty()) faults.push_back("it lacks " + list_names(report.missing));
  if (!report.unexpected.empty()) {
    faults.push_back("it has the unexpected " + list_names(report.unexpected));
  }
  if (!faults.empty()) {
    fail(ErrorCode::bad_file, "{} does not hold the expected tensors: {}", source,
         join(faults, "; "));
  }
}

}  // namespace meshard::detail
