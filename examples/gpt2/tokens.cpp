#include "tokens.hpp"

#include <algorithm>
#include <array>
#include <sstream>
#include <utility>

#include "bad_input.hpp"
#include "builtin_text.hpp"
#include "input_file.hpp"

namespace gpt2 {

Tokens::Tokens(const Options& options, const Config& config, BatchShape shape,
               const meshard::Group& ranks)
    : vocabulary_(config.vocabulary), shape_(shape), rank_(ranks.rank()) {
  open(options);
  if (layout_.count <= shape.global_tokens()) {
    bad_input("{} has {} tokens, but a step of --batch {} and --seq {} needs {}", name_,
              layout_.count, shape.global_rows, shape.seq, shape.global_tokens() + 1);
  }
  check_share(ranks.size());
  std::vector<std::uint16_t> first(std::min<std::int64_t>(layout_.count, 4096));
  read(0, first);
  for (const std::uint16_t token : first)
    fingerprint_ = ((fingerprint_ * 65537) + token) % 70368744177643;
  window_.resize(static_cast<std::size_t>(shape.tokens()) + 1);
  batch_ = {.inputs = std::span(window_).first(shape.tokens()),
            .targets = std::span(window_).subspan(1)};
}

std::string Tokens::describe() const {
  if (!is_text_) return fmt::format("{}, {} tokens", name_, layout_.count);
  return fmt::format(
      "{}, {} bytes as tokens{}", name_, layout_.count,
      vocabulary_ > 256 ? "; this model has its own tokenizer, so use fetch.py and --tokens" : "");
}

const Batch& Tokens::batch(int microbatch) {
  const std::int64_t row = shape_.first_row + (std::int64_t{microbatch} * shape_.rows);
  read(start() + (row * shape_.seq), window_);
  return batch_;
}

meshard::Bytes Tokens::place() const {
  const std::array numbers = {next_, layout_.count, fingerprint_};
  const std::span bytes = std::as_bytes(std::span(numbers));
  return {bytes.begin(), bytes.end()};
}

void Tokens::go_to(const meshard::Bytes& place) {
  // A checkpoint of format 1 has no fingerprint.
  std::array<std::int64_t, 3> numbers = {0, 0, fingerprint_};
  std::ranges::copy(std::span(place).first(std::min(place.size(), sizeof(numbers))),
                    std::as_writable_bytes(std::span(numbers)).begin());
  if (numbers[1] != layout_.count || numbers[2] != fingerprint_) {
    bad_input(
        "the data differs: the checkpoint was trained on {} tokens, but {} has {}; give the same "
        "--tokens or --text, "
        "or start on other data with --weights",
        numbers[1], name_,
        numbers[1] == layout_.count ? "as many others" : std::to_string(layout_.count));
  }
  next_ = numbers[0];
}

void Tokens::open(const Options& options) {
  if (const auto& path = options.tokens ? options.tokens : options.text) {
    source_ = std::make_unique<std::ifstream>(open_input(*path));
    name_ = path->string();
  } else {
    source_ = std::make_unique<std::istringstream>(std::string(kBuiltinText));
    name_ = "the built-in text";
  }
  is_text_ = !options.tokens;
  const std::int64_t bytes = source_->seekg(0, std::ios::end).tellg();
  layout_ = is_text_ ? TokenLayout{.count = bytes} : find_token_layout(*source_, bytes, name_);
}

void Tokens::check_share(int ranks) {
  const std::int64_t share = (layout_.count + ranks - 1) / ranks;
  const std::int64_t end = std::min(layout_.count, share * (rank_ + 1));
  std::vector<std::uint16_t> block(std::size_t{1} << 16);
  for (std::int64_t first = share * rank_; first < end; first += std::ssize(block)) {
    read(first, std::span(block).first(std::min(std::ssize(block), end - first)));
  }
}

void Tokens::read(std::int64_t first, std::span<std::uint16_t> into) {
  bytes_.resize(into.size() * layout_.bytes);
  source_->seekg(layout_.begin + (first * layout_.bytes));
  if (!source_->read(reinterpret_cast<char*>(bytes_.data()), std::ssize(bytes_))) {
    bad_input("cannot read {} at token {}; did it change?", name_, first);
  }
  for (std::size_t index = 0; index < into.size(); ++index) {
    std::uint64_t token = 0;
    for (int byte = layout_.bytes - 1; byte >= 0; --byte)
      token = (token << 8) | bytes_[(index * layout_.bytes) + byte];
    if (token > UINT16_MAX && std::cmp_less(token, vocabulary_)) {
      bad_input("{} has the token {} at position {}, but the trainer takes ids up to 65535", name_,
                token, first + index);
    }
    if (std::cmp_greater_equal(token, vocabulary_)) {
      bad_input("{} has the token {} at position {}, outside the model's vocabulary of {}", name_,
                token, first + index, vocabulary_);
    }
    into[index] = static_cast<std::uint16_t>(token);
  }
}

}  // namespace gpt2
