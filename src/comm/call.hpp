#pragma once

#include <cstdint>
#include <source_location>
#include <string>
#include <string_view>

#include "meshard/group.hpp"

namespace meshard::detail {

enum class Collective : std::uint8_t {
  all_gather,
  reduce_scatter,
  all_reduce,
  /// An all_gather into memory from allocate_node_copy. Issuing it releases the old contents.
  shared_gather,
};

/// What the ranks of a call must agree on, and the caller's line. It travels with the data.
struct Signature {
  std::uint64_t input_count = 0;
  std::uint32_t subject = 0;
  std::uint32_t line = 0;
  Collective collective = Collective::all_gather;
  Op op = Op::sum;
  DType input_dtype = DType::f32;
  DType output_dtype = DType::f32;
  bool accumulate = false;

  [[nodiscard]] bool matches(const Signature& other) const {
    return input_count == other.input_count && subject == other.subject &&
           collective == other.collective && op == other.op && input_dtype == other.input_dtype &&
           output_dtype == other.output_dtype && accumulate == other.accumulate;
  }
};

/// One collective call, as the front door hands it to a transport.
struct Call {
  Collective collective = Collective::all_gather;
  ConstView input;
  View output;
  Op op = Op::sum;
  bool accumulate = false;
  SumOrder order = SumOrder::automatic;
  /// Set by a layer above that has no further use for the input.
  bool may_overwrite_input = false;
  /// What a layer above makes the call for, such as a unit. It must outlive the call.
  std::string_view subject{};
  std::source_location caller{};

  // The front door fills these in.
  std::uint64_t number = 0;
  std::string_view stream{};

  [[nodiscard]] Signature signature() const;

  /// Folds what the ranks must agree on into the hash of the calls before.
  [[nodiscard]] std::uint64_t hash(std::uint64_t before) const;
};

using meshard::name_of;
std::string_view name_of(Collective collective);

/// "all_reduce (sum) of 8 f32 into bf16".
std::string describe(const Signature& signature);

/// Refuses arguments that make no sense for this rank of a group.
void check_arguments(const Call& call, int rank, int size);

}  // namespace meshard::detail
