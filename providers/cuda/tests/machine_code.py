"""Compiles every kernel and checks its machine code, with no driver: `machine_code.py [SM ...]`.

By default for each of sm_80, sm_90, sm_100 and sm_120 that this NVRTC knows.
"""

import re
import subprocess
import sys
import tempfile
from importlib import metadata

from epkit.sdk import DataType
from epkit_cuda._compiler import kernels, nvrtc
from epkit_cuda._compiler.toolchain import find_toolchain
from epkit_cuda._lowering import elementwise
from epkit_cuda._tracing.codegen import Scatter
from epkit_cuda._tracing.expressions import Coordinate, Table
from epkit_cuda._tracing.tensors import Tensor
from epkit_cuda._tracing.tracer import Tracer

MAX_SPILLED_BYTES = 64


def generated_kernels():
    """Kernels that between them have each kind of operand and store, and the tables' formulas."""
    tracer = Tracer(multiprocessors=1, use_tf32=False)
    tracer.nodes = ("sample",)
    floats = [formula for formula, *_ in elementwise._FLOAT_FORMULAS.values()]
    floats += elementwise._ACTIVATIONS.values()
    for dtype in kernels.FLOATS:
        x, indices = Tensor.new(dtype, (4, 8)), Tensor.new(DataType.INT64, (4, 1))
        offsets = tracer.checked_offset(indices, x, 0)
        tracer.realize(tracer.apply("{0} + {1}", tracer.look_up(x, offsets), Coordinate((8,))))
        tracer.assign(x, x, Scatter(offsets, "{0} + {1}"))
        sample = "Sampler<4, Padding::kReflection, true>::read({0}, {1}, {2}, 1)"
        tracer.realize(tracer.apply(sample, Table(x), x, 8))
    term = x.along(1, range(1))
    for formula in floats:
        term = tracer.apply(formula, term, 0.5, 2.0)
    tracer.realize(term)
    return [launch.kernel for launch in tracer.launches]


def disassemble(image):
    program = metadata.distribution("nvidia-cuda-nvdisasm").locate_file("nvidia/cu13/bin/nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(image)
        file.flush()
        command = [program, "--print-code", "--no-dataflow", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def has_too_wide_an_access(image):
    """From sm_100 on, an instruction can move 32 bytes, but no tensor is aligned for that."""
    return re.search(rb"\b(ld|st)\.[\w.:]*(v8\.[bfsu]32|v4\.[bfsu]64)", image) is not None


def wanted_instructions(kernel):
    """Products on tensor cores, asynchronous copies, and loads of matrices."""
    on_tensor_cores = "TENSOR_CORES 1" in kernel.source or kernel.name == "attention_tensor"
    copies = set() if kernel.name == "gemm_low_bit" else {"LDGSTS"}  # It decodes in registers.
    return {"HMMA", "LDSM", *copies} if on_tensor_cores else set()


def find_faults(architecture, chosen=lambda kernel: True):
    every = list(filter(chosen, [*kernels.catalog(), *generated_kernels()]))
    cubins = nvrtc.compile_all((kernel.source for kernel in every), architecture)
    for kernel in every:
        image, log = cubins[kernel.source]
        title = " ".join([kernel.name, *re.findall(r"#define \w+ (\w+)", kernel.source)])
        spilled = max(map(int, re.findall(r"(\d+) bytes spill stores", log)))
        if spilled > MAX_SPILLED_BYTES:
            yield f"{title} spills {spilled} bytes"
        if has_too_wide_an_access(image):
            yield f"{title} moves 32 bytes at once"
        if wanted := wanted_instructions(kernel):
            missing = wanted.difference(re.findall(r"[A-Z]+", disassemble(image)))
            yield from (f"{title} has no {instruction}" for instruction in sorted(missing))


def main():
    known = [each for each in (80, 90, 100, 120) if each in nvrtc.known_architectures()]
    print(find_toolchain().identity)
    failed = False
    for architecture in list(map(int, sys.argv[1:])) or known:
        faults = list(find_faults(architecture))
        print(f"sm_{architecture}:", "; ".join(faults) or "all kernels are in order", flush=True)
        failed |= bool(faults)
    return failed


if __name__ == "__main__":
    sys.exit(main())
