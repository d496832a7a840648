#pragma once

#include <span>
#include <string>
#include <vector>

namespace meshard::detail {

/// Ranks as runs, so that thousands take few bytes and few words.
class RankSet {
 public:
  struct Run {
    int first = 0;
    int last = 0;

    bool operator==(const Run& other) const = default;
  };

  RankSet() = default;
  /// In any order, and overlapping or not.
  explicit RankSet(std::vector<Run> runs);
  static RankSet of(std::span<const int> ranks);
  static RankSet only(int rank) { return RankSet({{rank, rank}}); }
  static RankSet below(int size) { return RankSet({{0, size - 1}}); }

  [[nodiscard]] const std::vector<Run>& runs() const { return runs_; }
  [[nodiscard]] bool empty() const { return runs_.empty(); }
  [[nodiscard]] int size() const;
  [[nodiscard]] std::vector<int> ranks() const;

  [[nodiscard]] RankSet operator|(const RankSet& other) const;
  [[nodiscard]] RankSet operator&(const RankSet& other) const { return *this - (*this - other); }
  [[nodiscard]] RankSet operator-(const RankSet& other) const;
  bool operator==(const RankSet& other) const = default;

  /// "rank 3", or "ranks 0-2, 8-64 in steps of 8", and never much longer.
  [[nodiscard]] std::string describe() const;

 private:
  std::vector<Run> runs_;  ///< Ascending, with gaps between.
};

inline std::string describe_ranks(const std::vector<int>& ranks) {
  return RankSet::of(ranks).describe();
}

}  // namespace meshard::detail
