#include "checkpoint/owner_settings.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "checkpoint/metadata_exchange.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kListingSettings = "listing a state's settings";
constexpr std::string_view kReadingOwnerSettings = "reading a checkpoint's settings";

bool is_same_setting(double first, double second) {
  return first == second || (std::isnan(first) && std::isnan(second));
}

std::int64_t bits_of_setting(double value) { return std::bit_cast<std::int64_t>(value); }
double take_setting(ByteReader& in) { return std::bit_cast<double>(in.number()); }

/// By owner.
std::vector<std::vector<Setting>> settings_of_owners(const Contents& contents) {
  std::vector<std::vector<Setting>> all;
  contents.for_each_owner([&](const std::string& section, Stateful& owner) {
    for (const Setting& setting : all.emplace_back(owner.settings())) {
      if (!setting.name.empty() && is_utf8(setting.name)) continue;
      refuse(R"(the section "{}" has a setting named "{}"; give it a name in UTF-8)", section,
             setting.name);
    }
  });
  return all;
}

/// "h.0.weight" of "h.0.weight.trainable". This is what `rename` and `filter` know.
std::string_view parameter_of(std::string_view setting) {
  return setting.substr(0, setting.rfind('.'));
}

std::string encode_settings(const StoredSettings& settings) {
  ByteWriter out;
  for (const auto& [section, by_name] : settings) {
    out.text(section).number(std::ssize(by_name));
    for (const auto& [name, value] : by_name) out.text(name).number(bits_of_setting(value));
  }
  return std::move(out.bytes);
}

/// Keeps this rank's sections, under the names that `rename` gives.
StoredSettings decode_settings(std::string_view bytes, const Contents& contents,
                               const LoadOptions& options) {
  StoredSettings settings;
  for (ByteReader in(bytes); !in.at_end();) {
    const std::string section = in.text();
    const bool is_own = contents.sections.contains(section);
    for (std::int64_t left = in.number(); left > 0; --left) {
      std::string name = in.text();
      const double value = take_setting(in);
      if (!is_own) continue;
      if (options.rename) {
        const std::string_view parameter = parameter_of(name);
        const std::optional renamed = options.rename(parameter);
        if (!renamed) continue;
        name.replace(0, parameter.size(), *renamed);
      }
      settings[section].emplace(std::move(name), value);
    }
  }
  return settings;
}

std::vector<SettingDifference> merge_differences(const MetadataByRank& by_rank) {
  // Where ranks have different present values, the lowest rank's stays.
  std::map<std::pair<std::string, std::string>, std::pair<double, double>> merged;
  for (const auto& [rank, bytes] : by_rank) {
    for (ByteReader in(bytes); !in.at_end();) {
      std::pair key{in.text(), in.text()};
      merged.try_emplace(std::move(key), std::pair{take_setting(in), take_setting(in)});
    }
  }
  std::vector<SettingDifference> all;
  all.reserve(merged.size());
  for (const auto& [key, values] : merged)
    all.push_back({key.first, key.second, values.first, values.second});
  return all;
}

}  // namespace

// Stages that share a weight may give it different settings on purpose, such as one frozen copy.
// That must not cost the save, and restoring one stage's value in the other would be wrong.
StoredSettings gather_settings(const Contents& contents) {
  ByteWriter own;
  contents.ranks().bootstrap().all_or_none(kListingSettings, [&] {
    const std::vector by_owner = settings_of_owners(contents);
    for (std::size_t owner = 0; owner < by_owner.size(); ++owner) {
      if (by_owner[owner].empty()) continue;
      own.text(contents.owners[owner].section).number(std::ssize(by_owner[owner]));
      for (const Setting& each : by_owner[owner])
        own.text(each.name).number(bits_of_setting(each.value));
    }
  });
  const MetadataByRank by_rank = all_gather_distinct(contents.group, own.bytes);
  if (contents.group.rank() != 0) return {};
  StoredSettings all;
  std::set<std::pair<std::string, std::string>> disputed;
  for (const auto& [rank, bytes] : by_rank) {
    for (ByteReader in(bytes); !in.at_end();) {
      auto& [section, by_name] = *all.try_emplace(in.text()).first;
      for (std::int64_t left = in.number(); left > 0; --left) {
        const std::string name = in.text();
        const double value = take_setting(in);
        if (!is_same_setting(by_name.try_emplace(name, value).first->second, value))
          disputed.emplace(section, name);
      }
    }
  }
  for (const auto& [section, name] : disputed) all[section].erase(name);
  if (!disputed.empty()) {
    contents.ranks().environment().log().write(
        LogLevel::warn,
        "a save leaves out {} of which ranks have different values, such as \"{}\" in the section "
        "\"{}\"",
        counted(disputed.size(), "setting"), disputed.begin()->second, disputed.begin()->first);
  }
  return all;
}

SettingsLoad::SettingsLoad(const Contents& contents, const Source& source,
                           const LoadOptions& options)
    : contents_(contents),
      source_name_(source.name),
      restores_(options.restore_settings),
      stored_(contents.owners.size()) {
  Bootstrap& setup = contents.ranks().bootstrap();
  setup.all_or_none(kListingSettings, [&] { present_ = settings_of_owners(contents); });
  const auto is_empty = [](const std::vector<Setting>& list) { return list.empty(); };
  if (setup.all(kListingSettings, std::ranges::all_of(present_, is_empty))) return;
  std::string encoded;
  setup.all_or_none(kReadingOwnerSettings, [&] {
    if (contents.group.rank() == 0) encoded = encode_settings(source.settings());
  });
  encoded = setup.broadcast(kReadingOwnerSettings, encoded, 0);
  lacks_settings_ = encoded.empty();
  if (lacks_settings_) return;
  setup.all_or_none(kReadingOwnerSettings,
                    [&] { match(decode_settings(encoded, contents, options), options); });
  if (!restores_)
    differences_ = merge_differences(all_gather_distinct(contents.group, encode_differences()));
}

void SettingsLoad::match(const StoredSettings& stored, const LoadOptions& options) {
  for (std::size_t owner = 0; owner < present_.size(); ++owner) {
    const auto section = stored.find(contents_.owners[owner].section);
    for (Setting& setting : std::exchange(present_[owner], {})) {
      if (section == stored.end()) break;
      const auto found = section->second.find(setting.name);
      if (found == section->second.end()) continue;
      if (options.filter && !options.filter(parameter_of(setting.name))) continue;
      stored_[owner].push_back({setting.name, found->second, setting.is_compared});
      present_[owner].push_back(std::move(setting));
    }
  }
}

std::string SettingsLoad::encode_differences() const {
  ByteWriter out;
  for (std::size_t owner = 0; owner < present_.size(); ++owner) {
    for (std::size_t index = 0; index < present_[owner].size(); ++index) {
      const Setting& present = present_[owner][index];
      const double stored = stored_[owner][index].value;
      if (!present.is_compared || is_same_setting(stored, present.value)) continue;
      out.text(contents_.owners[owner].section).text(present.name);
      out.number(bits_of_setting(stored)).number(bits_of_setting(present.value));
    }
  }
  return std::move(out.bytes);
}

std::vector<SettingDifference> SettingsLoad::finish() const {
  if (restores_) {
    contents_.ranks().bootstrap().all_or_none("restoring settings", [&] {
      auto next = stored_.begin();
      contents_.for_each_owner([&](const std::string& /*section*/, Stateful& owner) {
        owner.restore_settings(*next++);
      });
    });
  }
  if (contents_.group.rank() != 0) return differences_;
  const Log& log = contents_.ranks().environment().log();
  if (restores_ && lacks_settings_)
    log.write(LogLevel::warn, "{} holds no settings, so none were restored", source_name_);
  if (!differences_.empty()) {
    const SettingDifference& first = differences_[0];
    log.write(LogLevel::warn,
              "{} differs in {}, such as \"{}\": {} was saved, and {} stays; to use the saved "
              "values, load with restore_settings",
              source_name_, counted(differences_.size(), "setting"), first.name, first.stored,
              first.present);
  }
  return differences_;
}

}  // namespace meshard::detail
