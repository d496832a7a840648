#include "simulator/simulator.hpp"
#include "support/machine.hpp"

namespace meshard::test {

Device tested_device() { return Device::cuda; }
bool is_simulated() { return true; }
bool inside_simulator() { return sim::inside(); }
void let_mismatches_hang() { sim::configure({.mismatch = sim::Mismatch::hang}); }
void hang_next(const char* call) { sim::inject(call, sim::kHang); }
void reseed_machine(std::uint64_t seed) { sim::configure({.seed = seed}); }

}  // namespace meshard::test
