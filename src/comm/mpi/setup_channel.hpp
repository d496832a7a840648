#pragma once

#include <mpi.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/mpi/waiter.hpp"

namespace meshard::detail {

/// How the ranks of a group reach agreement outside the data path. Every call is collective and
/// blocking, has a deadline, and checks that all ranks are there for the same `what`.
class SetupChannel {
 public:
  /// `ranks` holds each member's context rank, and `scope` names them in errors.
  SetupChannel(MPI_Comm comm, std::vector<int> ranks, std::string scope, Waiter waiter);

  [[nodiscard]] MPI_Comm comm() const { return comm_; }

  /// The error that has left the members out of step, if any.
  [[nodiscard]] const Error* failure() const { return failure_ ? &*failure_ : nullptr; }

  /// Each member's value.
  std::vector<std::uint64_t> gather(std::string_view what, std::uint64_t value);

  /// The root's bytes.
  std::string broadcast(std::string_view what, std::string_view text, int root);

  /// Whether the condition holds on all members.
  bool all(std::string_view what, bool condition);

  /// Returns once all members are sure to enter the blocking MPI call that follows.
  void guard(std::string_view what);

  /// Unless all descriptions are equal, throws on all members, quoting the first line that differs.
  void agree(std::string_view what, const std::string& description);

  /// Runs a local step. If it throws anywhere, all members throw the first such member's error.
  void all_or_none(std::string_view what, const std::function<void()>& step);

 private:
  struct Word {
    std::uint64_t what = 0;
    std::uint64_t value = 0;
  };

  void wait(MPI_Request& request, std::string_view what);

  MPI_Comm comm_;
  std::vector<int> ranks_;
  std::string scope_;
  Waiter waiter_;
  std::optional<Error> failure_;

  // MPI's buffers are members, because a request that timed out cannot be taken back.
  Word own_word_;
  std::vector<Word> words_;
  std::string text_;
};

}  // namespace meshard::detail
