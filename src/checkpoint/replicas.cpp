// Each tensor that several ranks overlap in has a judge: one rank, which learns all boxes of that
// tensor, asks the holders for checksums of the regions that they share, and compares those.

#include "checkpoint/replicas.hpp"

#include <algorithm>
#include <map>
#include <ranges>

#include "checkpoint/metadata_exchange.hpp"
#include "core/access.hpp"
#include "core/views.hpp"
#include "layout/boxes.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kComparing = "comparing replicas";

struct Holder {
  int rank = 0;
  std::int64_t own = 0;  ///< The index of its Inventory::Own.
  std::int64_t mesh = 0;
};

struct Region {
  std::size_t item = 0;
  Box box;
  std::vector<Holder> holders;
};

using OutgoingMetadata = std::map<int, ByteWriter>;

MetadataByRank swap_written(const Group& group, OutgoingMetadata written) {
  MetadataByRank by_rank;
  for (auto& [rank, metadata] : written) by_rank[rank] = std::move(metadata.bytes);
  return all_to_all_metadata(group, by_rank);
}

void drop_duplicates(const Group& group, Inventory& inventory) {
  // Where no mesh says which rank is the first, it is the lowest that holds the whole tensor.
  const auto is_whole = [&](const Inventory::Own& own) {
    return own.entry.replica < 0 && own.extra == nullptr && !own.entry.is_duplicate &&
           std::cmp_equal(count_in(own.entry.boxes), element_count(own.entry.shape));
  };
  std::vector<std::uint64_t> first(inventory.items.size(), group.size());
  for (const Inventory::Own& own : inventory.own) {
    if (is_whole(own)) first[own.item] = group.rank();
  }
  first = Access::state(group).bootstrap().all_reduce_min("finding duplicates", first);
  for (Inventory::Own& own : inventory.own) {
    if (own.entry.is_duplicate ||
        (is_whole(own) && std::cmp_not_equal(first[own.item], group.rank())))
      own.entry.boxes.clear();
  }
}

/// By item: whether the ranks hold more elements than it has. Those of add_value and extra state
/// have been compared already.
std::vector<bool> find_overlaps(const Group& group, const Inventory& inventory) {
  std::vector<std::uint64_t> held(inventory.items.size());
  for (const Inventory::Own& own : inventory.own) held[own.item] = count_in(own.entry.boxes);
  held = Access::state(group).bootstrap().all_reduce_sum("finding replicas", held);
  std::vector<bool> overlaps;
  overlaps.reserve(held.size());
  for (const Item& item : inventory.items) {
    overlaps.push_back(item.print == 0 &&
                       std::cmp_greater(held[overlaps.size()], element_count(item.shape)));
  }
  return overlaps;
}

/// Collective. Returns each different box of the items that this rank judges, with its holders.
std::vector<Region> collect_boxes(const Group& group, const Inventory& inventory,
                                  const std::vector<bool>& overlaps) {
  OutgoingMetadata by_rank;
  for (std::int64_t index = 0; index < std::ssize(inventory.own); ++index) {
    const Inventory::Own& own = inventory.own[index];
    for (const Box& box : own.entry.boxes) {
      if (!overlaps[own.item] || element_count(box.shape) == 0) continue;
      by_rank[static_cast<int>(own.item % group.size())]
          .put(own.item)
          .numbers(box.offset)
          .numbers(box.shape)
          .number(index)
          .number(own.entry.replica);
    }
  }
  std::map<std::tuple<std::int64_t, Shape, Shape>, std::vector<Holder>> holders;
  for (const auto& [rank, text] : swap_written(group, std::move(by_rank))) {
    for (ByteReader metadata(text); !metadata.at_end();) {
      std::vector<Holder>& of_box =
          holders[{metadata.number(), metadata.numbers(), metadata.numbers()}];
      of_box.push_back({rank, metadata.number(), metadata.number()});
    }
  }
  std::vector<Region> boxes;
  boxes.reserve(holders.size());
  for (auto& [key, of_box] : holders) {
    const auto& [item, offset, shape] = key;
    boxes.push_back({static_cast<std::size_t>(item), {offset, shape}, std::move(of_box)});
  }
  return boxes;
}

/// Adds where different boxes of one item meet, as those of two meshes do. The boxes are sorted.
void add_intersections(std::span<const Region> boxes, const Item& item,
                       std::vector<Region>& regions) {
  std::int64_t held = 0;
  for (const Region& region : boxes) held += element_count(region.box.shape);
  if (held <= element_count(item.shape)) return;
  for (auto first = boxes.begin(); first != boxes.end(); ++first) {
    const std::int64_t end = first->box.offset[0] + first->box.shape[0];
    for (auto second = first + 1; second != boxes.end() && second->box.offset[0] < end; ++second) {
      Box shared = intersection(first->box, second->box);
      if (element_count(shared.shape) == 0) continue;
      regions.push_back({first->item, std::move(shared), {first->holders[0], second->holders[0]}});
    }
  }
}

std::vector<Region> shared_regions(const std::vector<Region>& boxes, const Inventory& inventory) {
  std::vector<Region> regions;
  for (auto first = boxes.begin(); first != boxes.end();) {
    const auto end = std::find_if(first, boxes.end(),
                                  [&](const Region& each) { return each.item != first->item; });
    std::copy_if(first, end, std::back_inserter(regions),
                 [](const Region& region) { return region.holders.size() > 1; });
    add_intersections({first, end}, inventory.items[first->item], regions);
    first = end;
  }
  return regions;
}

/// Hashes one region after the other, a piece at a time.
class RegionHasher {
 public:
  explicit RegionHasher(Environment& environment) : copier_(environment) {}

  [[nodiscard]] bool is_done() const { return done_ == count_; }

  /// The region lies inside one of the entry's boxes.
  void begin(const StateEntry& entry, const Box& region) {
    parts_.clear();
    add_local_shards(entry, 0, region.shape, region.offset, parts_);
    shard_ = &*std::ranges::find(parts_, region.shape,
                                 [](const LocalShard& part) { return part.box.shape; });
    dtype_ = entry.data.dtype();
    count_ = element_count(region.shape);
    done_ = 0;
  }

  /// Returns how many elements the piece had.
  std::size_t hash_next_piece() {
    View values;
    if (shard_->is_plain(dtype_)) {
      values = clamp(shard_->memory, done_, elements_in(Checksum::kStride, dtype_));
    } else {
      buffer_.resize(kCopiedPiece);
      values = clamp(View(buffer_.data(), elements_in(buffer_.size(), dtype_), dtype_), 0,
                     count_ - done_);
      copier_.read(*shard_, static_cast<std::int64_t>(done_), values);
    }
    checksum_.add({static_cast<const std::byte*>(values.data()), values.bytes()});
    done_ += values.count();
    return values.count();
  }

  std::uint64_t take_checksum() { return checksum_.take(); }

 private:
  /// Long enough to hide the start of a copy from a GPU.
  static constexpr std::size_t kCopiedPiece = std::size_t{2} << 20;

  Copier copier_;
  Checksum checksum_;
  Bytes buffer_;
  std::vector<LocalShard> parts_;
  const LocalShard* shard_ = nullptr;
  DType dtype_ = DType::u8;
  std::size_t count_ = 0;
  std::size_t done_ = 0;
};

/// A region of an entry of this rank, whose checksum a judge wants.
struct Question {
  int judge = 0;
  const Inventory::Own* own = nullptr;
  Box region;
};

/// Collective. Returns the questions to this rank, each judge's in the order of its regions.
std::vector<Question> swap_questions(const Group& group, const Inventory& inventory,
                                     const std::vector<Region>& regions) {
  OutgoingMetadata by_rank;
  for (const Region& region : regions) {
    for (const Holder& holder : region.holders) {
      by_rank[holder.rank].number(holder.own).numbers(region.box.offset).numbers(region.box.shape);
    }
  }
  // By item, the order of the files, so that what a save writes next is often still in the cache.
  // A multimap keeps the questions of one item in their order, by which a judge reads the answers.
  std::multimap<std::size_t, Question> by_item;
  for (const auto& [judge, text] : swap_written(group, std::move(by_rank))) {
    for (ByteReader metadata(text); !metadata.at_end();) {
      const Inventory::Own& own = inventory.own[metadata.number()];
      by_item.emplace(own.item, Question{judge, &own, {metadata.numbers(), metadata.numbers()}});
    }
  }
  const auto questions = std::views::values(by_item);
  return {questions.begin(), questions.end()};
}

[[noreturn]] void refuse_replicas(const Group& group, const Item& item, const Holder& first,
                                  const Holder& second, Replicas replicas) {
  const char* advice =
      "replicas must be equal, so look for a difference in their seeds, their options or "
      "partial_grad; to save the first replica alone, use Replicas::take_first";
  if (first.mesh != second.mesh && std::min(first.mesh, second.mesh) >= 0) {
    advice =
        "they are in two meshes, so give each stage names of its own, or sum a shared weight's "
        "gradient with Fsdp::sum_shared_grad";
  } else if (replicas == Replicas::take_first) {
    advice = "set StateEntry::is_duplicate on the ranks of all replicas but the first";
  }
  fail(ErrorCode::mismatch,
       R"(ranks {} and {} hold different values of "{}" in the section "{}"; {})",
       group.ranks()[first.rank], group.ranks()[second.rank], item.name, item.section, advice);
}

}  // namespace

void choose_replicas(const Group& group, Inventory& inventory, Replicas replicas) {
  if (replicas > Replicas::take_first) refuse("the choice of replicas is unknown");
  if (replicas == Replicas::take_first) drop_duplicates(group, inventory);
}

struct ReplicaCheck::State {
  [[nodiscard]] bool has_work() const { return answered < questions.size(); }

  void hash_next_piece() {
    if (!hasher) hasher = std::make_unique<RegionHasher>(Access::state(group).environment());
    const Question& question = questions[answered];
    if (hasher->is_done()) hasher->begin(question.own->entry, question.region);
    elements_due -= static_cast<double>(hasher->hash_next_piece());
    if (!hasher->is_done()) return;
    answers[question.judge].put(hasher->take_checksum());
    ++answered;
  }

  void judge(const MetadataByRank& by_rank) const {
    std::map<int, ByteReader> checksums;
    for (const auto& [rank, text] : by_rank) checksums.try_emplace(rank, text);
    for (const Region& region : regions) {
      const Holder& first = region.holders[0];
      const std::int64_t expected = checksums.at(first.rank).number();
      for (const Holder& other : std::span(region.holders).subspan(1)) {
        if (checksums.at(other.rank).number() != expected)
          refuse_replicas(group, inventory.items[region.item], first, other, replicas);
      }
    }
  }

  const Group& group;
  const Inventory& inventory;
  Replicas replicas;
  std::vector<Region> regions{};  ///< Those that this rank judges.
  std::vector<Question> questions{};
  std::size_t answered = 0;
  std::int64_t elements = 0;  ///< Of all questions.
  double elements_due = 0;    ///< What advance() has asked for, less what has been hashed.
  std::unique_ptr<RegionHasher> hasher{};
  OutgoingMetadata answers{};
};

ReplicaCheck::ReplicaCheck(const Group& group, const Inventory& inventory, Replicas replicas) {
  const std::vector<bool> overlaps = find_overlaps(group, inventory);
  if (std::ranges::count(overlaps, true) == 0) return;
  state_ = std::make_unique<State>(State{group, inventory, replicas});
  state_->regions = shared_regions(collect_boxes(group, inventory, overlaps), inventory);
  state_->questions = swap_questions(group, inventory, state_->regions);
  for (const Question& each : state_->questions)
    state_->elements += element_count(each.region.shape);
}

ReplicaCheck::~ReplicaCheck() = default;

void ReplicaCheck::advance(double fraction) {
  if (!state_) return;
  State& state = *state_;
  state.elements_due += fraction * static_cast<double>(state.elements);
  while (state.elements_due > 0 && state.has_work()) state.hash_next_piece();
}

void ReplicaCheck::finish() {
  if (!state_) return;
  State& state = *state_;
  Communicator& ranks = Access::state(state.group);
  const Traced range(ranks.environment().trace(), kComparing);
  ranks.bootstrap().all_or_none(kComparing, [&] {
    while (state.has_work()) state.hash_next_piece();
  });
  const MetadataByRank answers = swap_written(state.group, std::move(state.answers));
  ranks.bootstrap().all_or_none(kComparing, [&] { state.judge(answers); });
}

}  // namespace meshard::detail
