#pragma once

#include <array>
#include <memory>

#include "comm/algorithms/inter_node/agreement.hpp"
#include "comm/algorithms/inter_node/library_buffers.hpp"
#include "comm/descriptors/call.hpp"
#include "core/deadline.hpp"

namespace meshard::detail {

/// Which of a call's buffers MPI uses where they lie.
struct DirectAccess {
  bool input = false;
  bool output = false;
  /// No member stages anything, so the sizes of staging memory limit no message.
  bool on_all_members = false;
};

/// A blocking call that fails goes on for this long without progress before it gives up, because
/// the peers may need its messages to get their buffers back from MPI.
inline constexpr Seconds kGracePeriod{1.0};

/// Decides whether MPI may use the buffers of a long call across nodes. MPI cannot be made to
/// release a buffer whose peer has left, so:
///
/// - If the call is blocking on all members, MPI may use any buffer. After the agreement no member
///   leaves early, since each goes on when it fails. Only if a peer stops in mid-transfer does a
///   buffer stay with MPI, and the job must then end.
/// - Otherwise a member may be cancelled at any time. MPI then reads only library buffers, which
///   stay mapped for as long as it needs them. The call ends with a second agreement, so that no
///   member trusts data that was read from a buffer after its owner had given up. MPI writes only
///   to FSDP's gathered copy, since a program may reuse any other output once the call has failed.
///
/// tests/models/direct_buffers.pml checks these rules. Using it needs the HostBackend's lock.
class DirectBuffers {
 public:
  explicit DirectBuffers(const LibraryBuffers& library) : library_(library) {}

  /// Starts a call. `usable` are the buffers that its algorithm can use without staging. Returns
  /// this member's Agreement::facts.
  std::uint64_t offer(const Call& call, DirectAccess usable) {
    std::uint64_t facts = call.hints.is_blocking ? 0 : Agreement::kEnqueued;
    const auto offer_one = [&](ConstView view, bool is_usable, bool may_outlast_the_call) {
      if (view.count() == 0) return Offer();
      if (!is_usable) {
        facts |= Agreement::kStages;
        return Offer();
      }
      Offer one{.view = view, .owner = may_outlast_the_call ? library_.owner_of(view) : nullptr};
      facts |= one.owner ? Agreement::kOffersLibrary : Agreement::kOffersOrdinary;
      return one;
    };
    offers_ = {offer_one(call.input, usable.input, true),
               offer_one(call.output, usable.output, call.collective == Collective::shared_gather)};
    // No member can have begun this call before this member began the last one.
    const Clock::time_point now = Clock::now();
    if (now - std::exchange(last_start_, now) > kGracePeriod / 4) facts |= Agreement::kMayBeLate;
    return facts;
  }

  /// Whether the members must agree again first. A late member can pass one agreement on the
  /// messages of members that have since given up. A second proves that they are still there.
  static bool needs_guard(const Agreement& all) {
    return all.has(Agreement::kMayBeLate) && !all.has(Agreement::kEnqueued) &&
           all.has(Agreement::kOffersOrdinary | Agreement::kOffersLibrary);
  }

  static bool needs_closing(const Agreement& all) {
    return all.has(Agreement::kEnqueued) && all.has(Agreement::kOffersLibrary);
  }

  DirectAccess decide(const Agreement& all) {
    must_come_back_ = !all.has(Agreement::kEnqueued);
    const auto is_direct = [&](const Offer& one) {
      return one.view.count() > 0 && (must_come_back_ || one.owner);
    };
    return {.input = is_direct(offers_[0]),
            .output = is_direct(offers_[1]),
            .on_all_members = !all.has(Agreement::kStages) &&
                              (must_come_back_ || !all.has(Agreement::kOffersOrdinary))};
  }

  void end_call() { offers_ = {}; }

  /// Whether the buffer of a message is the caller's, who must not return while MPI has it.
  [[nodiscard]] bool must_come_back(ConstView buffer) const {
    return must_come_back_ &&
           (overlap(buffer, offers_[0].view) || overlap(buffer, offers_[1].view));
  }

  /// What keeps the call's library buffers mapped.
  [[nodiscard]] std::array<std::shared_ptr<void>, 2> owners() const {
    return {offers_[0].owner, offers_[1].owner};
  }

 private:
  struct Offer {
    ConstView view;
    std::shared_ptr<void> owner;
  };

  const LibraryBuffers& library_;
  std::array<Offer, 2> offers_;  ///< The input and the output.
  bool must_come_back_ = false;
  Clock::time_point last_start_;
};

}  // namespace meshard::detail
