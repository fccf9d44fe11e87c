"""Prints the section of docs/operators.md on com.microsoft, for which the kit has no cases."""

from __future__ import annotations

from epkit_cpu._registry import all_operators
from epkit_graph.ops.microsoft import DOMAIN
from epkit_graph.ops.microsoft.remedies import REMEDIES

_INTRODUCTION = """
## com.microsoft operators

These are the {total} that onnxruntime has a CPU kernel for, of which the provider runs {running}.
A few forms of those are [refused](quantization.md#what-is-refused), and some results
[differ from onnxruntime's](operator-semantics.md#differences-from-onnxruntime).

Operators of the domain com.microsoft.nchwc are all refused. onnxruntime's optimizer writes them for
one machine, so load the original model.

| Operator | Status | Remedy |
|---|---|---|"""


def section() -> str:
    rows = {op: "Runs |" for op in all_operators() if op.startswith(f"{DOMAIN}.")}
    running = len(rows)
    rows |= {op: f"Refused | {text[0].upper()}{text[1:]}." for op, text in REMEDIES.items()}
    lines = [_INTRODUCTION.format(total=len(rows), running=running)]
    lines += [f"| {op.removeprefix(f'{DOMAIN}.')} | {rows[op]} |" for op in sorted(rows)]
    return "\n".join(lines)


if __name__ == "__main__":
    print(section())
