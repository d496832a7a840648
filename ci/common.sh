# shellcheck shell=bash
# What the scripts in this folder share. Sourcing it moves to the top of the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# Installs those of the named Debian packages that are missing, and says so.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu, so these or their equivalents must be installed: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    dpkg-query -W -f '${Status}\n' "$package" 2>/dev/null | grep -q 'ok installed$' ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  echo "Installing missing packages: ${missing[*]}"
  if ((EUID != 0)); then
    as_root=(sudo)
    if ! command -v sudo >/dev/null || ! sudo true; then
      echo "error: installing needs root, and sudo is not available. Have this run, then try again:" >&2
      echo "  apt-get update && apt-get install ${missing[*]}" >&2
      exit 1
    fi
  fi
  # One unreachable source must not stop the install, which fails by itself if it needs that one.
  "${as_root[@]}" apt-get update -qq || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=600 "${missing[@]}" >/dev/null
}

use_ccache() {
  command -v ccache >/dev/null || return 0
  export CMAKE_{C,CXX,CUDA}_COMPILER_LAUNCHER=ccache
  # So that a miss does not preprocess its file twice.
  export CCACHE_DEPEND=1
}

install_build_packages() {
  local packages=(ccache g++ ninja-build pkg-config libbenchmark-dev libcli11-dev libfmt-dev
    libgtest-dev libhwloc-dev libhwy-dev libopenblas-dev libxxhash-dev nlohmann-json3-dev)
  # A site's own CMake and MPI, from modules for instance, come before the distribution's.
  command -v cmake >/dev/null || packages+=(cmake)
  case "$(command -v mpicxx || true)" in
    "" | /usr/bin/* | /bin/*) packages+=(libopenmpi-dev openmpi-bin) ;;
  esac
  install_packages "${packages[@]}"
  use_ccache
}

install_python_packages() { install_packages git python3-dev python3-venv; }

install_lint_packages() {
  install_python_packages
  install_packages clang-format-19 clang-tidy-22 jq shellcheck
}

# Takes a folder, and arguments for `pip install`. Makes a Python environment there if there is none.
# PYTHON chooses the interpreter.
python_environment() {
  [[ -x $1/bin/pip ]] || "${PYTHON:-python3}" -m venv "$1"
  "$1/bin/pip" install --quiet --disable-pip-version-check "${@:2}"
}

# Takes a Python environment, a number of ranks, and arguments for pytest, which runs on each rank.
# A rank stops at its first failure, and that ends the job.
pytest_on_ranks() {
  PATH=$1/bin:$PATH mpiexec -n "$2" --bind-to none \
    "$1/bin/python" -m pytest -qx --color=no --disable-warnings -p no:cacheprovider "${@:3}"
}

# Open MPI refuses root, and more ranks than cores, unless told.
allow_any_mpirun() {
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
}

# The ranks may outnumber the cores, and must keep to the loopback interface.
prepare_python_tests() {
  allow_any_mpirun
  export OMPI_MCA_btl_tcp_if_include=lo GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1
}

# Takes a name and a command. Runs it, and says how long it took.
stage() {
  local name=$1 started=$SECONDS
  shift
  "$@"
  echo "== $name took $((SECONDS - started)) s"
}

has_gpu() { nvidia-smi -L 2>/dev/null | grep '^GPU ' >/dev/null; }

# The files of the checkout that match the patterns, also new ones, each followed by a NUL.
checkout_files() { git ls-files -z --cached --others --exclude-standard -- "$@"; }

# Takes a folder.
copy_checkout() { checkout_files . | tar --null --files-from=- --ignore-failed-read -c | tar -x -C "$1"; }

# Takes a folder, and options and a release for debootstrap. Needs root. MIRROR chooses the mirror.
make_minimal_debian() {
  local root=$1
  shift
  install_packages debootstrap
  chmod 755 "$root"
  debootstrap --variant=minbase "$@" "$root" ${MIRROR:+"$MIRROR"} >/dev/null
}

jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

# Most of a build's time goes to headers, which the files of a unity source share. Long unity
# sources save the most work, but would leave the cores of a large machine idle.
unity_options=(-DCMAKE_UNITY_BUILD=ON "-DCMAKE_UNITY_BUILD_BATCH_SIZE=$((jobs > 4 ? 8 : 25))")

# Where the next two work. A script may choose another folder.
build_folder=build

# Takes further CMake options. Kernels are built for one GPU architecture, with PTX for all later
# ones, unless CUDAARCHS or an option says otherwise.
configure() {
  CUDAARCHS=${CUDAARCHS:-80} CMAKE_GENERATOR=Ninja \
    cmake -S . -B "$build_folder" --log-level=WARNING "${unity_options[@]}" "$@"
}

# Takes the targets to build.
build() { cmake --build "$build_folder" --parallel "$jobs" --target "$@"; }
