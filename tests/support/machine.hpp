#pragma once

#include <cstdint>

#include "meshard/device.hpp"

// What a suite runs on. A program links machine_real.cpp or machine_simulated.cpp.

namespace meshard::test {

/// Always CUDA in the simulator. On a real machine, TEST_DEVICE=cuda asks for it.
Device tested_device();

inline bool on_gpu() { return tested_device() == Device::cuda; }

bool is_simulated();

/// Whether this thread is in the simulator's own code.
bool inside_simulator();

/// Has simulated calls that do not match wait for ever, as NCCL's may.
void let_mismatches_hang();

/// The simulator's next call of that name never returns.
void hang_next(const char* call);

/// Starts a simulated GPU afresh.
void reseed_machine(std::uint64_t seed);

}  // namespace meshard::test
