"""onnxruntime's exceptions, each as the one that epkit raises in its place."""

from epkit import *  # noqa: F403
from epkit import errors

# onnxruntime raises these two for faults of every kind, so programs catch them to catch all.
Fail = RuntimeException = errors.Error
DeviceReset = errors.DeviceLost
EPFail = errors.DeviceError
EngineError = errors.ProviderError
InvalidArgument = errors.InvalidInput
InvalidGraph = InvalidProtobuf = errors.InvalidModel
ModelLoadCanceled = errors.Cancelled
NoModel = errors.SessionClosed
NoSuchFile = errors.ModelNotFound
NotImplemented = errors.UnsupportedModel


class ModelLoaded(errors.Error):
    """Never raised."""


class ModelRequiresCompilation(errors.Error):
    """Never raised."""


class NotFound(errors.Error):
    """Never raised."""
