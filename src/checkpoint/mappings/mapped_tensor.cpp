#include "checkpoint/mappings/mapped_tensor.hpp"

#include <algorithm>

#include "checkpoint/inventory.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

/// What a parameter has in common with its optimizer's state.
using ParameterKey = std::pair<const MappingRule*, NamePattern::Values>;

/// Of the parts of a split.
bool knows_all_sizes(const MappedTensor& tensor) {
  const MappingRule& rule = *tensor.match.rule;
  std::set<std::size_t> parts;
  for (const auto& [number, item] : tensor.members) parts.insert(number % rule.part_count());
  return !rule.mapping.sizes.empty() || parts.size() == rule.part_count();
}

/// Finds the uses of mappings among a state's items.
class MappingResolver {
 public:
  MappingResolver(const MappingRules& rules, std::span<const Item> items)
      : rules_(rules), items_(items) {}

  void add(std::size_t index) {
    const Item& item = items_[index];
    if (item.kind != Item::Kind::tensor) return;
    std::optional<NameMatch> first;
    for (const std::string& name : names_of(item)) {
      std::optional match = rules_.find(item.section, name);
      if (match) used_.insert(match->rule);
      if (!first) first = std::move(match);
    }
    if (!first) return;
    if (item.is_rows) {
      refuse(
          "\"{}\" was added as rows, which no mapping can apply to; give the mapping other "
          "names or a section",
          item.name);
    }
    const auto [place, is_new] = places_.try_emplace(
        {item.section, {first->rule, first->values}, first->suffix}, tensors_.size());
    if (is_new) tensors_.push_back({*first});
    const std::size_t number = (first->slice * first->rule->part_count()) + first->part;
    tensors_[place->second].members[number] = index;
  }

  void check_all_used(std::span<const std::string> sections) const {
    for (const MappingRule& rule : rules_.all()) {
      const Mapping& mapping = rule.mapping;
      if (used_.contains(&rule) || mapping.is_optional) continue;
      refuse(
          "the mapping of \"{}\" applies to no tensor of the state, whose sections are {}; "
          "correct its names or its section, put it before a mapping that matches the same "
          "names, or set Mapping::is_optional",
          mapping.state[0], join(sections));
    }
  }

  std::vector<MappedTensor> finish() {
    std::erase_if(tensors_, [](const MappedTensor& tensor) {
      return tensor.may_stay_unmapped() && !knows_all_sizes(tensor);
    });
    // A count of steps learns the size of its stack from its parameter or its moments.
    std::map<ParameterKey, std::int64_t> slices;
    for (MappedTensor& tensor : tensors_) {
      if (first_of(tensor).shape.empty()) continue;
      complete(tensor, 1);
      slices.try_emplace({tensor.match.rule, tensor.match.values}, tensor.tiling.slices);
    }
    for (MappedTensor& tensor : tensors_) {
      if (!first_of(tensor).shape.empty()) continue;
      const MappingRule& rule = *tensor.match.rule;
      const auto known = slices.find({&rule, tensor.match.values});
      if (known == slices.end() && rule.is_stacked() && !rule.splits) {
        refuse(
            "the state's \"{}\" is a single number, but its mapping stacks tensors along "
            "{{{}}}; use that placeholder in `state` too, or give the tensor a first dimension",
            first_of(tensor).name, rule.stack_index);
      }
      complete(tensor, known != slices.end() ? known->second : 1);
    }
    return std::move(tensors_);
  }

 private:
  static std::vector<std::string> names_of(const Item& item) {
    std::vector names = {item.name};
    names.insert(names.end(), item.aliases.begin(), item.aliases.end());
    return names;
  }

  [[nodiscard]] const Item& first_of(const MappedTensor& tensor) const {
    return items_[tensor.members.begin()->second];
  }

  /// The stored names that one name of a member stands for.
  [[nodiscard]] std::vector<std::string> stored_names_of(const MappedTensor& tensor,
                                                         std::size_t number, const Item& item,
                                                         const std::string& name) const {
    const MappingRule& rule = *tensor.match.rule;
    const std::optional match = rules_.find(item.section, name);
    if (!match && rule.is_one_to_one()) return {name};
    if (!match || !match->rule->has_form_of(rule) ||
        (match->slice * rule.part_count()) + match->part != number) {
      refuse(
          "the tied names {} are one tensor, but \"{}\" is not mapped like \"{}\"; give "
          "all those names mappings that differ only in their names",
          join(names_of(item)), name, rule.mapping.state[0]);
    }
    return match->stored_names(tensor.tiling.slices);
  }

  static void add_names(const std::vector<std::string>& names, std::vector<Item>& stored) {
    for (std::size_t index = 0; index < names.size(); ++index) {
      check_key(names[index], /*is_extra=*/false);
      Item& item = stored[index];
      if (item.name.empty()) item.name = names[index];
      if (item.name != names[index] && std::ranges::count(item.aliases, names[index]) == 0)
        item.aliases.push_back(names[index]);
    }
  }

  void complete(MappedTensor& tensor, std::int64_t slices) const {
    const PartTiling& tiling = tensor.tiling = make_tiling(tensor, items_, slices);
    const Item& first = first_of(tensor);
    tensor.stored.resize(tiling.splits ? 1 : tiling.slices * tiling.sizes.size());
    for (std::size_t index = 0; index < tensor.stored.size(); ++index) {
      Item& stored = tensor.stored[index] = {
          first.section, {}, Item::Kind::tensor, tiling.stored_shape(index), first.dtype};
      stored.print = first.print;
      static_cast<void>(element_count(stored.shape));
      if (stored.shape.size() > kMostDimensions)
        refuse("a stack of \"{}\" would have over {} dimensions", first.name, kMostDimensions);
    }
    for (const auto& [number, index] : tensor.members) {
      const Item& item = items_[index];
      for (const std::string& name : names_of(item))
        add_names(stored_names_of(tensor, number, item, name), tensor.stored);
      for (Item& stored : tensor.stored) stored.is_trained = stored.is_trained || item.is_trained;
    }
  }

  const MappingRules& rules_;
  std::span<const Item> items_;
  std::vector<MappedTensor> tensors_;
  /// Indices into `tensors_`, by section, parameter and suffix.
  std::map<std::tuple<std::string, ParameterKey, std::string_view>, std::size_t> places_;
  std::set<const MappingRule*> used_;
};

void check_stored_names(const MappedState& mapped, std::span<const Item> items) {
  std::map<std::pair<std::string_view, std::string_view>, const Item*> owners;
  const auto claim_name = [&](const std::string& name, const Item& owner) {
    const auto [first, is_new] = owners.try_emplace({owner.section, name}, &owner);
    if (is_new) return;
    refuse(
        "the mappings use the stored name \"{}\" twice, for the state's \"{}\" and \"{}\"; give "
        "each stored tensor a name of its own",
        name, first->second->name, owner.name);
  };
  const auto claim = [&](const Item& stored, const Item& owner) {
    claim_name(stored.name, owner);
    for (const std::string& alias : stored.aliases) claim_name(alias, owner);
  };
  for (const MappedTensor& tensor : mapped.tensors) {
    for (const Item& stored : tensor.stored) claim(stored, items[tensor.members.begin()->second]);
  }
  for (std::size_t index = 0; index < items.size(); ++index) {
    if (!mapped.is_mapped[index]) claim(items[index], items[index]);
  }
}

}  // namespace

MappedState::MappedState(const MappingRules& rules, std::span<const Item> items,
                         std::span<const std::string> sections)
    : is_mapped(items.size()) {
  if (rules.all().empty()) return;
  MappingResolver resolver(rules, items);
  for (std::size_t index = 0; index < items.size(); ++index) resolver.add(index);
  resolver.check_all_used(sections);
  tensors = resolver.finish();
  for (const MappedTensor& tensor : tensors) {
    for (const auto& [number, item] : tensor.members) is_mapped[item] = true;
  }
  check_stored_names(*this, items);
}

void MappedState::unmap(const std::function<bool(const MappedTensor&)>& is_chosen) {
  std::vector<MappedTensor> kept;
  for (MappedTensor& tensor : tensors) {
    if (is_chosen(tensor)) {
      for (const auto& [number, item] : tensor.members) is_mapped[item] = false;
    } else {
      kept.push_back(std::move(tensor));
    }
  }
  tensors = std::move(kept);
}

}  // namespace meshard::detail
