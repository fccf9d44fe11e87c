#!/usr/bin/env bash
# Sets up Wine with a Windows CPython, and the Windows wheels of our dependencies and of pytest.
#
#   tests/windows/set_up.sh [FOLDER]...
#
# Each FOLDER is one of our projects, with extras if it has any. All goes under EPKIT_WINDOWS.
# The `python` on the path must have the dependency group `wheels`.
set -euo pipefail
here=$(realpath "$(dirname "$0")")
export EPKIT_WINDOWS=${EPKIT_WINDOWS:-$here/../../build/windows}
python_version=3.11
python=$EPKIT_WINDOWS/python

if ! command -v wine >/dev/null; then
  apt-get update -qq
  apt-get install -y -qq --no-install-recommends wine wine64
fi

if [[ ! -d $python ]]; then
  micromamba create --yes --quiet --platform win-64 --prefix "$python" --channel conda-forge \
    "python=$python_version"
  # micromamba puts pure packages where Linux has them, and Windows cannot tell `lib` from `Lib`.
  rm -rf "$python/lib" "$python/bin"
fi

# What Wine lacks goes into its own folder, for programs that start Python inside themselves.
system=$EPKIT_WINDOWS/prefix/drive_c/windows/system32
if [[ ! -f $system/bcryptprimitives.dll ]]; then
  "$here/wine" winecfg -v win10
  cp --remove-destination "$python"/{ucrtbase,{vcruntime,msvcp}140{,_1}}.dll "$system"
  python -m ziglang build-lib -target x86_64-windows-gnu -dynamic -O ReleaseSmall -fno-emit-implib \
    -ladvapi32 "$here/bcryptprimitives.c" -femit-bin="$system/bcryptprimitives.dll"
fi

# PyPI's wheels, since conda-forge's numpy crashes under Wine.
python "$here/requirements.py" "$@" >"$EPKIT_WINDOWS/requirements.txt"
python -m pip install --quiet --upgrade --no-warn-conflicts --only-binary :all: --platform win_amd64 \
  --python-version $python_version --target "$python/Lib/site-packages" \
  --requirement "$EPKIT_WINDOWS/requirements.txt" --group "$here/../../pyproject.toml:windows-test"
