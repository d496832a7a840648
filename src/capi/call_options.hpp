#pragma once

#include "capi/handles.hpp"

// The arguments that the blocking and the non-blocking calls share.

struct meshard_custom_op {
  meshard::CustomOp op;
};

namespace meshard::capi {

/// A call's options, for a call that uses those of the fields that `uses` names.
class GivenOptions {
 public:
  // The bits of `uses`.
  static constexpr unsigned kReduction = 1;
  static constexpr unsigned kAccumulate = 2;
  static constexpr unsigned kInputCounts = 4;
  static constexpr unsigned kOutputCounts = 8;
  static constexpr unsigned kRecords = 16;
  static constexpr unsigned kSendTag = 32;
  static constexpr unsigned kRecvTag = 64;

  GivenOptions(const meshard_call_options* options, unsigned uses);

  [[nodiscard]] CallOptions plain() const { return {.stream = stream_of(given_.stream)}; }
  [[nodiscard]] ReduceOptions reduction(meshard_op op) const;
  [[nodiscard]] ReduceScatterOptions scattered(meshard_op op) const;

  [[nodiscard]] std::size_t record_size() const {
    return std::max<std::size_t>(given_.record_size, 1);
  }
  [[nodiscard]] Records records(const meshard_view& view) const {
    return {view_of(view), record_size()};
  }

  /// NULL is an empty list, which a call that needs the counts refuses.
  [[nodiscard]] Counts input_counts(const meshard_group* group, const size_t* counts) const;
  [[nodiscard]] Counts output_counts(const meshard_group* group, const size_t* counts) const;

  [[nodiscard]] Envelope to(int rank) const { return {rank, given_.send_tag}; }
  [[nodiscard]] Envelope from(int rank) const { return {rank, given_.recv_tag}; }

  /// For a call that has no enqueued form.
  void refuse_stream() const;

 private:
  meshard_call_options given_;
};

inline ReduceOptions reduce_options(meshard_op op, const meshard_call_options* options) {
  return GivenOptions(options, GivenOptions::kReduction).reduction(op);
}

inline ReduceScatterOptions scatter_options(meshard_op op, const meshard_call_options* options) {
  return GivenOptions(options, GivenOptions::kReduction | GivenOptions::kAccumulate).scattered(op);
}

/// Of a call that uses only the stream.
inline CallOptions call_options(const meshard_call_options* options) {
  return GivenOptions(options, 0).plain();
}

meshard_message_info to_c(const MessageInfo& info);

}  // namespace meshard::capi
