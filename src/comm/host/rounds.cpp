#include "comm/host/rounds.hpp"

#include <algorithm>
#include <utility>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

// Below this, a copy costs less than the round that gives lent memory back.
constexpr std::size_t kShortestLoan = 2048;

std::string describe_side(int rank, const Signature& signature) {
  std::string text = fmt::format("rank {} calls {}", rank, describe(signature));
  if (signature.line != 0) text += fmt::format(" (line {})", signature.line);
  return text;
}

}  // namespace

Rounds::Rounds(std::unique_ptr<Wire> wire, const Members& members, const Windows& windows,
               Seconds timeout)
    : wire_(std::move(wire)),
      members_(members),
      windows_(windows),
      deadline_(timeout),
      lent_(members.size()) {}

void Rounds::begin(const Call& call) {
  signature_ = call.signature();
  number_ = call.number;
  any_lent_ = false;
}

Location Rounds::offer(ConstView view) const {
  if (!wire_->shares_memory()) return {};
  if (view.bytes() < std::min(kShortestLoan, wire_->capacity(Wire::Pattern::scatter))) return {};
  return windows_.locate(view, members_.neighbour_places);
}

void Rounds::post(Wire::Pattern pattern, std::size_t bytes, Location lent, DType dtype) {
  wire_->post({.signature = signature_, .lent = lent, .dtype = dtype}, pattern, bytes);
  deadline_.restart();
  open_ = true;
}

bool Rounds::poll(Poller poller) {
  if (!open_) return true;
  if (!wire_->allows(poller)) return false;
  if (!wire_->poll()) {
    if (deadline_.expired()) report_timeout();
    return false;
  }
  open_ = false;
  read_notes();
  return true;
}

void Rounds::read_notes() {
  all_lent_ = true;
  for (int member = 0; member < members_.size(); ++member) {
    const Note& note = wire_->note_from(member);
    if (!note.signature.matches(signature_)) report_mismatch();
    lent_[member] =
        note.lent ? windows_.follow(note.lent, members_.neighbour_places[member]) : nullptr;
    all_lent_ = all_lent_ && note.lent;
    any_lent_ = any_lent_ || note.lent;
  }
}

// Every member sees all notes, so all of them fail, and name the same two ranks.
void Rounds::report_mismatch() const {
  const Signature first = wire_->note_from(0).signature;
  int other = 1;
  while (wire_->note_from(other).signature.matches(first)) ++other;
  const Signature second = wire_->note_from(other).signature;
  fail(ErrorCode::mismatch, "the ranks disagree on call {}: {}, but {}{}", number_,
       describe_side(members_.ranks[0], first), describe_side(members_.ranks[other], second),
       first.subject != second.subject
           ? "; they are at different places in a model, but must run its passes in one order"
           : "");
}

void Rounds::report_timeout() const {
  std::vector<int> absent = wire_->absent();
  for (int& member : absent) member = members_.ranks[member];
  fail(ErrorCode::timeout,
       "{} did not arrive at call {} within {} s; all ranks of a group must make the same calls, "
       "and MESHARD_TIMEOUT sets the limit",
       absent.empty() ? "a rank" : describe_ranks(absent), number_, deadline_.limit().count());
}

}  // namespace meshard::detail
