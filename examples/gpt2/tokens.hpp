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

  /// Steps count from 1, and microbatches from 0. The batch is valid until the next call.
  const Batch& batch(int step, int microbatch = 0);

 private:
  void open(const Options& options);
  void check_format();
  void check_share(int ranks);
  void read(std::int64_t first, std::span<std::uint16_t> into);

  std::unique_ptr<std::istream> source_;
  std::string name_;
  int token_bytes_ = 1;
  std::int64_t count_ = 0;
  int vocabulary_;
  BatchShape shape_;
  int rank_;
  std::vector<unsigned char> bytes_;
  std::vector<std::uint16_t> window_;
  Batch batch_;
};

}  // namespace gpt2
