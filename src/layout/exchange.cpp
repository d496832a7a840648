// A tile is a box that is not empty, with all the ranks that hold it. A region is what a tile of
// the source shares with one of the target. Sender and receiver each work out from the source's
// tile who sends a region to whom, so they agree without a word.

#include "layout/exchange.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <tuple>

#include "core/arithmetic.hpp"

namespace meshard::detail {
namespace {

/// By dimension: which of its pieces that are not empty.
using Tile = std::array<int, kMostDimensions>;

/// The tiles from `first` on, `count` of them in each dimension. They are numbered row-major.
struct TileRange {
  Tile first{};
  Tile count{};
  std::size_t dims = 0;

  [[nodiscard]] int size() const {
    int all = 1;
    for (std::size_t dim = 0; dim < dims; ++dim) all *= count[dim];
    return all;
  }

  [[nodiscard]] Tile at(int number) const {
    Tile tile{};
    for (std::size_t dim = dims; dim-- > 0; number /= count[dim]) {
      tile[dim] = first[dim] + number % count[dim];
    }
    return tile;
  }

  [[nodiscard]] std::optional<int> number_of(const Tile& tile) const {
    int number = 0;
    for (std::size_t dim = 0; dim < dims; ++dim) {
      if (tile[dim] < first[dim] || tile[dim] >= first[dim] + count[dim]) return std::nullopt;
      number = number * count[dim] + tile[dim] - first[dim];
    }
    return number;
  }
};

/// One party's tiles and their holders.
class Tiling {
 public:
  struct Seat {
    Tile tile{};
    int copy = 0;
    int term = 0;
  };

  explicit Tiling(const Party& party)
      : party_(party),
        mesh_(party.distribution.mesh()),
        copies_(offsets_along(party.copy_axes)),
        terms_(offsets_along(party.term_axes)) {
    for (std::size_t dim = 0; dim < party.distribution.shape().size(); ++dim) list_pieces(dim);
  }

  [[nodiscard]] int copies() const { return static_cast<int>(copies_.size()); }
  [[nodiscard]] int terms() const { return static_cast<int>(terms_.size()); }

  /// Notes which of the other's pieces each of this one's meets.
  void meet(const Tiling& other) {
    for (std::size_t dim = 0; dim < pieces_.size(); ++dim) {
      const std::vector<Piece>& theirs = other.pieces_[dim];
      int first = 0;
      for (Piece& piece : pieces_[dim]) {
        while (theirs[first].end <= piece.begin) ++first;
        piece.first_met = first;
        while (theirs[first].end < piece.end) ++first;
        piece.met = first + 1 - piece.first_met;
      }
    }
  }

  [[nodiscard]] TileRange met_by(const Tile& tile) const {
    TileRange range{.dims = pieces_.size()};
    for (std::size_t dim = 0; dim < range.dims; ++dim) {
      range.first[dim] = pieces_[dim][tile[dim]].first_met;
      range.count[dim] = pieces_[dim][tile[dim]].met;
    }
    return range;
  }

  [[nodiscard]] int number_of(const Tile& tile) const {
    std::size_t number = 0;
    for (std::size_t dim = 0; dim < pieces_.size(); ++dim) {
      number = number * pieces_[dim].size() + tile[dim];
    }
    return static_cast<int>(number);
  }

  [[nodiscard]] Box shared_with(const Tile& tile, const Tiling& other, const Tile& theirs) const {
    Box box{.offset = Shape(pieces_.size()), .shape = Shape(pieces_.size())};
    for (std::size_t dim = 0; dim < pieces_.size(); ++dim) {
      const Piece& first = pieces_[dim][tile[dim]];
      const Piece& second = other.pieces_[dim][theirs[dim]];
      box.offset[dim] = std::max(first.begin, second.begin);
      box.shape[dim] = std::min(first.end, second.end) - box.offset[dim];
    }
    return box;
  }

  [[nodiscard]] int rank_at(const Seat& seat) const {
    int position = party_.base + copies_[seat.copy] + terms_[seat.term];
    for (std::size_t dim = 0; dim < pieces_.size(); ++dim) {
      position += pieces_[dim][seat.tile[dim]].offset;
    }
    return party_.distribution.ranks()[position];
  }

  /// Nothing for a rank that holds nothing.
  [[nodiscard]] std::optional<Seat> seat_of(int rank) const {
    const std::optional position = party_.distribution.position_of(rank);
    if (!position) return std::nullopt;
    Seat seat{.copy = index_along(party_.copy_axes, *position),
              .term = index_along(party_.term_axes, *position)};
    for (std::size_t dim = 0; dim < pieces_.size(); ++dim) {
      seat.tile[dim] = index_of_piece_[dim][party_.distribution.piece_at(*position, dim)];
      if (seat.tile[dim] < 0) return std::nullopt;
    }
    return seat;
  }

 private:
  struct Piece {
    std::int64_t begin = 0;
    std::int64_t end = 0;
    int offset = 0;  ///< What it adds to a position.
    int first_met = 0;
    int met = 0;
  };

  /// What each combination of coordinates adds to a position, row-major.
  [[nodiscard]] std::vector<int> offsets_along(const std::vector<int>& axes) const {
    std::vector<int> offsets = {0};
    for (const int axis : axes) {
      std::vector<int> more;
      for (const int before : offsets) {
        for (int at = 0; at < mesh_.size(axis); ++at)
          more.push_back(before + (at * mesh_.stride(axis)));
      }
      offsets = std::move(more);
    }
    return offsets;
  }

  [[nodiscard]] int index_along(const std::vector<int>& axes, int position) const {
    int index = 0;
    for (const int axis : axes) index = index * mesh_.size(axis) + mesh_.coordinate(position, axis);
    return index;
  }

  void list_pieces(std::size_t dim) {
    std::vector<int> axes;
    std::vector<std::int64_t> edges = {0, party_.distribution.shape()[dim]};
    for (const Distribution::Level& level : party_.distribution.levels(dim)) {
      axes.push_back(level.axis);
      edges = level.edges;
    }
    const std::vector<int> offsets = offsets_along(axes);
    std::vector<Piece>& pieces = pieces_.emplace_back();
    std::vector<int>& indices = index_of_piece_.emplace_back(offsets.size(), -1);
    for (std::size_t piece = 0; piece < offsets.size(); ++piece) {
      if (edges[piece] == edges[piece + 1]) continue;
      indices[piece] = static_cast<int>(pieces.size());
      pieces.push_back({.begin = edges[piece], .end = edges[piece + 1], .offset = offsets[piece]});
    }
  }

  const Party& party_;
  const MeshShape& mesh_;
  std::vector<int> copies_;
  std::vector<int> terms_;
  std::vector<std::vector<Piece>> pieces_;
  std::vector<std::vector<int>> index_of_piece_;  ///< -1 for an empty one.
};

/// Who gets what of one tile of the source. Each copy of each region is a delivery, to one rank.
class Deliveries {
 public:
  Deliveries(const Tiling& source, const Tiling& target, const Tile& tile)
      : source_(source),
        target_(target),
        tile_(tile),
        regions_(source.met_by(tile)),
        turn_(source.number_of(tile)),
        holders_(source.copies() * source.terms()) {
    for (int holder = 0; holder < holders_; ++holder) {
      const std::optional seat = target.seat_of(rank_of(holder));
      const std::optional region = seat ? regions_.number_of(seat->tile) : std::nullopt;
      if (seat && region) at_home_.push_back({*region, seat->term, seat->copy, holder});
    }
    std::ranges::sort(at_home_, {}, [](const AtHome& each) {
      return std::tuple(each.region, each.term, each.copy);
    });
    if (target.terms() > 1) keep_one_term_of_each_region();
  }

  [[nodiscard]] const TileRange& regions() const { return regions_; }
  [[nodiscard]] Box box_of(int region) const {
    return source_.shared_with(tile_, target_, regions_.at(region));
  }

  /// Holders are numbered by copy, and then by term.
  [[nodiscard]] int rank_of(int holder) const {
    return source_.rank_at({tile_, holder / source_.terms(), holder % source_.terms()});
  }

  [[nodiscard]] int receiver(int region, int copy) const {
    const auto home = first_from(region, 0);
    const bool some_hold_it = home != at_home_.end() && home->region == region;
    return target_.rank_at(
        {regions_.at(region), copy, some_hold_it ? home->term : turn_ % target_.terms()});
  }

  /// The holders take turns at the deliveries to ranks that lack the tile.
  [[nodiscard]] int sender(int region, int copy) const {
    const auto home = first_from(region, copy);
    if (home != at_home_.end() && home->region == region && home->copy == copy) {
      return rank_of(home->holder);
    }
    const int before =
        (region * target_.copies()) + copy - static_cast<int>(home - at_home_.begin());
    return rank_of((turn_ + before) % holders_);
  }

  /// The holders that each add up a part of the region: those that want it, or else some in turn.
  [[nodiscard]] std::vector<int> adders(int region) const {
    std::vector<int> found;
    for (const AtHome& home : std::span(first_from(region, 0), first_from(region + 1, 0))) {
      found.push_back(home.holder);
    }
    const int each = found.empty() ? std::max(holders_ / regions_.size(), 1) : 0;
    for (int index = 0; index < each; ++index) found.push_back((region * each + index) % holders_);
    return found;
  }

 private:
  /// A delivery to a rank that holds the tile.
  struct AtHome {
    int region;
    int term;
    int copy;
    int holder;
  };

  // All copies of a sum must hold a region in the same term. That is the one which most have.
  void keep_one_term_of_each_region() {
    std::vector<AtHome> kept;
    std::size_t of_region = 0;
    for (auto run = at_home_.begin(); run != at_home_.end();) {
      const auto end = std::find_if(run, at_home_.end(), [&](const AtHome& each) {
        return each.region != run->region || each.term != run->term;
      });
      if (kept.empty() || kept.back().region != run->region) of_region = kept.size();
      if (static_cast<std::size_t>(end - run) > kept.size() - of_region) {
        kept.resize(of_region);
        kept.insert(kept.end(), run, end);
      }
      run = end;
    }
    at_home_ = std::move(kept);
  }

  [[nodiscard]] std::vector<AtHome>::const_iterator first_from(int region, int copy) const {
    return std::ranges::lower_bound(at_home_, std::pair(region, copy), {}, [](const AtHome& each) {
      return std::pair(each.region, each.copy);
    });
  }

  const Tiling& source_;
  const Tiling& target_;
  Tile tile_;
  TileRange regions_;
  int turn_;
  int holders_;
  std::vector<AtHome> at_home_;
};

class ExchangePlanner {
 public:
  ExchangePlanner(const Party& source, const Party& target, int rank, Transfer& plan)
      : source_(source), target_(target), rank_(rank), plan_(plan) {
    source_.meet(target_);
    target_.meet(source_);
  }

  void give() {
    const std::optional seat = source_.seat_of(rank_);
    if (!seat) return;
    const Deliveries deliveries(source_, target_, seat->tile);
    for (int region = 0; region < deliveries.regions().size(); ++region) {
      source_.terms() > 1 ? give_terms(deliveries, region, seat->copy) : send(deliveries, region);
    }
  }

  void take() {
    const std::optional seat = target_.seat_of(rank_);
    const TileRange tiles = seat ? target_.met_by(seat->tile) : TileRange();
    for (int number = 0; seat && number < tiles.size(); ++number) {
      const Deliveries deliveries(source_, target_, tiles.at(number));
      const int region = deliveries.regions().number_of(seat->tile).value_or(0);
      if (deliveries.receiver(region, seat->copy) != rank_) continue;
      Box box = deliveries.box_of(region);
      const std::int64_t count = element_count(box.shape);
      if (source_.terms() > 1) {
        const std::vector<int> adders = deliveries.adders(region);
        for (std::int64_t part = 0; part < std::ssize(adders); ++part) {
          note(plan_.receives, plan_.received,
               {deliveries.rank_of(adders[part]), box, even_part(count, std::ssize(adders), part)});
        }
      } else if (const int sender = deliveries.sender(region, seat->copy); sender == rank_) {
        plan_.kept = std::move(box);
      } else {
        note(plan_.receives, plan_.received, {sender, std::move(box), {.count = count}});
      }
    }
  }

 private:
  void note(std::vector<Stretch>& list, std::int64_t& traffic, Stretch stretch) const {
    if (stretch.peer != rank_) traffic += stretch.range.count;
    if (stretch.range.count > 0) list.push_back(std::move(stretch));
  }

  void send(const Deliveries& deliveries, int region) {
    for (int copy = 0; copy < target_.copies(); ++copy) {
      const int receiver = deliveries.receiver(region, copy);
      if (receiver == rank_ || deliveries.sender(region, copy) != rank_) continue;
      Box box = deliveries.box_of(region);
      const FlatRange all = {.count = element_count(box.shape)};
      note(plan_.sends, plan_.sent, {receiver, std::move(box), all});
    }
  }

  // An adder gets its terms from its own copy of the source.
  void give_terms(const Deliveries& deliveries, int region, int own_copy) {
    const Box box = deliveries.box_of(region);
    const std::vector<int> adders = deliveries.adders(region);
    for (std::int64_t part = 0; part < std::ssize(adders); ++part) {
      const FlatRange range = even_part(element_count(box.shape), std::ssize(adders), part);
      if (adders[part] / source_.terms() != own_copy || range.count == 0) continue;
      const int adder = deliveries.rank_of(adders[part]);
      note(plan_.terms, plan_.terms_sent, {adder, box, range});
      if (adder != rank_) continue;
      plan_.terms_received += range.count * (source_.terms() - 1);
      for (int copy = 0; copy < target_.copies(); ++copy) {
        note(plan_.sends, plan_.sent, {deliveries.receiver(region, copy), box, range, results_});
      }
      ++results_;
    }
  }

  Tiling source_;
  Tiling target_;
  int rank_;
  Transfer& plan_;
  std::size_t results_ = 0;
};

}  // namespace

void plan_exchange(const Party& source, const Party& target, int rank, Transfer& plan) {
  if (element_count(source.distribution.shape()) == 0) return;
  ExchangePlanner planner(source, target, rank, plan);
  planner.give();
  planner.take();
  plan.sent += plan.terms_sent;
  plan.received += plan.terms_received;
}

}  // namespace meshard::detail
