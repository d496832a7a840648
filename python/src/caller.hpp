// What meshard learns from the calling Python code: its source line, and its signals.

#pragma once

#include <string>

#include "meshard/caller.hpp"

namespace meshard::python {

/// With the GIL. The innermost Python line that lies outside the skipped folders.
Caller python_caller();

/// Errors then name the caller of the code in this folder, instead of that code.
void skip_frames_in(std::string folder);

/// With the GIL, once. Python runs signal handlers on this thread alone.
void set_main_thread(unsigned long identifier);

/// For ContextOptions::is_interrupted. Runs Python's signal handlers a few times a second, and says
/// whether one has raised an exception, as the handler of Ctrl-C does.
bool signal_has_raised();

/// With the GIL. If there is such an exception, makes it Python's current error and returns true.
bool restore_interruption();

/// With the GIL. Has Python raise it at its next instruction, for a wait that could not throw.
void raise_interruption_later();

}  // namespace meshard::python
