// Bootstrap's votes, gathers and broadcasts. All are built on Bootstrap::all_reduce.

#include <algorithm>
#include <cstring>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/bootstrap/group_channel.hpp"
#include "core/bytes.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::size_t kLongestQuote = 200;

using Numbers = std::vector<std::uint64_t>;

std::string pack_numbers(const Numbers& numbers) {
  ByteWriter out;
  for (const std::uint64_t number : numbers) out.put(number);
  return std::move(out.bytes);
}

Numbers unpack_numbers(std::string_view bytes) {
  Numbers numbers(bytes.size() / sizeof(std::uint64_t));
  ByteReader in(bytes);
  for (std::uint64_t& number : numbers) in.get(number);
  return numbers;
}

void concatenate(std::string& left, std::string_view right) { left += right; }

template <class Operation>
Numbers reduce_elements(Bootstrap& members, std::string_view what, std::string_view name,
                        const Numbers& values, Operation operation) {
  return unpack_numbers(members.all_reduce(
      what, fmt::format("{} of {}", name, values.size()), pack_numbers(values),
      [&](std::string& left, std::string_view right) {
        Numbers result = unpack_numbers(left);
        std::ranges::transform(result, unpack_numbers(right), result.begin(), operation);
        left = pack_numbers(result);
      }));
}

std::string quote_line(const std::vector<std::string_view>& lines, std::size_t index) {
  if (index >= lines.size()) return "nothing more";
  return fmt::format("'{}{}'", lines[index].substr(0, kLongestQuote),
                     lines[index].size() > kLongestQuote ? "..." : "");
}

}  // namespace

void Bootstrap::barrier(std::string_view what) { all_reduce(what, "barrier", {}, concatenate); }

void Bootstrap::guard(std::string_view what) {
  // A late rank can pass one barrier on the messages of ranks that have since timed out. The second
  // barrier proves that those ranks are still there.
  barrier(what);
  barrier(what);
}

bool Bootstrap::all(std::string_view what, bool condition) {
  return all_reduce_min(what, {condition ? 1U : 0U})[0] == 1;
}

std::uint64_t Bootstrap::max(std::string_view what, std::uint64_t value) {
  return all_reduce_max(what, {value})[0];
}

Numbers Bootstrap::all_reduce_min(std::string_view what, const Numbers& values) {
  return reduce_elements(*this, what, "min", values, std::ranges::min);
}

Numbers Bootstrap::all_reduce_max(std::string_view what, const Numbers& values) {
  return reduce_elements(*this, what, "max", values, std::ranges::max);
}

Numbers Bootstrap::all_reduce_sum(std::string_view what, const Numbers& values) {
  return reduce_elements(*this, what, "sum", values, std::plus<>());
}

std::string Bootstrap::first_text(std::string_view what, std::string text) {
  return all_reduce(what, "first text", std::move(text),
                    [](std::string& left, std::string_view right) {
                      if (left.empty()) left = right;
                    });
}

void Bootstrap::agree(std::string_view what, const std::string& description) {
  const std::uint64_t hash = fingerprint(description);
  const Numbers bounds = all_reduce_min(what, {hash, ~hash});
  if (bounds[0] == ~bounds[1]) return;

  const std::string reference = broadcast(what, description, 0);
  const std::uint64_t own = description != reference ? self_ : UINT64_MAX;
  const auto other = static_cast<int>(all_reduce_min(what, {own})[0]);
  const std::string other_text = broadcast(what, description, other);
  const std::vector<std::string_view> first = split(reference, '\n');
  const std::vector<std::string_view> second = split(other_text, '\n');
  const std::size_t line =
      std::mismatch(first.begin(), first.end(), second.begin(), second.end()).first - first.begin();
  fail(ErrorCode::mismatch, "{} on {}: the ranks disagree: rank {} has {}, but rank {} has {}",
       what, waits_.label(), channel_.ranks()[0], quote_line(first, line), channel_.ranks()[other],
       quote_line(second, line));
}

void Bootstrap::all_or_none(std::string_view what, const std::function<void()>& step) {
  ByteWriter own_error;
  std::string record;
  try {
    step();
  } catch (...) {
    const Error error = current_error();
    own_error.number(static_cast<std::int64_t>(error.code())).text(error.what());
    record = error.flight_record();
  }
  const std::string first_error = first_text(what, std::move(own_error.bytes));
  if (first_error.empty()) return;
  ByteReader in(first_error);
  const auto code = static_cast<ErrorCode>(in.number());
  throw Error(code, in.text(), std::move(record));
}

void Bootstrap::all_parts_or_none(std::string_view what, const std::function<void()>& step) {
  std::optional<Error> shortage;
  try {
    step();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::out_of_memory) throw;
    shortage = error;
  }
  all_or_none(what, [&] {
    if (shortage) throw Error(*shortage);
  });
}

std::string Bootstrap::broadcast(std::string_view what, std::string_view text, int root) {
  return all_reduce(what, "broadcast",
                    std::string(text.substr(0, self_ == root ? kLongestBroadcast : 0)),
                    concatenate);
}

std::uint64_t Bootstrap::broadcast_number(std::string_view what, std::uint64_t value, int root) {
  return max(what, self_ == root ? value : 0);
}

Numbers Bootstrap::all_gather(std::string_view what, std::uint64_t value) {
  return unpack_numbers(all_reduce(what, "numbers", pack_numbers({value}), concatenate));
}

std::vector<std::string> Bootstrap::all_gather_texts(std::string_view what, std::string_view text) {
  const std::string all_texts =
      all_reduce(what, "texts", ByteWriter().text(text).bytes, concatenate);
  std::vector<std::string> texts;
  for (ByteReader in(all_texts); !in.at_end();) texts.push_back(in.text());
  return texts;
}

}  // namespace meshard::detail
