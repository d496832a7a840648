#include "core/fail.hpp"
#include "peers.hpp"

namespace meshard::bench {

std::vector<Runner> petsc_halos(const Slab& /*slab*/) {
  detail::refuse("this meshard-bench has no PETSc; configure with -DMESHARD_BENCH_PETSC=ON");
}

}  // namespace meshard::bench
