#pragma once

#include <optional>
#include <string>

#include "comm/descriptors/call.hpp"
#include "meshard/meshard.hpp"

namespace meshard::bench {

using detail::Collective;

/// With --back-to-back, a time is the median of this many runs of calls.
inline constexpr int kRunsBackToBack = 5;

struct Options {
  Collective collective = Collective::all_reduce;
  /// A matrix goes from rows to columns, which is an all_to_all with strides.
  bool redistributes = false;
  std::size_t min_bytes = 8;
  std::size_t max_bytes = std::size_t{32} << 20;
  std::size_t factor = 2;
  int iterations = 20;
  int warm_ups = 6;
  DType dtype = DType::f32;
  DType out_dtype = DType::f32;
  Op op = Op::sum;
  int root = 0;
  bool library_buffers = false;
  bool back_to_back = false;
  bool host_time = false;  ///< A time ends when the calls are enqueued.
  bool one_form = false;   ///< Only the form that a peer races: for a broadcast, the one in place.
  std::string compare{};   ///< "mpi", "nccl" or nothing.
  std::string json{};

  [[nodiscard]] std::string_view operation() const {
    return redistributes ? "redistribute" : name_of(collective);
  }
};

/// A send stands for its recv too.
std::vector<Collective> public_collectives();

/// The one flag that is needed before there is a context.
Device device_in(int argc, char** argv);

/// Nothing after --help.
std::optional<Options> parse_options(int argc, char** argv, const Context& context);

}  // namespace meshard::bench
