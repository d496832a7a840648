#include <petscdmda.h>

#include <memory>

#include "comm/bootstrap/mpi_calls.hpp"
#include "peers.hpp"

namespace meshard::bench {
namespace {

void check_petsc(PetscErrorCode code) {
  if (code != 0)
    detail::fail(ErrorCode::mpi, "a call of PETSc failed with the code {}", static_cast<int>(code));
}

/// Its local vector is the slab's own memory. DMLocalToLocal is PETSc's way to fill ghost cells in
/// place, but it also copies the interior onto itself.
class PetscHalo {
 public:
  explicit PetscHalo(const Slab& slab) {
    check_petsc(PetscInitializeNoArguments());
    // PETSc's first dimension is the contiguous one.
    const auto boundary = [&](int dim) {
      return slab.periodic.at(dim) ? DM_BOUNDARY_PERIODIC : DM_BOUNDARY_GHOSTED;
    };
    const auto ranks = [&](int dim) {
      return dim == slab.cut ? detail::ranks_in(MPI_COMM_WORLD) : 1;
    };
    check_petsc(DMDACreate3d(MPI_COMM_WORLD, boundary(2), boundary(1), boundary(0),
                             DMDA_STENCIL_STAR, slab.side, slab.side, slab.side, ranks(2), ranks(1),
                             ranks(0), 1, 1, nullptr, nullptr, nullptr, &grid_));
    check_petsc(DMSetUp(grid_));
    check_petsc(DMCreateLocalVector(grid_, &local_));
    check_petsc(VecPlaceArray(local_, slab.cells));
  }
  PetscHalo(const PetscHalo&) = delete;
  PetscHalo& operator=(const PetscHalo&) = delete;
  ~PetscHalo() {
    VecResetArray(local_);
    VecDestroy(&local_);
    DMDestroy(&grid_);
    PetscFinalize();
  }

  void fill() const {
    check_petsc(DMLocalToLocalBegin(grid_, local_, INSERT_VALUES, local_));
    check_petsc(DMLocalToLocalEnd(grid_, local_, INSERT_VALUES, local_));
  }

 private:
  DM grid_ = nullptr;
  Vec local_ = nullptr;
};

}  // namespace

std::vector<Runner> petsc_halos(const Slab& slab) {
  return {{"petsc", [halo = std::make_shared<PetscHalo>(slab)] { halo->fill(); }}};
}

}  // namespace meshard::bench
