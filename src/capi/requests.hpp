#pragma once

#include "capi/handles.hpp"

struct meshard_request {
  meshard::Request request;
};

namespace meshard::capi {

/// The body of a non-blocking call. `start` takes the Caller and returns a Request.
template <class Start>
meshard_status start_request(meshard_request** request, const Start& start,
                             const char* function = __builtin_FUNCTION()) noexcept {
  return guarded(
      [&](Caller caller) {
        hand_out(request, "request", [&] { return meshard_request{start(caller)}; });
      },
      function);
}

}  // namespace meshard::capi
