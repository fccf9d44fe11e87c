"""Each of onnxruntime's com.microsoft operators for the CPU runs, or is refused with a remedy."""

import re
import runpy
from pathlib import Path

import pytest
from cpu_testing import text_model

import epkit
from epkit_cpu._registry import all_operators
from epkit_graph.ops.microsoft.remedies import REMEDIES

PROVIDER = Path(__file__).parents[1]


def test_every_kernel_of_onnxruntime_runs_or_has_a_remedy():
    state = pytest.importorskip("onnxruntime.capi.onnxruntime_pybind11_state")
    theirs = {
        f"{kernel.domain}.{kernel.op_name}"
        for kernel in state.get_all_opkernel_def()
        if (kernel.provider, kernel.domain) == ("CPUExecutionProvider", "com.microsoft")
    }
    assert "com.microsoft.MatMulNBits" in theirs
    assert theirs - all_operators().keys() - REMEDIES.keys() == set()


@pytest.mark.parametrize("op", REMEDIES)
def test_a_refusal_gives_the_remedy(op):
    assert op not in all_operators()
    model = text_model(f"""g (int32[1, 4] ids, int32[1] limit) => (y) {{
        y = {op} <decoder = d (int32[1, 4] x) => (logits) {{ logits = Neg(x) }}> (ids, limit)
    }}""")
    with pytest.raises(epkit.UnsupportedModel, match=f"Remedy: {re.escape(REMEDIES[op])}"):
        epkit.InferenceSession(model)


def test_the_page_of_operators_lists_them():
    section = runpy.run_path(PROVIDER / "scripts" / "microsoft_operators.py")["section"]()
    page = (PROVIDER.parents[1] / "docs" / "operators.md").read_text()
    assert page.endswith(f"{section}\n"), "run `make operators`"
