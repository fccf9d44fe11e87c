"""Functions that onnxruntime's users call out of habit, and that have nothing to do here."""


def disable_telemetry_events() -> None:
    """epkit has no telemetry."""


def enable_telemetry_events() -> None:
    """epkit has no telemetry, so this does nothing."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Each provider finds its vendor's libraries by itself."""


def set_default_logger_verbosity(level: int) -> None:
    """`set_default_logger_severity(0)` already turns on all there is."""
