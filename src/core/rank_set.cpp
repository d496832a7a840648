#include "core/rank_set.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace meshard::detail {

RankSet::RankSet(std::vector<Run> runs) {
  std::ranges::sort(runs, {}, &Run::first);
  for (const Run& run : runs) {
    if (!runs_.empty() && run.first <= runs_.back().last + 1) {
      runs_.back().last = std::max(runs_.back().last, run.last);
    } else {
      runs_.push_back(run);
    }
  }
}

RankSet RankSet::of(std::span<const int> ranks) {
  std::vector<Run> runs;
  runs.reserve(ranks.size());
  for (const int rank : ranks) runs.push_back({rank, rank});
  return RankSet(std::move(runs));
}

int RankSet::size() const {
  int size = 0;
  for (const Run& run : runs_) size += run.last - run.first + 1;
  return size;
}

std::vector<int> RankSet::ranks() const {
  std::vector<int> ranks;
  for (const Run& run : runs_) {
    for (int rank = run.first; rank <= run.last; ++rank) ranks.push_back(rank);
  }
  return ranks;
}

RankSet RankSet::operator|(const RankSet& other) const {
  std::vector<Run> both = runs_;
  both.insert(both.end(), other.runs_.begin(), other.runs_.end());
  return RankSet(std::move(both));
}

RankSet RankSet::operator-(const RankSet& other) const {
  RankSet rest;
  auto cut = other.runs_.begin();
  for (Run run : runs_) {
    while (cut != other.runs_.end() && cut->last < run.first) ++cut;
    for (auto each = cut; each != other.runs_.end() && each->first <= run.last; ++each) {
      if (each->first > run.first) rest.runs_.push_back({run.first, each->first - 1});
      run.first = each->last + 1;
    }
    if (run.first <= run.last) rest.runs_.push_back(run);
  }
  return rest;
}

std::string RankSet::describe() const {
  constexpr std::size_t kMostPieces = 8;
  constexpr std::size_t kShortestSeries = 4;
  const std::vector<int> all = ranks();
  std::vector<std::string> pieces;
  std::size_t first = 0;
  for (; first < all.size() && pieces.size() < kMostPieces; ++first) {
    const int step = first + 1 < all.size() ? all[first + 1] - all[first] : 0;
    std::size_t last = first;
    while (last + 1 < all.size() && all[last + 1] - all[last] == step) ++last;
    if (step == 1) {
      pieces.push_back(fmt::format("{}-{}", all[first], all[last]));
    } else if (last - first + 1 >= kShortestSeries) {
      pieces.push_back(fmt::format("{}-{} in steps of {}", all[first], all[last], step));
    } else {
      pieces.push_back(std::to_string(all[first]));
      last = first;
    }
    first = last;
  }
  return fmt::format("{} {}{}", all.size() == 1 ? "rank" : "ranks", join(pieces),
                     first < all.size() ? fmt::format(" and {} more", all.size() - first) : "");
}

}  // namespace meshard::detail
