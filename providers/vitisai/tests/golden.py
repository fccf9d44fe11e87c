"""Running the DPU subgraphs of AMD's sample model on their golden inputs."""

import json

import numpy as np

from epkit.sdk import RunContext
from epkit_vitisai import _native
from epkit_vitisai._program import DpuStep
from epkit_vitisai._xmodel import read_ops, read_subgraphs

KV260_MODEL = "kv260_tf2_custom_op.xmodel"


def check_kv260_pairs(folder, library):
    """Each subgraph takes all of its pairs as one batch. Gives the runners' own batch sizes."""
    pairs = json.loads((folder / "kv260_golden.json").read_text())
    model = _native.Model((folder / KV260_MODEL).read_bytes())
    ops = {op.name: op for op in read_ops(model)}
    checked, batches = 0, []
    for index, subgraph in enumerate(read_subgraphs(model)):
        if own := [pair for pair in pairs if pair["subgraph"] == subgraph.name]:
            runner = _native.Runner(model, index, library)
            values = {runner.inputs()[0]: np.array([pair["input"] for pair in own], np.int8)}
            DpuStep(runner, subgraph, ops)(values, len(own), RunContext())
            results = values[runner.outputs()[0]].reshape(len(own), -1)
            assert results.tolist() == [pair["output"] for pair in own]
            checked += len(own)
            batches.append(runner.batch())
    assert checked == 6
    return batches
