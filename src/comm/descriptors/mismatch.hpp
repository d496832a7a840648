#pragma once

#include <functional>

#include "comm/descriptors/call.hpp"
#include "meshard/error.hpp"

namespace meshard::detail {

/// A signature holds only hashes of its source file's name and of its subject. A NameKey identifies
/// such a name, so that it can be looked up in a flight recorder.
using NameKey = std::uint64_t;
inline NameKey key_of_file(const Signature& signature) { return signature.file; }
inline NameKey key_of_subject(const Signature& signature) {
  return (NameKey{1} << 32) | signature.subject;
}

/// The error for two ranks whose signatures differ.
class CallMismatch : public Error {
 public:
  struct Side {
    int rank = 0;
    Signature signature;
    std::uint64_t slices = 0;  ///< On GPUs: a hash of where its views lie in symmetric buffers.
    std::uint64_t group = 0;   ///< On GPUs: the serial number of the group that it calls.
    std::uint64_t graph = 0;   ///< On GPUs: TrackedCall::graph.
  };

  /// Returns the name that has this key, or an empty string.
  using Names = std::function<std::string(NameKey key)>;

  CallMismatch(std::uint64_t number, const Side& first, const Side& second);

  /// The error's message, with the names of the files and subjects that `named` knows.
  [[nodiscard]] std::string describe(const Names& named) const;

 private:
  std::uint64_t number_;
  Side first_;
  Side second_;
};

/// Throws a CallMismatch for call `number`, which is 0 for a point-to-point call.
[[noreturn]] void report_mismatch(std::uint64_t number, int first_rank, const Signature& first,
                                  int second_rank, const Signature& second);

/// The error for an all_to_all_v, whose counts must agree in pairs.
Error unequal_counts(int sender, std::size_t sent, int receiver, std::size_t expected);

}  // namespace meshard::detail
