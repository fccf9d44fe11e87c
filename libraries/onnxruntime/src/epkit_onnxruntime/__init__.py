"""The bridges between epkit and onnxruntime. `epkit.compat.install` turns on the stand-in."""

from epkit_onnxruntime._libraries import installed as _installed

__all__ = ["get_c_library_path", "get_cmake_dir", "get_library_path"]


def get_library_path() -> str:
    """The plugin library that carries an epkit provider into onnxruntime.

    The name given with it to `register_execution_provider_library` chooses the provider.
    """
    return _installed("lib/libepkit_plugin.so")


def get_c_library_path() -> str:
    """epkit's `libonnxruntime.so`, for a program that loads onnxruntime's C API by its path."""
    return _installed("lib/libonnxruntime.so")


def get_cmake_dir() -> str:
    """The value of `epkit_DIR` with which CMake's `find_package(epkit)` succeeds."""
    return _installed("lib/cmake/epkit")
