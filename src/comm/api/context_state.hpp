#pragma once

#include <mpi.h>

#include <exception>
#include <memory>
#include <optional>

#include "comm/api/group_registry.hpp"
#include "comm/api/rank_state.hpp"
#include "comm/diagnostics/timeline.hpp"

namespace meshard::detail {

/// The state behind a Context handle. It starts (context_start.cpp) and ends (context_end.cpp) the
/// parts that do the work. Handles of groups and meshes keep this object alive after the context
/// has ended. One thread at a time may start or end it.
///
/// A context ends in up to three steps:
///   finish   Collective. Waits for pending work and for the other ranks, and compares the calls.
///   stop     Local. Drops all work, and refuses new calls.
///   release  Local. Frees the memory and the MPI communicators.
class ContextState : public std::enable_shared_from_this<ContextState> {
 public:
  /// Collective over `comm`.
  static std::shared_ptr<ContextState> start(MPI_Comm comm, const ContextOptions& options,
                                             bool owns_mpi);

  RankState& rank() { return rank_; }
  GroupRegistry& groups() { return *groups_; }

  /// Finishes pending work and waits for all ranks to do so. Throws if a rank does not arrive, or
  /// if a call has failed on any rank: the error may not have reached the application yet.
  void finish_or_throw();

  /// See Context::fail.
  void fail_alone(const std::exception& error);
  /// The error that was passed to `fail_alone`, if any.
  [[nodiscard]] const std::optional<Error>& own_failure() const { return own_failure_; }

  /// Ends the context, and MPI if the context has started it. During unwinding it waits for no
  /// rank.
  void close() noexcept;

  /// After the end: whether all ranks took part in it. If not, MPI_Finalize may wait forever.
  [[nodiscard]] bool all_ranks_arrived() const { return shutdown_.all_ranks_arrived; }

  /// Leaves shared buffers mapped after the end, until the last handle is dropped. A language with
  /// a garbage collector cannot tell when the arrays that point into them are gone.
  void keep_buffers_mapped() { groups_->factory().host().heap->keep_mapped(); }

  [[noreturn]] void abort(const std::exception& error);

 private:
  /// Set-up traffic among all ranks of the context, outside any group.
  struct Everyone {
    Everyone(const std::shared_ptr<Endpoint>& endpoint, const std::shared_ptr<TagRanges>& tags,
             SetupWaits first_waits, std::vector<int> ranks)
        : channel(endpoint, tags, 0, std::move(ranks)), waits(std::move(first_waits)) {}

    GroupChannel channel;
    SetupWaits waits;
    Bootstrap bootstrap{channel, waits};
  };

  /// How far the context's end has come.
  struct Shutdown {
    bool has_begun = false;
    bool all_ranks_arrived = false;
    bool none_failed = false;
    bool failure_was_thrown = false;
    bool is_released = false;
    std::optional<Error> failure;  ///< The first error of the shutdown itself.
    /// Another rank's failure. The destructor leaves it to that rank, which may have handled it.
    std::optional<Error> peer_failure;
  };

  // context_start.cpp
  void connect(MPI_Comm comm, const ContextOptions& options);
  void report_unknown_variables();
  void start_diagnostics();
  void end_at_finalize();

  // context_end.cpp
  [[nodiscard]] std::optional<Error> failure() const;
  void run_and_record_failure(const std::function<void()>& step);
  void drain();
  void finish();
  void finish_with_all();
  bool vote_that_none_failed();
  void finish_and_report() noexcept;
  void announce(Refusals::Reach reach, std::string_view cause);
  void stop(std::string_view reason = {}) noexcept;
  void release() noexcept;
  void forget_finalize() noexcept;

  RankState rank_;
  std::shared_ptr<Endpoint> endpoint_;
  std::unique_ptr<Everyone> everyone_;
  std::unique_ptr<Timeline> timeline_;  ///< Null without a trace.
  std::unique_ptr<GroupRegistry> groups_;
  Shutdown shutdown_;
  std::mutex failing_mutex_;  ///< Several threads may call Context::fail at once.
  std::optional<Error> own_failure_;
  int finalize_key_ = MPI_KEYVAL_INVALID;
  int exceptions_at_birth_ = std::uncaught_exceptions();
  bool owns_mpi_ = false;
};

}  // namespace meshard::detail
