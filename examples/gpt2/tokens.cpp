#include "tokens.hpp"

#include <algorithm>
#include <sstream>

#include "bad_input.hpp"
#include "builtin_text.hpp"
#include "input_file.hpp"

namespace gpt2 {

Tokens::Tokens(const Options& options, const Config& config, BatchShape shape,
               const meshard::Group& dp)
    : vocabulary_(config.vocabulary), shape_(shape), rank_(dp.rank()) {
  open(options);
  if (count_ <= shape.global_tokens()) {
    bad_input("{} has {} tokens, but a step of --batch {} and --seq {} needs {}", name_, count_,
              shape.global_rows, shape.seq, shape.global_tokens() + 1);
  }
  check_share(dp.size());
  window_.resize(static_cast<std::size_t>(shape.tokens()) + 1);
  batch_ = {.inputs = std::span(window_).first(shape.tokens()),
            .targets = std::span(window_).subspan(1)};
}

const Batch& Tokens::batch(int step) {
  const std::int64_t runs = (count_ - 1) / shape_.global_tokens();
  const std::int64_t run = (step - 1) % runs;
  read((run * shape_.global_tokens()) + (std::int64_t{rank_} * shape_.tokens()), window_);
  return batch_;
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
