// A region is what a tile of the source shares with one of the target. Sender and receiver each
// work out from the source's tile who sends a region to whom, so they agree without a word.

#include "layout/exchange.hpp"

#include <algorithm>
#include <span>
#include <tuple>

#include "core/arithmetic.hpp"
#include "layout/tiling.hpp"

namespace meshard::detail {
namespace {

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
    for (int index = 0; index < each; ++index)
      found.push_back(((region * each) + index) % holders_);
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
          add_stretch(
              plan_.receives, plan_.received,
              {deliveries.rank_of(adders[part]), box, even_part(count, std::ssize(adders), part)});
        }
      } else if (const int sender = deliveries.sender(region, seat->copy); sender == rank_) {
        plan_.kept = std::move(box);
      } else {
        add_stretch(plan_.receives, plan_.received, {sender, std::move(box), {.count = count}});
      }
    }
  }

 private:
  void add_stretch(std::vector<Stretch>& list, std::int64_t& traffic, Stretch stretch) const {
    if (stretch.peer != rank_) traffic += stretch.range.count;
    if (stretch.range.count > 0) list.push_back(std::move(stretch));
  }

  void send(const Deliveries& deliveries, int region) {
    for (int copy = 0; copy < target_.copies(); ++copy) {
      const int receiver = deliveries.receiver(region, copy);
      if (receiver == rank_ || deliveries.sender(region, copy) != rank_) continue;
      Box box = deliveries.box_of(region);
      const FlatRange all = {.count = element_count(box.shape)};
      add_stretch(plan_.sends, plan_.sent, {receiver, std::move(box), all});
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
      add_stretch(plan_.terms, plan_.terms_sent, {adder, box, range});
      if (adder != rank_) continue;
      plan_.terms_received += range.count * (source_.terms() - 1);
      for (int copy = 0; copy < target_.copies(); ++copy) {
        add_stretch(plan_.sends, plan_.sent,
                    {deliveries.receiver(region, copy), box, range, results_});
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
