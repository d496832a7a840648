// Whole tensors on one rank travel as a checkpoint's do. Each counts as a file of that rank's.

#include <algorithm>

#include "checkpoint/files/catalog.hpp"
#include "checkpoint/inventory.hpp"
#include "checkpoint/load.hpp"
#include "checkpoint/metadata_exchange.hpp"
#include "checkpoint/replicas.hpp"
#include "core/text.hpp"
#include "core/views.hpp"
#include "meshard/state_copy.hpp"

namespace meshard {
namespace detail {
namespace {

constexpr std::size_t kCopyBlock = std::size_t{4} << 20;

void check_root(const Contents& contents, int root) {
  contents.ranks().bootstrap().agree("copying a whole state", fmt::format("the root {}", root));
  if (root < 0 || root >= contents.group.size()) {
    refuse("the root is {}, but the group has {}", root, counted(contents.group.size(), "rank"));
  }
}

void check_value(const std::string& name, const StateValue& value) {
  check_view(value.view(), fmt::format("copy of \"{}\"", name));
  const std::size_t bytes = element_count(value.shape) * size_of(value.dtype);
  const bool is_extra = name.ends_with(kExtraSuffix);
  if (!is_extra && value.bytes.size() != bytes) {
    refuse("the copy of \"{}\" has {} bytes, but [{}] of {} takes {}", name, value.bytes.size(),
           join(value.shape), name_of(value.dtype), bytes);
  }
  if (!value.rank_sizes.empty() && !add_up_to(value.rank_sizes, value.bytes.size())) {
    refuse("the rank_sizes of \"{}\" do not add up to its {} bytes", name, value.bytes.size());
  }
}

class RootsCopy final : public Source {
 public:
  RootsCopy(Group group, const StateCopy& whole, int root, const std::vector<std::string>& wanted)
      : group_(std::move(group)), root_(root) {
    name = "the copy";
    Bootstrap& setup = Access::state(group_).bootstrap();
    ByteWriter list;
    setup.all_or_none("checking a whole state", [&] {
      for (const std::string& section : wanted) {
        if (group_.rank() != root || !whole.contains(section)) continue;
        list.text(section).number(std::ssize(whole.at(section)));
        for (const auto& [key, value] : whole.at(section)) {
          check_value(key, value);
          list.text(key).numbers(value.shape).number(static_cast<int>(value.dtype));
          list.number(std::ssize(value.bytes)).numbers(value.rank_sizes);
          values_[file_of(section, key)] = &value;
        }
      }
    });
    const std::string text = setup.broadcast("checking a whole state", list.bytes, root);
    for (ByteReader metadata(text); !metadata.at_end();) {
      const std::string section = metadata.text();
      sections.try_emplace(section);
      for (std::int64_t left = metadata.number(); left > 0; --left) add_stored(section, metadata);
    }
  }

  std::size_t read(const Reading& reading) override {
    const BlockReading plan(
        group_, reading, kCopyBlock, [&](const std::string& file) { return sizes_.at(file); },
        root_);
    std::size_t bytes = 0;
    const auto step = [&](const Block& block, Segments segments) {
      const std::byte* next =
          values_.at(plan.blocks.names()[block.file])->bytes.data() + block.begin;
      for (const std::span<std::byte> segment : segments) {
        std::copy_n(std::exchange(next, next + segment.size()), segment.size(), segment.begin());
      }
      bytes += block.bytes;
    };
    ProgressLine quiet(nullptr, {});
    move_blocks(plan.io_plan, step, quiet);
    return bytes;
  }

  std::size_t verify(const Reading& /*reading*/) override {
    refuse("a copy has no checksums, so it cannot be verified first");
  }

 private:
  void add_stored(const std::string& section, ByteReader& metadata) {
    const std::string key = metadata.text();
    StoredTensor& stored = sections[section][key];
    stored.file = file_of(section, key);
    stored.shape = metadata.numbers();
    stored.dtype_name = name_of(stored.dtype.emplace(static_cast<DType>(metadata.number())));
    sizes_[stored.file] = stored.bytes = metadata.number();
    stored.rank_sizes = metadata.numbers();
  }

  static std::string file_of(const std::string& section, const std::string& key) {
    return fmt::format("the copy's {}/{}", section, key);
  }

  Group group_;
  int root_;
  std::map<std::string, std::uint64_t> sizes_;
  std::map<std::string, const StateValue*> values_;  ///< On the root.
};

}  // namespace
}  // namespace detail

StateCopy get_whole(const StateDict& state, int root, Replicas replicas) {
  const detail::Contents& contents = detail::Access::state(state);
  detail::check_root(contents, root);
  contents.ranks().bootstrap().agree("copying a whole state",
                                     fmt::format("replicas {}", static_cast<int>(replicas)));
  contents.throw_deferred_error();
  const std::vector sections = detail::all_sections(contents);
  detail::Inventory inventory(contents, detail::Inventory::Purpose::save);
  detail::choose_replicas(contents.group, inventory, replicas);
  detail::ReplicaCheck(contents.group, inventory, replicas).finish();
  detail::BlockMap blocks(detail::kCopyBlock);
  std::vector<detail::PlacedArray> arrays;
  StateCopy whole;
  for (const std::string& section : sections) {
    if (contents.group.rank() == root) whole.try_emplace(section);
  }
  std::vector<StateValue*> values;
  contents.ranks().bootstrap().all_or_none("allocating a whole state", [&] {
    for (const detail::Item& item : inventory.items) {
      const std::size_t bytes = item.bytes();
      arrays.push_back({blocks.add_file(item.name, bytes), 0, item.shape, item.dtype, item.name});
      if (contents.group.rank() != root) continue;
      values.push_back(&(whole[item.section][item.name] = {
                             item.shape, item.dtype, Bytes(bytes), {}, item.rank_sizes}));
    }
  });
  const std::vector shards = inventory.shards();
  const detail::IoPlan io_plan(contents.group, blocks, arrays, shards,
                               detail::IoPlan::Direction::to_blocks, root);
  const auto step = [&](const detail::Block& block, detail::Segments segments) {
    std::byte* next = values[block.file]->bytes.data() + block.begin;
    for (const std::span<std::byte> segment : segments) next = std::ranges::copy(segment, next).out;
  };
  detail::ProgressLine quiet(nullptr, {});
  detail::move_blocks(io_plan, step, quiet);
  for (std::size_t number = 0; number < values.size(); ++number) {
    const detail::Item& item = inventory.items[number];
    for (const std::string& alias : item.aliases) whole[item.section][alias] = *values[number];
  }
  return whole;
}

LoadReport set_whole(const StateDict& state, const StateCopy& whole, int root,
                     const LoadOptions& options) {
  const detail::Contents& contents = detail::Access::state(state);
  const auto open = [&](const std::vector<std::string>& sections) {
    detail::check_root(contents, root);
    return std::make_unique<detail::RootsCopy>(contents.group, whole, root, sections);
  };
  return detail::load_from(contents, open, options);
}

}  // namespace meshard
