#pragma once

#include <string>

// The linker sends the library's file operations here, where one of them can fail.

namespace meshard::test {

/// As the fault: the process is killed in place of the operation.
inline constexpr int kKill = -1;

/// Lets so many operations of this process pass, and then gives one this errno.
/// With `stays`, all later ones get it too.
void arm_fault(int after, int fault, bool stays = false);

/// Returns the operations that were asked for since then, as in "open pwrite fsync!", with the ones
/// that failed marked.
std::string disarm_fault();

}  // namespace meshard::test
