#pragma once

#include <functional>

#include "checkpoint/files/progress_line.hpp"
#include "checkpoint/io_plan.hpp"

namespace meshard::detail {

/// Takes the bytes of one of this rank's blocks, or fills them in.
using BlockStep = std::function<void(const Block&, Segments)>;

/// Collective. Moves all pieces between their holdings and their blocks, with a few blocks' worth
/// of memory. If a step throws on any rank, all ranks soon stop and throw that.
void move_blocks(const IoPlan& io_plan, const BlockStep& step, ProgressLine& progress);

/// The same with only the steps, on memory of its own.
void visit_blocks(const IoPlan& io_plan, const BlockStep& step, ProgressLine& progress);

}  // namespace meshard::detail
