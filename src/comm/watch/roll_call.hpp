#pragma once

#include <map>
#include <optional>

#include "comm/watch/post.hpp"
#include "comm/watch/roll.hpp"

namespace meshard::detail {

/// Finds out where all ranks are, by gossip: a rank that hears of a roll adds its answers and
/// passes it on. Nothing is sent until a rank asks, and no rank relies on any other. One thread at
/// a time.
class RollCall {
 public:
  explicit RollCall(const Recorder& recorder) : recorder_(recorder) {}

  void open(MPI_Comm comm, int tag);

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const Roll& roll() const { return roll_; }
  [[nodiscard]] const Post& post() const { return post_; }

  /// How long the answers may take, if all ranks that listen are to be heard.
  [[nodiscard]] Seconds window() const;

  /// Whether a roll is going round, so that it pays to look often.
  [[nodiscard]] bool is_lively() const;

  /// Puts a question, unless it is on the roll. Call it before each look until the answers are in.
  void ask(const Fact& question);

  /// Takes in the news, and with `speak` answers it and passes it on. Says whether this rank has
  /// now answered a roll for the first time.
  bool look(bool speak);

 private:
  [[nodiscard]] bool is_stale() const;
  void join(std::uint64_t epoch);
  void take_in(const Roll& news);
  void pass_on();

  const Recorder& recorder_;
  Post post_;
  int rank_ = 0;
  int size_ = 1;
  Roll roll_;
  std::optional<Clock::time_point> joined_;
  bool has_answered_ = false;
  std::uint64_t version_ = 0;  ///< Grows with each change of the roll.
  std::uint64_t version_answered_ = 0;
  std::map<int, std::uint64_t> version_sent_;  ///< By partner.
};

}  // namespace meshard::detail
