"""The model behind a session, from which its plans are made.

This is the only part of a session that needs the graph, and importing it imports onnx.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from epkit._cache.partitions import PartitionCache, Shelf
from epkit._lease import Lease
from epkit._planning.compilation import Compiler
from epkit._planning.plan import Plan, Slot
from epkit._planning.planner import Planner
from epkit._plugins.lineup import Lineup
from epkit._plugins.plugin import suggest
from epkit._plugins.requests import Requests
from epkit._session.feeds import InputCheck
from epkit._session.interface import Sizes
from epkit._session.signature import ModelMetadata, Signature, Variant
from epkit._session.stored_source import Context
from epkit.errors import InvalidInput, InvalidOption
from epkit.sdk import TensorType, Value, ValueType
from epkit_graph.load.model import Model
from epkit_graph.support.collector import full_collections_postponed


class Source:
    """A loaded model.

    Attributes:
        lease: Keeps the model's files open for the plans that are yet to be made.
        files: Their paths.
    """

    def __init__(
        self, model: Model, context: Context, sizes: Sizes, shelves: Sequence[Shelf] = ()
    ) -> None:
        self._model = model
        self._context = context
        self.lease = Lease(self._close)

        graph, metadata = self._model.graph, self._model.metadata
        self.path = self._model.path
        self.files = (*filter(None, [model.path]), *model.external_files)
        self.metadata = ModelMetadata(
            **{
                each.name: getattr(metadata, each.name)
                for each in dataclasses.fields(ModelMetadata)
            }
        )
        self.subject = metadata.graph_name if self.path is None else self.path
        if context.store is not None:
            shelves = (*shelves, PartitionCache(context.store, self.subject))
        self._compiler = Compiler(context.diagnostics, shelves)
        self._input_types = {
            value: _with_sizes(value.name, value.type, model.denotations.get(value.name, {}), sizes)
            for value in graph.inputs
            if value.type is not None
        }
        self.signature = Signature(
            [
                InputCheck(
                    value.name, self._input_types.get(value), value.name in self._model.defaults
                )
                for value in graph.inputs
            ],
            [value.name for value in graph.outputs],
        )

    def complete(self, requests: Requests) -> Requests:
        """The providers to use, given those that the user listed."""
        return requests

    def plan(self, lineup: Lineup, excluded: frozenset[str], variant: Variant) -> Plan:
        model = self._model
        graph = model.graph
        if variant.probes:
            graph = dataclasses.replace(
                graph, outputs=(*graph.outputs, *self._find(variant.probes))
            )
        constants = {
            value: model.defaults[value.name]
            for value in graph.inputs
            if value.name in model.defaults and value.name not in variant.overridden
        }
        planner = Planner(
            lineup,
            model.functions,
            self._compiler,
            self._context.diagnostics,
            self._context.strict,
            self._context.options.max_specializations,
            excluded,
        )
        with full_collections_postponed():
            return planner.plan(graph, self._input_types, constants)

    def outputs(self, plan: Plan) -> list[Slot]:
        """The outputs as users should see them: as declared, and completed by inference."""
        inferred = tuple(Value("", plan.slots[slot].type) for slot in plan.outputs)
        types = self._model.output_types(dataclasses.replace(self._model.graph, outputs=inferred))
        return list(map(Slot, self.signature.output_names, types))

    def _find(self, names: tuple[str, ...]) -> list[Value]:
        graph = self._model.graph
        values = {value.name: value for value in graph.inputs}
        for node in graph.nodes:
            values.update((value.name, value) for value in (*node.reads(), *node.writes()))
        for name in names:
            if name not in values:
                raise InvalidInput(
                    f"the model has no output or inner value {name!r}{suggest(name, values)}; "
                    f"its outputs are {self.signature.output_names}"
                )
        return [values[name] for name in names]

    def _close(self) -> None:
        self._model.close()
        del self._model, self._input_types


def _with_sizes(
    name: str, declared: ValueType, denotations: Mapping[int, str], sizes: Sizes
) -> ValueType:
    if isinstance(declared, TensorType) and name in sizes.shapes:
        return TensorType(declared.dtype, sizes.shapes[name])
    if not isinstance(declared, TensorType) or declared.shape is None:
        return declared
    shape = [sizes.dimensions.get(d, d) if isinstance(d, str) else d for d in declared.shape]
    for axis, dim in enumerate(shape):
        size = sizes.denotations.get(denotations.get(axis, "").upper())
        if size is None:
            continue
        if isinstance(dim, int) and dim != size:
            raise InvalidOption(
                f"axis {axis} of input {name!r} has the size {dim}, so the override of its "
                f"denotation {denotations[axis]!r} cannot make it {size}"
            )
        shape[axis] = size
    return TensorType(declared.dtype, tuple(shape))
