"""XIR graphs as plain records, and as the bytes of an xmodel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from epkit_vitisai import _native


@dataclass(frozen=True)
class Op:
    """An op with its one output tensor. `inputs` names the ops behind each of its arguments."""

    name: str
    type: str
    inputs: Mapping[str, Sequence[str]]
    shape: tuple[int, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    tensor_attributes: Mapping[str, Any] = field(default_factory=dict)

    def sources(self) -> Iterator[str]:
        return (name for names in self.inputs.values() for name in names)

    def rewired(self, new_names: Mapping[str, str]) -> Op:
        inputs = {
            argument: [new_names.get(name, name) for name in names]
            for argument, names in self.inputs.items()
        }
        return replace(self, inputs=inputs)


@dataclass(frozen=True)
class Subgraph:
    name: str
    ops: Sequence[Op]
    attributes: Mapping[str, Any]

    @property
    def device(self) -> object:
        """`"USER"` for an input, else `"DPU"` or `"CPU"`."""
        return self.attributes.get("device")


def fix_attributes(fix_point: int) -> dict[str, Any]:
    return {"fix_point": fix_point, "bit_width": 8, "if_signed": True, "round_mode": "DPU_ROUND"}


def find_tails(ops: Sequence[Op]) -> list[Op]:
    """The ops that nothing reads, which are what XIR takes for a graph's outputs."""
    read = {name for op in ops for name in op.sources()}
    return [op for op in ops if op.name not in read]


def write_graph(name: str, ops: Sequence[Op]) -> bytes:
    return _native.write_xmodel(name, list(ops), [])


def write_subgraphs(name: str, subgraphs: Sequence[Subgraph]) -> bytes:
    ops = [op for subgraph in subgraphs for op in subgraph.ops]
    return _native.write_xmodel(name, ops, list(subgraphs))


def read_ops(model: _native.Model) -> list[Op]:
    return [Op(**record) for record in model.ops()]


def read_subgraphs(model: _native.Model) -> list[Subgraph]:
    ops = {op.name: op for op in read_ops(model)}
    return [
        Subgraph(name, [ops[member] for member in members], attributes)
        for name, members, attributes in model.subgraphs()
    ]
