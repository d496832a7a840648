#include "core/trace.hpp"

#include <array>

namespace meshard::detail {
namespace {

constexpr std::size_t kLongestTraceName = 255;
constexpr std::size_t kMostTraceNames = 16384;
constexpr Trace::Name kOtherNames = 1;

/// On the stack, since a step allocates nothing.
class RangeName {
 public:
  RangeName(std::string_view name, std::string_view more) {
    std::size_t size = name.copy(text_.data(), kLongestTraceName);
    if (more.empty() || size == kLongestTraceName) return;
    text_[size++] = ' ';
    more.copy(&text_[size], kLongestTraceName - size);
  }

  [[nodiscard]] const char* c_str() const { return text_.data(); }

 private:
  std::array<char, kLongestTraceName + 1> text_{};
};

}  // namespace

void Trace::turn_on(std::size_t most_spans) {
  spans_.reserve(most_spans);
  most_spans_ = most_spans;
  names_ = {{"", 0}, {"(too many names)", kOtherNames}};
  caller_track_ = intern(kCallerTrack);
}

Trace::Name Trace::intern(std::string_view text) noexcept {
  text = text.substr(0, kLongestTraceName);
  const std::lock_guard lock(mutex_);
  if (const auto found = names_.find(text); found != names_.end()) return found->second;
  try {
    if (names_.size() < kMostTraceNames) {
      return names_.emplace(text, static_cast<Name>(names_.size())).first->second;
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): a name is not worth a failure.
  }
  return kOtherNames;
}

void Trace::add(const Span& span) {
  const std::lock_guard lock(mutex_);
  if (spans_.size() < most_spans_) {
    spans_.push_back(span);
  } else {
    spans_[added_ % most_spans_] = span;
  }
  ++added_;
}

Trace::Contents Trace::contents() const {
  const std::lock_guard lock(mutex_);
  Contents contents{.names = std::vector<std::string>(names_.size()),
                    .spans = spans_,
                    .dropped = added_ - spans_.size()};
  for (const auto& [text, name] : names_) contents.names[name] = text;
  return contents;
}

Trace::OpenRange Trace::open(std::string_view name, std::string_view more) {
  const Name interned = is_on() ? intern(RangeName(name, more).c_str()) : 0;
  push(name, more);
  return is_on() ? OpenRange{.start = Clock::now(), .name = interned} : OpenRange{};
}

void Trace::close(const OpenRange& range) noexcept {
  if (is_on()) {
    add({.start = range.start, .end = Clock::now(), .track = caller_track_, .name = range.name});
  }
  pop();
}

void Trace::push(std::string_view name, std::string_view more) const {
  if (profiler_.push != nullptr) profiler_.push(RangeName(name, more).c_str());
}

}  // namespace meshard::detail
