"""The tables of docs/decompositions.md say what the code does. Run this file to print them."""

from pathlib import Path

import pytest

from epkit_toolkit import PRIMITIVES
from epkit_toolkit._decompositions.dispatch import RULES

PAGE = Path(__file__).parents[4] / "docs/decompositions.md"


def table(header, rows):
    return "\n".join(
        [header, "|---|---|", *(f"| {left} | {right} |" for left, right in rows), "\n"]
    )


def primitives():
    return table("| Primitive | Form |", PRIMITIVES.items())


def rules():
    families = {}
    for op, rule in sorted(RULES.items()):
        families.setdefault(rule.function.__module__.rpartition(".")[2], []).append(op)
    rows = ((f"`{name}.py`", ", ".join(ops)) for name, ops in sorted(families.items()))
    return table("| File | Operators |", rows)


@pytest.mark.parametrize("make", [primitives, rules])
def test_the_page_has_the_table(make):
    assert make() in PAGE.read_text()


if __name__ == "__main__":
    print(primitives(), rules(), sep="")
