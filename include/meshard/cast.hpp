#pragma once

#include "meshard/stream.hpp"
#include "meshard/view.hpp"

namespace meshard {

struct CastOptions {
  Stream stream{};  ///< With a stream the cast is enqueued; without, it is done on return.
};

/// Converts between any two float dtypes, or copies within one dtype. Local.
///
/// Rounds once, to nearest even. Keeps subnormals and infinities; NaN stays NaN, with any payload.
/// The views have one count, and are either the same view or apart.
void cast(ConstView input, View output, const CastOptions& options = {});

}  // namespace meshard
