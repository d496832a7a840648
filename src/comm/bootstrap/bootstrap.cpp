#include "comm/bootstrap/bootstrap.hpp"

#include <algorithm>
#include <utility>

#include "comm/transports/network/limits.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kLongestText = std::size_t{1} << 30;
constexpr std::size_t kLongestQuote = 200;
constexpr std::size_t kLongestHostName = 64;

template <class Item, class Differs>
std::optional<int> first_member_where(const std::vector<Item>& items, Differs differs) {
  const auto found = std::find_if(items.begin(), items.end(), differs);
  if (found == items.end()) return std::nullopt;
  return static_cast<int>(found - items.begin());
}

std::string quote_line(const std::vector<std::string_view>& lines, std::size_t index) {
  if (index >= lines.size()) return "nothing more";
  return fmt::format("'{}{}'", lines[index].substr(0, kLongestQuote),
                     lines[index].size() > kLongestQuote ? "..." : "");
}

}  // namespace

// Every collective call of the channel begins with this one.
std::vector<std::uint64_t> Bootstrap::gather(std::string_view what, std::uint64_t value) {
  std::vector<std::uint64_t> values;
  user_.run([&] { values = gather_alone(what, value); },
            [&] {
              fail(ErrorCode::misuse, "{} on {}: two threads used the group at once", what,
                   scope().label);
            });
  return values;
}

std::vector<std::uint64_t> Bootstrap::gather_alone(std::string_view what, std::uint64_t value) {
  if (failure_) throw Error(*failure_);
  own_word_ = {.what = fingerprint(what), .value = value};
  words_.resize(scope().ranks.size());
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallgather(&own_word_, sizeof(Word), MPI_BYTE, words_.data(), sizeof(Word),
                           MPI_BYTE, comm_, &request),
            "MPI_Iallgather");
  wait(request, what);

  if (first_member_where(words_, [&](const Word& word) { return word.what != own_word_.what; })) {
    report_other_call(what);
  }
  std::vector<std::uint64_t> values(words_.size());
  std::transform(words_.begin(), words_.end(), values.begin(),
                 [](const Word& word) { return word.value; });
  return values;
}

// All members have seen the difference, so they can still meet to find out what it is.
void Bootstrap::report_other_call(std::string_view what) {
  const std::vector<std::string> calls = gather_texts(what, what, kLongestQuote);
  const int other = first_member_where(calls, [&](const std::string& call) {
                      return call != calls[0];
                    }).value_or(0);
  waiter_.engine().note_failure_thrown();
  throw Error(failure_.emplace(waiter_.watchdog().with_record(
      {ErrorCode::mismatch,
       fmt::format(
           "{} on {}: the ranks are in different calls: rank {} in '{}', but rank {} in '{}'", what,
           scope().label, scope().ranks[0], calls[0], scope().ranks[other], calls[other])})));
}

std::vector<std::string> Bootstrap::all_gather_names(std::string_view what, std::string_view name) {
  gather(what, 0);
  return gather_texts(what, name, kLongestHostName);
}

std::vector<std::string> Bootstrap::gather_texts(std::string_view what, std::string_view text,
                                                 std::size_t width) {
  text_.assign(width * scope().ranks.size(), '\0');
  text.copy(&text_[width * rank_in(comm_)], width);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, text_.data(), static_cast<int>(width),
                           MPI_BYTE, comm_, &request),
            "MPI_Iallgather");
  wait(request, what);
  std::vector<std::string> texts;
  for (std::size_t at = 0; at < text_.size(); at += width) {
    const std::string_view padded = std::string_view(text_).substr(at, width);
    texts.emplace_back(padded.substr(0, padded.find('\0')));
  }
  text_ = {};
  return texts;
}

std::vector<std::uint64_t> Bootstrap::all_reduce_min(std::string_view what,
                                                     std::vector<std::uint64_t> values) {
  gather(what, 0);
  values_ = std::move(values);
  // Some MPIs compare unsigned numbers as signed ones. With the top bit flipped, those are right.
  for (std::uint64_t& value : values_) value ^= std::uint64_t{1} << 63;
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallreduce(MPI_IN_PLACE, values_.data(), static_cast<int>(values_.size()),
                           MPI_INT64_T, MPI_MIN, comm_, &request),
            "MPI_Iallreduce");
  wait(request, what);
  for (std::uint64_t& value : values_) value ^= std::uint64_t{1} << 63;
  return std::exchange(values_, {});
}

std::vector<std::uint64_t> Bootstrap::all_to_all(std::string_view what,
                                                 const std::vector<std::uint64_t>& values) {
  gather(what, 0);
  values_ = values;
  values_.resize(2 * values.size());
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ialltoall(values_.data(), 1, MPI_UINT64_T, &values_[values.size()], 1, MPI_UINT64_T,
                          comm_, &request),
            "MPI_Ialltoall");
  wait(request, what);
  return {values_.begin() + std::ssize(values), values_.end()};
}

std::array<std::string, 2> Bootstrap::exchange(std::string_view what, Offer to_receiver,
                                               Offer to_sender) {
  if (failure_) throw Error(*failure_);
  const std::array halves = {to_receiver, to_sender};
  const std::array tags = {to_receiver_tag, to_sender_tag};
  std::array<MPI_Request, 4> requests{};
  for (std::size_t half = 0; half < 2; ++half) {
    const int peer = halves[half].member == kNobody ? MPI_PROC_NULL : halves[half].member;
    const auto bytes = static_cast<int>(halves[half].bytes.size());
    exchanged_[half] = exchanged_[half + 2] = halves[half].bytes;
    check_mpi(MPI_Irecv(exchanged_[half].data(), bytes, MPI_BYTE, peer, tags[1 - half], comm_,
                        &requests[half]),
              "MPI_Irecv");
    check_mpi(MPI_Isend(exchanged_[half + 2].data(), bytes, MPI_BYTE, peer, tags[half], comm_,
                        &requests[half + 2]),
              "MPI_Isend");
  }
  for (std::size_t each = 0; each < requests.size(); ++each) {
    const int member = halves[each % 2].member;
    wait(requests[each], what, scope().ranks[member == kNobody ? rank_in(comm_) : member]);
  }
  return {exchanged_[0], exchanged_[1]};
}

bool Bootstrap::all(std::string_view what, bool condition) {
  const std::vector<std::uint64_t> votes = gather(what, condition ? 1 : 0);
  return std::find(votes.begin(), votes.end(), 0) == votes.end();
}

void Bootstrap::guard(std::string_view what) {
  // The second round shows a latecomer that the others have not given up on the first.
  gather(what, 0);
  gather(what, 0);
}

void Bootstrap::agree(std::string_view what, const std::string& description) {
  const std::vector<std::uint64_t> prints = gather(what, fingerprint(description));
  const auto other =
      first_member_where(prints, [&](std::uint64_t print) { return print != prints[0]; });
  if (!other) return;

  const std::string first_text = broadcast(what, description, 0);
  const std::string other_text = broadcast(what, description, *other);
  const std::vector<std::string_view> first = split(first_text, '\n');
  const std::vector<std::string_view> second = split(other_text, '\n');
  const std::size_t line =
      std::mismatch(first.begin(), first.end(), second.begin(), second.end()).first - first.begin();
  fail(ErrorCode::mismatch, "{} on {}: the ranks disagree: rank {} has {}, but rank {} has {}",
       what, scope().label, scope().ranks[0], quote_line(first, line), scope().ranks[*other],
       quote_line(second, line));
}

void Bootstrap::all_or_none(std::string_view what, const std::function<void()>& step) {
  std::uint64_t status = 0;
  std::string message;
  std::string record;
  try {
    step();
  } catch (...) {
    const Error error = current_error();
    status = 1 + static_cast<std::uint64_t>(error.code());
    message = error.what();
    record = error.flight_record();
  }
  const std::vector<std::uint64_t> all = gather(what, status);
  if (const auto root = first_member_where(all, [](std::uint64_t each) { return each != 0; })) {
    throw Error(static_cast<ErrorCode>(all[*root] - 1), broadcast(what, message, *root),
                std::move(record));
  }
}

std::string Bootstrap::broadcast(std::string_view what, std::string_view text, int root) {
  const std::size_t length = std::min<std::size_t>(gather(what, text.size())[root], kLongestText);
  text_ = text;
  text_.resize(length);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibcast(text_.data(), static_cast<int>(length), MPI_BYTE, root, comm_, &request),
            "MPI_Ibcast");
  wait(request, what);
  return std::exchange(text_, {});
}

void Bootstrap::wait(MPI_Request& request, std::string_view what, int peer) {
  try {
    Waiter::Step(waiter_, what, peer).wait(request);
  } catch (const Error& error) {
    failure_ = error;
    throw;
  }
}

}  // namespace meshard::detail
