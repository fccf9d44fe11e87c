"""The bridges between epkit and onnxruntime. `epkit.compat.install` turns on the stand-in."""

__all__ = ["get_library_path"]


def get_library_path() -> str:
    """The plugin library that carries an epkit provider into onnxruntime.

    The name given with it to `register_execution_provider_library` chooses the provider.
    """
    from epkit_onnxruntime._libraries import installed  # The stand-in must start without it.

    return installed("lib/libepkit_plugin.so")
