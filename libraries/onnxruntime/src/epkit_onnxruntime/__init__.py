"""The bridges between epkit and onnxruntime. `epkit.compat.install` turns on the stand-in."""

from epkit_onnxruntime._libraries import installed as _installed
from epkit_platform import library_name as _library_name

__all__ = ["get_c_library_path", "get_cmake_dir", "get_library_path"]


def get_library_path() -> str:
    """The plugin library that carries an epkit provider into onnxruntime.

    The name given with it to `register_execution_provider_library` chooses the provider.
    """
    return _installed(f"lib/{_library_name('epkit_plugin')}")


def get_c_library_path() -> str:
    """epkit's `libonnxruntime.so` or `onnxruntime.dll`, for a program that loads it by its path."""
    return _installed(f"lib/{_library_name('onnxruntime')}")


def get_cmake_dir() -> str:
    """The value of `epkit_DIR` with which CMake's `find_package(epkit)` succeeds."""
    return _installed("lib/cmake/epkit")
