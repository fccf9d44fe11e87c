"""A support table as Markdown."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence

from epkit_graph.ops.operands import REDEFINED
from epkit_toolkit._limits import described, either
from epkit_toolkit._pattern import Pattern
from epkit_toolkit._specification import (
    NEUTRAL_ITEMS,
    SAME_ALONG_LAST_AXIS,
    changes_no_result,
    history,
    specification,
)
from epkit_toolkit._support.entry import Entry


def markdown(entries: Sequence[Entry], fusions: Mapping[str, Pattern], max_rank: int | None) -> str:
    lines = ["| Operator | Versions | Types | Limits |", "|---|---|---|---|"]
    for entry in entries:
        limits = [*_input_limits(entry), *_attribute_limits(entry), *_other_limits(entry)]
        if entry.op in fusions:
            limits.insert(0, f"fuses `{fusions[entry.op]}`")
        types = ", ".join(map(str, sorted(entry.types)))
        cells = (f"`{entry.op}`", _versions(entry), types, "; ".join(limits))
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    if max_rank is not None:
        lines += ["", f"Where no rank is stated, tensors have at most {max_rank} axes."]
    return "\n".join(lines) + "\n"


def _versions(entry: Entry) -> str:
    since = REDEFINED.get(entry.op, 1) if entry.since is None else entry.since
    oldest = specification(entry.op, since).version or since
    versions = [each.version or 1 for each in history(entry.op, entry.opset)]
    return ", ".join(str(version) for version in versions if version >= oldest)


def _input_limits(entry: Entry) -> Iterator[str]:
    formal, (required, most) = specification(entry.op), entry.operand_counts
    if formal.is_variadic and required == most:
        yield f"exactly {most} inputs"
    for position, each in enumerate(formal.inputs):
        if position >= most:
            yield f"no {entry.input_name(position)}"
        elif each.optional and position < required:
            yield f"{entry.input_name(position)} is required"
    for position, types in entry.input_types.items():
        yield f"{entry.input_name(position)} is {either(sorted(types))}"
    for position, ranks in entry.ranks.items():
        yield f"the rank of {entry.input_name(position)} is {described(ranks)}"
    for position in entry.constant:
        yield f"{entry.input_name(position)} is a constant"


def _attribute_limits(entry: Entry) -> Iterator[str]:
    formal = specification(entry.op, entry.opset)
    for name in sorted({*formal.attributes, *entry.attributes}):
        if name in entry.attributes:
            if entry.attributes[name] is not ...:
                yield f"`{name}` is {described(entry.attributes[name])}"
        elif name in formal.defaults or name in NEUTRAL_ITEMS:
            yield f"`{name}` is {described(formal.defaults.get(name, NEUTRAL_ITEMS.get(name)))}"
        elif not changes_no_result(entry.op, name):
            yield f"no `{name}`"


def _other_limits(entry: Entry) -> Iterator[str]:
    if entry.outputs is not None:
        for position in range(entry.outputs, len(specification(entry.op).outputs)):
            yield f"no {entry.output_name(position)}"
    if entry.since is None and entry.op in SAME_ALONG_LAST_AXIS:
        yield "older versions along the last axis"
    if entry.refuse is not None:
        summary = inspect.getdoc(entry.refuse) or "The provider makes further checks."
        yield summary.splitlines()[0].rstrip(".")
