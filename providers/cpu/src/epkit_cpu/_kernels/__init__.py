"""The native kernels: a class for each, with its operands and attributes. `_kernel.py` says how.

A kernel that is named after an ONNX operator has that operator's newest signature.
"""

# ruff: noqa: F403

from epkit_cpu._kernels.attention import *
from epkit_cpu._kernels.checks import *
from epkit_cpu._kernels.classical import *
from epkit_cpu._kernels.control import *
from epkit_cpu._kernels.convolution import *
from epkit_cpu._kernels.elementwise import *
from epkit_cpu._kernels.experts import *
from epkit_cpu._kernels.generate import *
from epkit_cpu._kernels.indexing import *
from epkit_cpu._kernels.matmul import *
from epkit_cpu._kernels.mixing import *
from epkit_cpu._kernels.movement import *
from epkit_cpu._kernels.normalization import *
from epkit_cpu._kernels.pooling import *
from epkit_cpu._kernels.quantization import *
from epkit_cpu._kernels.random import *
from epkit_cpu._kernels.recurrent import *
from epkit_cpu._kernels.reduce import *
from epkit_cpu._kernels.sampling import *
from epkit_cpu._kernels.signal import *
from epkit_cpu._kernels.state import *
from epkit_cpu._kernels.tokens import *
from epkit_cpu._kernels.weight_formats import *
