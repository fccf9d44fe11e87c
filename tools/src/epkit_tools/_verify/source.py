"""The model's graph as providers see it, and parts of it as models of their own."""

from __future__ import annotations

import contextlib
import tempfile
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import onnx

import epkit
from epkit import sdk
from epkit.sdk import Graph, Node, Value
from epkit_toolkit import to_onnx
from epkit_tools._verify.sessions import Values, registered

_READER = "verify-reader"
_DOMAINS_WITHOUT_FUNCTIONS = ("", "ai.onnx.ml", "com.microsoft")


@dataclass(frozen=True)
class Source:
    """A model. Its weights stay in its files until a piece that uses them is written."""

    graph: Graph
    functions: Sequence[onnx.FunctionProto]
    folder: Path

    @contextlib.contextmanager
    def written(
        self,
        nodes: Sequence[Node],
        outputs: Iterable[Value],
        given: Values,
        constants: Collection[str] = (),
    ) -> Iterator[tuple[Path, Values]]:
        """A temporary model of the nodes, and its feeds: what is `given`, less the `constants`."""
        inputs = inputs_of(nodes)
        model = to_onnx(Graph("piece", inputs, tuple(outputs), tuple(nodes), self.graph.opsets))
        model.functions.extend(self.functions)
        feeds = {}
        for declared in list(model.graph.input):
            value = given[declared.name]
            if isinstance(value, np.ndarray) and declared.name in constants:
                model.graph.input.remove(declared)
                model.graph.initializer.append(onnx.numpy_helper.from_array(value, declared.name))
                continue
            feeds[declared.name] = value
            if isinstance(value, np.ndarray) and not declared.type.WhichOneof("value"):
                element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
                declared.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, value.shape))
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            path = Path(folder, "piece.onnx")
            onnx.save(model, path, save_as_external_data=True)
            del model  # Else its copy of the weights would last as long as the run.
            yield path, feeds


@contextlib.contextmanager
def read_source(model: Path, feeds: Values, folder: Path, *, fold: bool) -> Iterator[Source]:
    """Open an ONNX file or a compiled one. Its graph can be used until the block ends."""
    reader = _Reader()
    options = epkit.SessionOptions(enable_compile_cache=False)
    if not fold:
        options.graph_optimization_level = epkit.GraphOptimizationLevel.ORT_DISABLE_ALL
    with contextlib.ExitStack() as stack:
        stack.enter_context(registered(_READER, reader))
        with warnings.catch_warnings(action="ignore"):
            session = stack.enter_context(epkit.InferenceSession(model, options, [_READER]))
            with contextlib.suppress(sdk.Cancelled):
                session.run(None, feeds)  # Feeds that override initializers get another graph.
            domains = {node.domain for node in with_bodies(reader.graph.nodes)}
            has_calls = domains.difference(_DOMAINS_WITHOUT_FUNCTIONS)
            functions = _functions_of(model, folder) if has_calls else []
        yield Source(reader.graph, functions, folder)


def inputs_of(nodes: Sequence[Node]) -> tuple[Value, ...]:
    """What the nodes read from other nodes and from feeds."""
    own = {value for node in nodes for value in node.writes()}
    read = dict.fromkeys(value for node in nodes for value in node.reads())
    return tuple(value for value in read if value not in own and not value.is_constant)


def with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.bodies():
            yield from with_bodies(body.nodes)


class _Reader:
    """A provider that takes every node, only to be shown the graph."""

    graph = Graph("empty", (), (), (), {})

    @sdk.hookimpl
    def epkit_capability(self, graph: Graph, nodes: Sequence[Node]) -> list[sdk.Claim]:
        self.graph = graph
        return [sdk.Claim(node) for node in nodes]

    @sdk.hookimpl
    def epkit_compile(self) -> sdk.Executable:
        return self._cancel

    def _cancel(self, *_: Any) -> NoReturn:
        raise sdk.Cancelled("the graph has been read")


def _functions_of(model: Path, folder: Path) -> list[onnx.FunctionProto]:
    """The model's own functions. Asking for a copy is what gets them out of a compiled file."""
    with tempfile.TemporaryDirectory(dir=folder) as inner:
        copy = Path(inner, "copy.onnx")
        options = epkit.SessionOptions(enable_compile_cache=False, optimized_model_filepath=copy)
        options.graph_optimization_level = epkit.GraphOptimizationLevel.ORT_DISABLE_ALL
        epkit.InferenceSession(model, options, [_READER]).close()
        functions = onnx.load(copy, load_external_data=False).functions
    for function in functions:
        if function.overload:  # In a graph, each overload is an operator of its own.
            function.name, function.overload = f"{function.name}:{function.overload}", ""
    return [onnx.FunctionProto.FromString(each.SerializeToString()) for each in functions]
