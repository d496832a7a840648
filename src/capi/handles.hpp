#pragma once

#include <array>
#include <deque>
#include <memory>
#include <optional>

#include "capi/arguments.hpp"
#include "capi/group_handles.hpp"
#include "meshard/meshard.h"
#include "meshard/meshard.hpp"

// What C's opaque handles are.

namespace meshard::capi {

/// Where a new handle goes, which is checked before anything is made.
template <class Handle, class Make>
void hand_out(Handle** place, std::string_view name, const Make& make) {
  needed(place, name);
  *place = new Handle(make());
}

}  // namespace meshard::capi

struct meshard_context {
  std::unique_ptr<meshard::Context> context;
  std::shared_ptr<meshard::capi::GroupHandles> groups;
};

struct meshard_mesh {
  meshard::Mesh mesh;
  std::shared_ptr<meshard::capi::GroupHandles> groups;
};

struct meshard_stream {
  meshard::Stream stream;
};

struct meshard_event {
  meshard::Event event;
};

struct meshard_graph {
  meshard::Graph graph;
};

struct meshard_buffer {
  std::shared_ptr<meshard::Buffer> buffer;  ///< Shared with the requests that keep it.
};

struct meshard_tensor {
  meshard::DistTensor tensor;
};

struct meshard_param {
  meshard::Param param;
  std::string name;  ///< A copy, which adding other parameters does not move.
};

struct meshard_pass {
  meshard::Pass pass;
};

struct meshard_unit {
  meshard::Unit unit;
  std::deque<meshard_param>* params;  ///< Its model's.
  /// The forward and the backward pass that begin by calls.
  mutable std::array<std::optional<meshard_pass>, 2> passes{};
};

// A state shares these four, so that they can be destroyed before it.

struct meshard_fsdp {
  std::shared_ptr<meshard::Fsdp> model;
  std::deque<meshard_unit> units{};
  std::deque<meshard_param> params{};
};

struct meshard_optimizer {
  std::shared_ptr<meshard::Optimizer> optimizer;
};

struct meshard_param_state {
  std::shared_ptr<meshard::ParamState> state;
};

struct meshard_loss_scaler {
  std::shared_ptr<meshard::LossScaler> scaler;
};

namespace meshard::capi {

inline Stream stream_of(const meshard_stream* stream) {
  return stream != nullptr ? stream->stream : Stream();
}

}  // namespace meshard::capi
