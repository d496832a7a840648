#pragma once

#include <functional>

#include "checkpoint/files/progress_line.hpp"
#include "checkpoint/io_plan.hpp"

namespace meshard::detail {

/// Takes the bytes of one of this rank's blocks, or fills them in.
using BlockStep = std::function<void(const Block&, Segments)>;

/// Collective. Moves all pieces between the ranks' local shards and the file blocks, using a few
/// blocks' worth of memory. If a step throws on any rank, all ranks soon stop and throw that error.
void move_blocks(const IoPlan& io_plan, const BlockStep& step, ProgressLine& progress);

/// Like `move_blocks`, but moves no pieces: it only runs `step` on each of this rank's blocks, in
/// temporary memory.
void process_own_blocks(const IoPlan& io_plan, const BlockStep& step, ProgressLine& progress);

}  // namespace meshard::detail
