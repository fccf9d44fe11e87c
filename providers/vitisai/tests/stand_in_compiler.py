"""Takes the command line of `vai_c_xir`, and writes an xmodel that AMD's runner accepts.

It lays the tensors out as AMD's compiler does, but its machine code is only the subgraph's name.
"""

import argparse
import json
import math
from dataclasses import replace
from pathlib import Path

from epkit_vitisai import _native
from epkit_vitisai._fusion import fuse
from epkit_vitisai._targets import find_target
from epkit_vitisai._xmodel import read_ops, write_subgraphs

KINDS = {"REG_0": "CONST", "REG_1": "WORKSPACE", "REG_2": "INTERFACE", "REG_3": "INTERFACE"}


def with_addresses(subgraph):
    results = {name for op in subgraph.ops if op.type == "download" for name in op.sources()}
    sizes, ops, weights = [0] * len(KINDS), [], b""
    for op in subgraph.ops:
        if op.type != "download":
            register = {"const-fix": 0, "upload": 2}.get(op.type, 3 if op.name in results else 1)
            place = {"reg_id": register, "ddr_addr": sizes[register], "location": 1}
            sizes[register] += math.prod(op.shape)
            weights += op.attributes.get("data", b"")
            op = replace(op, tensor_attributes=op.tensor_attributes | place)
        ops.append(op)
    attributes = {
        "mc_code": subgraph.name.encode().ljust(16),
        "runner": {"run": "libabsent.so"},
        "reg_id_to_context_type": {
            name: "CONST" if kind == "CONST" else "DATA" for name, kind in KINDS.items()
        },
        "reg_id_to_context_type_v2": KINDS,
        "reg_id_to_hw_segment": {"REG_0": "W0", "REG_1": "D0", "REG_2": "D1", "REG_3": "D2"},
        "reg_id_to_parameter_value": {"REG_0": weights},
        "reg_id_to_size": dict(zip(KINDS, sizes, strict=True)),
    }
    return replace(subgraph, ops=ops, attributes=subgraph.attributes | attributes)


def compile_export(export, fingerprint):
    subgraphs = fuse(read_ops(_native.Model(export)), find_target(fingerprint))
    return write_subgraphs(
        "compiled", [with_addresses(each) if each.device == "DPU" else each for each in subgraphs]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag in "xaon":
        parser.add_argument(f"-{flag}", type=Path, required=True)
    given = parser.parse_args()
    compiled = compile_export(given.x.read_bytes(), json.loads(given.a.read_text())["fingerprint"])
    (given.o / f"{given.n}.xmodel").write_bytes(compiled)
