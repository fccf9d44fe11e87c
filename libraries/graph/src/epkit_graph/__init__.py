"""Loading, checking and inferring ONNX models.

`__init__.pyi` lists the public names, each of which is imported at its first use. The submodules
are internal to epkit.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
