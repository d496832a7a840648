#include "checkpoint/io_plan.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "checkpoint/metadata_exchange.hpp"
#include "core/access.hpp"
#include "core/text.hpp"
#include "layout/boxes.hpp"

namespace meshard::detail {
namespace {

using Piece = IoPlan::Piece;

/// What the ranks bid for a block. The highest wins.
struct Bid {
  static constexpr std::uint64_t kHoldsAll = 3;

  /// Coarse, or the rank with the widest of uneven columns would get every block.
  static std::uint64_t claim(std::size_t held, std::size_t bytes) {
    if (held == bytes) return kHoldsAll;
    return 8 * held > 5 * bytes ? 2 : 1;
  }

  static std::uint64_t of(std::uint64_t claim, std::uint64_t luck, int rank) {
    return (claim << 62) | (luck >> 34 << 32) | rank;
  }
  static int rank_in(std::uint64_t bid) { return static_cast<int>(bid & 0xFFFF'FFFF); }
  static bool holds_all(std::uint64_t bid) { return bid >> 62 == kHoldsAll; }
};

/// The elements of the array that lie in the block.
FlatRange range_in(const PlacedArray& array, const Block& block) {
  const auto index_at = [&](std::uint64_t offset) {
    const std::uint64_t bytes = std::max(offset, array.begin) - array.begin;
    return std::min<std::int64_t>(static_cast<std::int64_t>(elements_in(bytes, array.dtype)),
                                  element_count(array.shape));
  };
  return {index_at(block.begin), index_at(block.begin + block.bytes) - index_at(block.begin)};
}

std::vector<Piece> cut_into_pieces(const IoPlan& io_plan, std::span<const LocalShard> shards) {
  std::vector<Piece> pieces;
  for (const LocalShard& shard : shards) {
    const PlacedArray& array = io_plan.arrays[shard.array];
    const std::int64_t count = element_count(shard.box.shape);
    for (std::int64_t first = 0; first < count; first += pieces.back().count) {
      const Block block = io_plan.blocks.block_at(
          array.file,
          array.begin + (flat_index_of(array.shape, shard.box, first) * size_of(array.dtype)));
      const FlatRange range = range_in(array, block);
      const std::int64_t end = elements_before(array.shape, shard.box, range.begin + range.count);
      pieces.push_back(
          {block.number, shard.array, shard.box, first, end - first, io_plan.group.rank(), &shard});
    }
  }
  return pieces;
}

/// Each block's winning bid, or 0 if no rank holds any of it.
std::vector<std::uint64_t> auction(const IoPlan& io_plan, const std::vector<Piece>& pieces,
                                   std::optional<int> sole_owner) {
  const int self = io_plan.group.rank();
  std::vector<std::uint64_t> bids(io_plan.blocks.count());
  for (const Piece& piece : pieces) bids[piece.block] += io_plan.bytes_of(piece);
  for (std::size_t block = 0; block < bids.size(); ++block) {
    if (bids[block] == 0) continue;
    // In turn where all ranks have a block, and by chance where only some do.
    const bool has_turn = std::cmp_equal(block % io_plan.group.size(), self);
    const std::uint64_t claim = Bid::claim(bids[block], io_plan.blocks.block(block).bytes);
    const std::uint64_t luck = has_turn ? ~0ULL : mix(mix(block, self), 0);
    const int bidder = sole_owner.value_or(self);
    bids[block] = Bid::of(bidder == self ? claim : 1, luck, bidder);
  }
  return Access::state(io_plan.group)
      .bootstrap()
      .all_reduce_max("sharing out a checkpoint's blocks", bids);
}

Piece read_offer(ByteReader& metadata, int holder) {
  return {static_cast<std::size_t>(metadata.number()),
          static_cast<std::size_t>(metadata.number()),
          {metadata.numbers(), metadata.numbers()},
          metadata.number(),
          metadata.number(),
          holder};
}

void write_offer(ByteWriter& metadata, const Piece& piece) {
  metadata.number(static_cast<std::int64_t>(piece.block))
      .number(static_cast<std::int64_t>(piece.array));
  metadata.numbers(piece.box.offset)
      .numbers(piece.box.shape)
      .number(piece.first)
      .number(piece.count);
}

[[noreturn]] void refuse_gap(const IoPlan& io_plan, const Block& block, std::uint64_t offset) {
  for (const PlacedArray& array : io_plan.arrays) {
    if (array.file != block.file || offset < array.begin) continue;
    const std::size_t index = elements_in(offset - array.begin, array.dtype);
    if (std::cmp_less(index, element_count(array.shape))) {
      refuse(
          "no rank holds element {} of \"{}\" [{}]; the state's group must have all ranks of its "
          "mesh",
          index, array.name, join(array.shape));
    }
  }
  refuse("no rank holds byte {} of {}", offset, io_plan.blocks.names()[block.file]);
}

/// Of the offers for one array and block, keeps those that are needed to fill its range.
/// Returns how many of its elements lie before the first gap.
std::int64_t choose_cover(const PlacedArray& array, FlatRange range, std::span<Piece*> offers) {
  const auto whole = std::ranges::find(offers, range.count, &Piece::count);
  if (whole != offers.end()) {
    for (Piece* offer : offers) offer->count = offer == *whole ? range.count : 0;
    return range.count;
  }
  std::string filled(range.count, '\0');
  std::set<std::pair<Shape, Shape>> boxes;
  for (Piece* offer : offers) {
    if (!boxes.emplace(offer->box.offset, offer->box.shape).second) offer->count = 0;
    for_each_run(array.shape, offer->box, {offer->first, offer->count}, [&](FlatRange run) {
      std::fill_n(filled.begin() + (run.begin - range.begin), run.count, '\1');
    });
  }
  return static_cast<std::int64_t>(std::min(filled.find('\0'), filled.size()));
}

/// Leaves a count of 0 in the offers that it does not take.
void choose_offers(const IoPlan& io_plan, const Block& block, std::vector<Piece>& offers) {
  std::vector<Piece*> order;
  order.reserve(offers.size());
  for (Piece& offer : offers) order.push_back(&offer);
  // Its own first, and then any, so that replicas share the sending.
  std::ranges::sort(order, {}, [&](const Piece* offer) {
    return std::tuple(io_plan.arrays[offer->array].begin, offer->shard == nullptr,
                      mix(mix(block.number, offer->peer), 0));
  });
  std::uint64_t covered = block.begin;
  for (auto first = order.begin(); first != order.end();) {
    const PlacedArray& array = io_plan.arrays[(*first)->array];
    if (array.begin > covered) break;
    const auto end = std::find_if(
        first, order.end(), [&](const Piece* offer) { return offer->array != (*first)->array; });
    covered += choose_cover(array, range_in(array, block), {first, end}) * size_of(array.dtype);
    first = end;
  }
  if (covered < block.begin + block.bytes) refuse_gap(io_plan, block, covered);
}

/// Both sides drop the offers that the owners do not take. They list them in the same order.
void settle_offers(IoPlan& io_plan) {
  MetadataByRank answers;
  Access::state(io_plan.group).bootstrap().all_or_none("checking a state's boxes", [&] {
    for (IoPlan::Round& round : io_plan.rounds) {
      if (round.block) choose_offers(io_plan, io_plan.blocks.block(*round.block), round.of_block);
      for (const Piece& offer : round.of_block) {
        if (offer.shard == nullptr) answers[offer.peer] += offer.count > 0 ? 'y' : 'n';
      }
    }
  });
  answers = all_to_all_metadata(io_plan.group, answers);
  std::map<int, std::size_t> heard;
  for (IoPlan::Round& round : io_plan.rounds) {
    for (Piece& offer : round.for_others) {
      if (answers[offer.peer][heard[offer.peer]++] == 'n') offer.count = 0;
    }
    for (std::vector<Piece>* pieces : {&round.of_block, &round.for_others}) {
      std::erase_if(*pieces, [](const Piece& piece) { return piece.count == 0; });
    }
  }
}

/// Returns each block's round.
std::vector<std::size_t> assign_rounds(IoPlan& io_plan, const std::vector<std::uint64_t>& bids) {
  std::vector<std::size_t> round_of(bids.size());
  std::map<int, std::size_t> taken;
  for (std::size_t number = 0; number < bids.size(); ++number) {
    const Block block = io_plan.blocks.block(number);
    if (bids[number] == 0) {
      if (io_plan.direction == IoPlan::Direction::to_blocks)
        refuse_gap(io_plan, block, block.begin);
      continue;
    }
    const int owner = Bid::rank_in(bids[number]);
    const std::size_t round = round_of[number] = taken[owner]++;
    if (round == io_plan.rounds.size()) io_plan.rounds.emplace_back();
    io_plan.rounds[round].all_bytes += block.bytes;
    if (owner == io_plan.group.rank()) io_plan.rounds[round].block = number;
  }
  for (const auto& [owner, count] : taken) io_plan.owners.push_back(owner);
  return round_of;
}

}  // namespace

IoPlan::IoPlan(const Group& ranks, const BlockMap& of_blocks,
               std::span<const PlacedArray> of_arrays, std::span<const LocalShard> shards,
               Direction way, std::optional<int> sole_owner)
    : group(ranks), blocks(of_blocks), arrays(of_arrays), direction(way) {
  const bool writes = way == Direction::to_blocks;
  std::vector pieces = cut_into_pieces(*this, shards);
  const std::vector bids = auction(*this, pieces, sole_owner);
  const std::vector round_of = assign_rounds(*this, bids);

  std::map<int, ByteWriter> offers;
  for (Piece& piece : pieces) {
    Round& round = rounds[round_of[piece.block]];
    piece.peer = Bid::rank_in(bids[piece.block]);
    if (piece.peer == group.rank()) {
      round.of_block.push_back(std::move(piece));
    } else if (!writes || !Bid::holds_all(bids[piece.block])) {
      write_offer(offers[piece.peer], piece);
      round.for_others.push_back(std::move(piece));
    }
  }
  MetadataByRank by_rank;
  for (auto& [owner, metadata] : offers) by_rank[owner] = std::move(metadata.bytes);
  for (const auto& [holder, text] : all_to_all_metadata(group, by_rank)) {
    for (ByteReader metadata(text); !metadata.at_end();) {
      Piece piece = read_offer(metadata, holder);
      rounds[round_of[piece.block]].of_block.push_back(std::move(piece));
    }
  }
  if (writes) settle_offers(*this);
}

std::pair<std::size_t, std::size_t> IoPlan::span_of(const Piece& piece) const {
  const PlacedArray& array = arrays[piece.array];
  const auto byte_of = [&](std::int64_t element) {
    return array.begin + (flat_index_of(array.shape, piece.box, element) * size_of(array.dtype)) -
           blocks.block(piece.block).begin;
  };
  return {byte_of(piece.first), byte_of(piece.first + piece.count - 1) + size_of(array.dtype)};
}

std::int64_t IoPlan::start_of(const Piece& piece) const {
  const PlacedArray& array = arrays[piece.array];
  const auto shift = static_cast<std::int64_t>(array.begin - blocks.block(piece.block).begin);
  return (shift / static_cast<std::int64_t>(size_of(array.dtype))) +
         flat_index_of(array.shape, piece.box, 0);
}

}  // namespace meshard::detail
