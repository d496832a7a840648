#pragma once

#include <meshard/meshard.hpp>

#include <cstdint>
#include <istream>
#include <memory>
#include <string>
#include <vector>

#include "batch.hpp"
#include "config.hpp"
#include "options.hpp"
#include "token_file.hpp"

namespace gpt2 {

/// The training data, read from its file a step at a time.
///
/// Step s takes the s-th run of batch x seq tokens as rows, and the ranks take consecutive rows.
/// The targets are the same, one token on. After the last whole run, the data starts again.
class Tokens {
 public:
  /// Each rank checks a share of all tokens against the vocabulary, so a bad one shows at once.
  Tokens(const Options& options, const Config& config, BatchShape shape,
         const meshard::Group& ranks);

  /// What the data is, for the user to read.
  [[nodiscard]] std::string describe() const;

  /// Of the present step. It is valid until the next call.
  const Batch& batch(int microbatch = 0);
  void next_step() { next_ = start() + shape_.global_tokens(); }

  /// For checkpoints. It holds for any batch and any ranks, but only for the same data.
  [[nodiscard]] meshard::Bytes place() const;
  void go_to(const meshard::Bytes& place);

 private:
  [[nodiscard]] std::int64_t start() const {
    return next_ + shape_.global_tokens() < layout_.count ? next_ : 0;
  }
  void open(const Options& options);
  void check_share(int ranks);
  void read(std::int64_t first, std::span<std::uint16_t> into);

  std::unique_ptr<std::istream> source_;
  std::string name_;
  bool is_text_ = true;
  TokenLayout layout_;
  std::int64_t fingerprint_ = 0;  ///< Of the first tokens.
  std::int64_t next_ = 0;
  int vocabulary_;
  BatchShape shape_;
  int rank_;
  std::vector<unsigned char> bytes_;
  std::vector<std::uint16_t> window_;
  Batch batch_;
};

}  // namespace gpt2
