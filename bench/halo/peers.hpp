#pragma once

#include <array>
#include <vector>

#include "../race.hpp"

namespace meshard::bench {

/// One rank's part of a cube of f64 that is cut along one dimension, with one layer of ghost cells.
struct Slab {
  int side = 0;
  int cut = 0;
  std::array<bool, 3> periodic{};
  std::array<int, 3> extent{};  ///< Without the ghost cells.
  double* cells = nullptr;      ///< Dense, with the ghost cells.
};

/// Each fills the ghost cells of the faces. The first has subarray types, and the second packs by
/// hand.
std::vector<Runner> mpi_halos(const Slab& slab);

/// PETSc's DMDA, in place. Refuses unless the benchmark was built with PETSc.
std::vector<Runner> petsc_halos(const Slab& slab);

}  // namespace meshard::bench
