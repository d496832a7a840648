#include "tokens.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstring>
#include <sstream>

#include "bad_input.hpp"
#include "builtin_text.hpp"
#include "input_file.hpp"

namespace gpt2 {

Tokens::Tokens(const Options& options, const Config& config, BatchShape shape,
               const meshard::Group& ranks)
    : vocabulary_(config.vocabulary), shape_(shape), rank_(ranks.rank()) {
  open(options);
  if (options.tokens) check_format();
  if (count_ <= shape.global_tokens()) {
    bad_input("{} has {} tokens, but a step of --batch {} and --seq {} needs {}", name_, count_,
              shape.global_rows, shape.seq, shape.global_tokens() + 1);
  }
  check_share(ranks.size());
  window_.resize(static_cast<std::size_t>(shape.tokens()) + 1);
  batch_ = {.inputs = std::span(window_).first(shape.tokens()),
            .targets = std::span(window_).subspan(1)};
}

std::string Tokens::describe() const {
  if (token_bytes_ == 2) return fmt::format("{}, {} tokens", name_, count_);
  return fmt::format(
      "{}, {} bytes as tokens{}", name_, count_,
      vocabulary_ > 256 ? "; this model has its own tokenizer, so use fetch.py and --tokens" : "");
}

const Batch& Tokens::batch(int microbatch) {
  const std::int64_t row = shape_.first_row + (std::int64_t{microbatch} * shape_.rows);
  read(start() + (row * shape_.seq), window_);
  return batch_;
}

meshard::Bytes Tokens::place() const {
  const std::array numbers = {next_, count_};
  const std::span bytes = std::as_bytes(std::span(numbers));
  return {bytes.begin(), bytes.end()};
}

void Tokens::go_to(const meshard::Bytes& place) {
  std::array<std::int64_t, 2> numbers{};
  if (place.size() == sizeof(numbers)) std::memcpy(numbers.data(), place.data(), place.size());
  if (numbers[1] != count_) {
    bad_input(
        "the checkpoint was trained on {} tokens, but {} has {}; give the same --tokens or --text, "
        "or start on other data with --weights",
        numbers[1], name_, count_);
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
  token_bytes_ = options.tokens ? 2 : 1;
  const std::int64_t bytes = source_->seekg(0, std::ios::end).tellg();
  if (bytes % token_bytes_ != 0) {
    bad_input("{} has {} bytes, an odd number, so it is cut short or does not hold uint16 tokens",
              name_, bytes);
  }
  count_ = bytes / token_bytes_;
}

// With GPT-2's vocabulary almost any two bytes are a token, so the wrong kind of file would train.
void Tokens::check_format() {
  constexpr std::string_view kMend =
      "write the ids raw, as numpy's astype('<u2').tofile(path) does";
  std::string start(std::min<std::int64_t>(2 * count_, 4096), '\0');
  source_->seekg(0).read(start.data(), std::ssize(start));
  if (start.starts_with("\x93NUMPY") || start.starts_with("PK\x03\x04")) {
    bad_input("{} is a NumPy or PyTorch file; {}", name_, kMend);
  }
  std::vector<std::uint16_t> tokens(start.size() / 2);
  read(0, tokens);
  if (tokens.size() < 64) return;

  std::array<std::size_t, 2> not_zero{};
  for (std::size_t i = 0; i < tokens.size(); ++i) not_zero[i % 2] += tokens[i] != 0 ? 1 : 0;
  if (not_zero[1] == 0 && not_zero[0] > tokens.size() / 8) {
    bad_input("{} has 0 for every second token, so it holds 32 or 64-bit ids; {}", name_, kMend);
  }
  const auto is_control = [](unsigned char byte) { return byte < ' ' && std::isspace(byte) == 0; };
  if (std::ranges::none_of(start, is_control) && start.find_first_of(" \n") != std::string::npos) {
    bad_input("{} is text, not uint16 tokens; tokenize it with fetch.py, or give it to --text",
              name_);
  }
}

void Tokens::check_share(int ranks) {
  const std::int64_t share = (count_ + ranks - 1) / ranks;
  const std::int64_t end = std::min(count_, share * (rank_ + 1));
  std::vector<std::uint16_t> block(std::size_t{1} << 16);
  for (std::int64_t first = share * rank_; first < end; first += std::ssize(block)) {
    read(first, std::span(block).first(std::min(std::ssize(block), end - first)));
  }
}

void Tokens::read(std::int64_t first, std::span<std::uint16_t> into) {
  bytes_.resize(into.size() * token_bytes_);
  source_->seekg(first * token_bytes_);
  if (!source_->read(reinterpret_cast<char*>(bytes_.data()), std::ssize(bytes_))) {
    bad_input("cannot read {} at token {}; did it change?", name_, first);
  }
  for (std::size_t index = 0; index < into.size(); ++index) {
    const int token =
        token_bytes_ == 1 ? bytes_[index] : bytes_[2 * index] | (bytes_[(2 * index) + 1] << 8);
    if (token >= vocabulary_) {
      bad_input("{} has the token {} at position {}, outside the model's vocabulary of {}", name_,
                token, first + index, vocabulary_);
    }
    into[index] = static_cast<std::uint16_t>(token);
  }
}

}  // namespace gpt2
