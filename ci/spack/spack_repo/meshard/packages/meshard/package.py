"""A Spack recipe for the main branch of this checkout. docs/installing.md has the commands."""

from pathlib import Path

from spack.package import conflicts, depends_on, variant, version
from spack_repo.builtin.build_systems.cmake import CMakePackage
from spack_repo.builtin.build_systems.cuda import CudaPackage


class Meshard(CMakePackage, CudaPackage):  # type: ignore[misc]
    """Collectives, FSDP and checkpoints for programs launched with mpirun."""

    git = Path(__file__).resolve().parents[6].as_uri()
    version("main", branch="main")

    variant("shared", default=True, description="Build a shared library")
    variant("fortran", default=True, description="Build the Fortran module")
    variant("tools", default=True, description="Build meshard, meshard-bench and meshard-gpt2")

    depends_on("c", type="build")
    depends_on("cxx", type="build")
    depends_on("fortran", type="build", when="+fortran")
    depends_on("cmake@3.22:", type="build")
    depends_on("pkgconfig", type="build")
    depends_on("nlohmann-json@3.10:", type="build")
    depends_on("mpi@3.1:")
    depends_on("fmt@8: +pic")
    depends_on("highway@1:")
    depends_on("hwloc@2.5:")
    depends_on("xxhash@0.8:")
    depends_on("cli11@2:", type="build", when="+tools")
    depends_on("openblas", when="+tools")
    depends_on("cuda@12:", when="+cuda")
    depends_on("nccl@2.19:", when="+cuda")
    conflicts("platform=darwin", msg="meshard needs Linux")
    conflicts("platform=windows", msg="meshard needs Linux")

    def cmake_args(self) -> list[str]:
        args = [
            self.define("MESHARD_BUILD_TESTS", False),
            self.define("MESHARD_BUNDLE", False),
            self.define("MESHARD_STATIC", self.spec.satisfies("~shared")),
            self.define_from_variant("MESHARD_CUDA", "cuda"),
            self.define_from_variant("MESHARD_FORTRAN", "fortran"),
            self.define_from_variant("MESHARD_BUILD_TOOLS", "tools"),
            self.define_from_variant("MESHARD_BUILD_BENCHMARKS", "tools"),
            self.define_from_variant("MESHARD_BUILD_EXAMPLES", "tools"),
        ]
        if self.spec.satisfies("+cuda") and not self.spec.satisfies("cuda_arch=none"):
            architectures = self.spec.variants["cuda_arch"].value
            args.append(self.define("CMAKE_CUDA_ARCHITECTURES", architectures))
        return args
