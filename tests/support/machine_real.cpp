#include <cstdlib>

#include "support/machine.hpp"

namespace meshard::test {

Device tested_device() {
  const char* name = std::getenv("TEST_DEVICE");
  return name != nullptr && name == name_of(Device::cuda) ? Device::cuda : Device::host;
}

bool is_simulated() { return false; }
bool inside_simulator() { return false; }
void let_mismatches_hang() {}
void hang_next(const char* /*call*/) {}
void reseed_machine(std::uint64_t /*seed*/) {}

}  // namespace meshard::test
