#!/usr/bin/env bash
# `make neon`: builds the CPU provider for 64-bit Arm, and tests its kernels under qemu-user.
# Everything goes into build/arm64. Arguments replace the usual choice of tests.
set -euo pipefail
cd "$(dirname "$0")/../../../.."

BUILD=$PWD/build/arm64
ROOT=$BUILD/root
SITE=$ROOT/usr/lib/python3/dist-packages
ARM_PYTHON=$BUILD/bin/python
PACKAGES=(./core ./libraries/* ./providers/reference ./providers/cpu)
DEBIAN_PACKAGES=(python3 libpython3-dev libstdc++6)
KERNEL_TESTS=@providers/cpu/tests/kernel_tests.txt

require() {
  command -v "$1" >/dev/null || { echo "make neon needs $1, from Debian's package $2." >&2; exit 1; }
}

# apt is given lists and a status file of its own, so the machine's packages stay as they are.
unpack_python() {
  local state=$BUILD/apt
  rm -rf "$state" "$ROOT"
  mkdir -p "$state"/lists/partial "$state"/archives/partial "$ROOT" "$BUILD/bin"
  touch "$state/status"
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o "Dir::State::Lists=$state/lists" -o "Dir::State::status=$state/status"
    -o "Dir::Cache=$state" -o Debug::NoLocking=1)
  if ! { "${apt[@]}" update &&
    "${apt[@]}" install --download-only --no-install-recommends "${DEBIAN_PACKAGES[@]}"; }; then
    echo "make neon needs an apt source that has packages for arm64." >&2
    exit 1
  fi
  for package in "$state"/archives/*.deb; do
    dpkg-deb --extract "$package" "$ROOT"
  done
  [[ -e $ROOT/lib ]] || ln -s usr/lib "$ROOT/lib"
  rm -rf "$state"

  # Python takes this script for itself, so the processes that it starts are emulated too.
  cat >"$ARM_PYTHON" <<SCRIPT
#!/bin/sh
PYTHONHOME="$ROOT/usr" exec qemu-aarch64 -L "$ROOT" -0 "\$0" "$ROOT/usr/bin/python3" "\$@"
SCRIPT
  chmod +x "$ARM_PYTHON"
}

# onnxruntime, the tests' oracle, crashes if an Arm process reads the host's x86 /proc/cpuinfo.
# qemu looks for every file under $ROOT first.
describe_processors() {
  mkdir -p "$ROOT/proc"
  for number in $(seq 0 $(($(nproc --all) - 1))); do
    printf '%s\t: %s\n' processor "$number" Features "fp asimd" "CPU implementer" 0x41 \
      "CPU architecture" 8 "CPU variant" 0x0 "CPU part" 0xd08 "CPU revision" 3
    echo
  done >"$ROOT/proc/cpuinfo"
}

# The native module is left out here, for CMake to add.
install_for_arm() {
  python -m pip install --quiet --target "$SITE" --upgrade --no-build-isolation \
    -C wheel.cmake=false "$@"
}

install_dependencies() {
  local version
  version=$("$ARM_PYTHON" -c 'import sysconfig; print(sysconfig.get_python_version())')
  install_for_arm --python-version "$version" --only-binary :all: --no-warn-conflicts \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --group test "${PACKAGES[@]}"
}

build_module() {
  local includes
  includes=$("$ARM_PYTHON" -c 'import sysconfig; print(sysconfig.get_path("include"))')
  cmake -S providers/cpu -B "$BUILD/cpu" -G Ninja --log-level=WARNING \
    -DCMAKE_BUILD_TYPE=Release -DEPKIT_WERROR=ON \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $ROOT/usr/include" \
    -DPython_EXECUTABLE="$ARM_PYTHON" -DPython_INCLUDE_DIR="$includes" \
    -Dpybind11_DIR="$(python -m pybind11 --cmakedir)"
  cmake --build "$BUILD/cpu"
  cmake --install "$BUILD/cpu" --prefix "$SITE"
}

# The processor decides which instruction set is chosen, so that choice is tested too.
test_on() {
  local -x QEMU_CPU=$1
  local expected=$2 chosen
  shift 2
  chosen=$("$ARM_PYTHON" -c 'from epkit_cpu import _native; print(_native.instruction_sets()[0])')
  echo "An emulated $QEMU_CPU chooses $chosen."
  [[ $chosen == "$expected" ]] || { echo "It should choose $expected." >&2; exit 1; }
  "$ARM_PYTHON" -m pytest -q -p no:cacheprovider --timeout 900 "$@"
}

require aarch64-linux-gnu-g++ g++-aarch64-linux-gnu
require qemu-aarch64 qemu-user
require apt-get apt
unset EPKIT_CPU_ISA EPKIT_CPU_BFLOAT16

requirements=$(cat pyproject.toml "${PACKAGES[@]/%//pyproject.toml}" | cksum)
if [[ ! -e $BUILD/.ready || $(<"$BUILD/.ready") != "$requirements" ]]; then
  rm -f "$BUILD/.ready"
  unpack_python
  describe_processors
  install_dependencies
  echo "$requirements" >"$BUILD/.ready"
fi
install_for_arm --no-deps "${PACKAGES[@]}"
build_module
test_on neoverse-n1 neon "${@:-$KERNEL_TESTS}"
test_on cortex-a72 baseline "${@:-$KERNEL_TESTS}"
# Of qemu 7's processors, only this one has bfloat16.
EPKIT_CPU_BFLOAT16=instructions test_on max neon "${@:-providers/cpu/tests/test_bfloat16_kernels.py}"
