#include "comm/mpi/setup_channel.hpp"

#include <algorithm>
#include <utility>

#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kLongestText = std::size_t{1} << 30;
constexpr std::size_t kLongestQuote = 200;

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

SetupChannel::SetupChannel(MPI_Comm comm, std::vector<int> ranks, std::string scope, Waiter waiter)
    : comm_(comm), ranks_(std::move(ranks)), scope_(std::move(scope)), waiter_(waiter) {}

std::vector<std::uint64_t> SetupChannel::gather(std::string_view what, std::uint64_t value) {
  if (failure_) throw Error(*failure_);
  own_word_ = {.what = fingerprint(what), .value = value};
  words_.resize(ranks_.size());
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallgather(&own_word_, sizeof(Word), MPI_BYTE, words_.data(), sizeof(Word),
                           MPI_BYTE, comm_, &request),
            "MPI_Iallgather");
  wait(request, what);

  const auto stranger =
      first_member_where(words_, [&](const Word& word) { return word.what != own_word_.what; });
  if (stranger) {
    throw Error(failure_.emplace(
        ErrorCode::mismatch,
        fmt::format("{} on {}: rank {} is in another call; all must make the same calls", what,
                    scope_, ranks_[*stranger])));
  }
  std::vector<std::uint64_t> values(words_.size());
  std::transform(words_.begin(), words_.end(), values.begin(),
                 [](const Word& word) { return word.value; });
  return values;
}

bool SetupChannel::all(std::string_view what, bool condition) {
  const std::vector<std::uint64_t> votes = gather(what, condition ? 1 : 0);
  return std::find(votes.begin(), votes.end(), 0) == votes.end();
}

void SetupChannel::guard(std::string_view what) {
  // The second round shows a latecomer that the others have not given up on the first.
  gather(what, 0);
  gather(what, 0);
}

void SetupChannel::agree(std::string_view what, const std::string& description) {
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
       what, scope_, ranks_[0], quote_line(first, line), ranks_[*other], quote_line(second, line));
}

void SetupChannel::all_or_none(std::string_view what, const std::function<void()>& step) {
  std::uint64_t status = 0;
  std::string message;
  try {
    step();
  } catch (...) {
    const Error error = current_error();
    status = 1 + static_cast<std::uint64_t>(error.code());
    message = error.what();
  }
  const std::vector<std::uint64_t> all = gather(what, status);
  if (const auto root = first_member_where(all, [](std::uint64_t each) { return each != 0; })) {
    throw Error(static_cast<ErrorCode>(all[*root] - 1), broadcast(what, message, *root));
  }
}

std::string SetupChannel::broadcast(std::string_view what, std::string_view text, int root) {
  const std::size_t length = std::min<std::size_t>(gather(what, text.size())[root], kLongestText);
  text_ = text;
  text_.resize(length);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibcast(text_.data(), static_cast<int>(length), MPI_BYTE, root, comm_, &request),
            "MPI_Ibcast");
  wait(request, what);
  return std::exchange(text_, {});
}

void SetupChannel::wait(MPI_Request& request, std::string_view what) {
  try {
    waiter_.wait(request, fmt::format("{} on {}", what, scope_));
  } catch (const Error& error) {
    failure_ = error;
    throw;
  }
}

}  // namespace meshard::detail
