#pragma once

#include <mpi.h>

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/diagnostics/setup_wait.hpp"
#include "core/single_user.hpp"

namespace meshard::detail {

/// How the ranks of a group reach agreement outside the data path. Every call is collective and
/// blocking, has a deadline, and checks that all ranks are there for the same `what`.
class Bootstrap {
 public:
  /// The ranks of `comm` are those of the waiter's scope, in order.
  Bootstrap(MPI_Comm comm, Waiter waiter) : comm_(comm), waiter_(waiter) {}

  [[nodiscard]] MPI_Comm comm() const { return comm_; }
  [[nodiscard]] const Waiter& waiter() const { return waiter_; }

  /// The error that has left the members out of step, if any.
  [[nodiscard]] const Error* failure() const { return failure_ ? &*failure_ : nullptr; }

  /// Each member's value.
  std::vector<std::uint64_t> gather(std::string_view what, std::uint64_t value);

  /// Each member's text, cut to the length of a host's name.
  std::vector<std::string> all_gather_names(std::string_view what, std::string_view name);

  /// The least of all members' values at each place. All give as many.
  std::vector<std::uint64_t> all_reduce_min(std::string_view what,
                                            std::vector<std::uint64_t> values);

  /// Takes a value for each member, and gives the one from each.
  std::vector<std::uint64_t> all_to_all(std::string_view what,
                                        const std::vector<std::uint64_t>& values);

  /// Not collective: the two halves of an exchange each trade bytes with their peer, if there is
  /// one.
  struct Offer {
    int member = kNobody;
    std::string_view bytes;
  };
  std::array<std::string, 2> exchange(std::string_view what, Offer to_receiver, Offer to_sender);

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

  [[nodiscard]] const Scope& scope() const { return waiter_.scope(); }
  std::vector<std::uint64_t> gather_alone(std::string_view what, std::uint64_t value);
  void wait(MPI_Request& request, std::string_view what, int peer = kNobody);
  std::vector<std::string> gather_texts(std::string_view what, std::string_view text,
                                        std::size_t width);
  [[noreturn]] void report_other_call(std::string_view what);

  MPI_Comm comm_;
  Waiter waiter_;
  std::optional<Error> failure_;
  SingleUser user_;

  // MPI's buffers are members, because a request that timed out cannot be taken back.
  Word own_word_;
  std::vector<Word> words_;
  std::vector<std::uint64_t> values_;
  std::string text_;
  std::array<std::string, 4> exchanged_;
};

}  // namespace meshard::detail
