#pragma once

namespace meshard::detail {

/// For an error that no call could throw. The program goes on, but if it ends with status 0, the
/// process ends with 1, after all of its exit handlers have run.
void fail_process_at_exit() noexcept;

}  // namespace meshard::detail
