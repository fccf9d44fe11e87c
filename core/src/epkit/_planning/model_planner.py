"""From a loaded model to its plans. Importing this module imports onnx."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

from epkit._planning import node_rules
from epkit._planning.compilation import Compiler
from epkit._planning.interface import Constraints, Input, Interface, ModelMetadata, Variant
from epkit._planning.placement import Move
from epkit._planning.plan import PerShape, Plan, Slot
from epkit._planning.planner import Planner
from epkit._plugins.plugin import suggest
from epkit._plugins.provider_list import ProviderList
from epkit.errors import InvalidInput, InvalidOption
from epkit.sdk import Graph, TensorType, Value, ValueType
from epkit_graph.load.model import Model
from epkit_graph.support.collector import full_collections_postponed_if_large


class ModelPlanner:
    """Prepares a model's graph for each variant that is asked for, and has it planned.

    Attributes:
        interface: With the types of the outputs as the model declares them.
        padding: How runs are padded, if the model has a dimension with buckets.
    """

    def __init__(
        self,
        model: Model,
        constraints: Constraints,
        compiler: Compiler,
        *,
        strict: bool,
        max_specializations: int,
    ) -> None:
        self._model = model
        self._compiler = compiler
        self._strict = strict
        self._max_specializations = max_specializations
        graph = model.graph
        self._rules = node_rules.resolve(constraints.rules, graph)
        self._input_types = {
            value: _with_sizes(
                value.name, value.type, model.denotations.get(value.name, {}), constraints
            )
            for value in graph.inputs
            if value.type is not None
        }
        inputs = [
            Input(value.name, self._input_types.get(value), value.name in model.defaults)
            for value in graph.inputs
        ]
        self._output_names = [value.name for value in graph.outputs]
        outputs = list(map(Slot, self._output_names, model.declared_outputs))
        fields = (field.name for field in dataclasses.fields(ModelMetadata))
        metadata = ModelMetadata(**{name: getattr(model.metadata, name) for name in fields})
        self.interface = Interface(inputs, outputs, metadata)
        self.padding = None
        if constraints.buckets:
            from epkit._planning.padding_rules import padding_rules  # Few sessions need it.

            self.padding = padding_rules(model, self._input_types, constraints.buckets.values())

    def plan(
        self,
        providers: ProviderList,
        excluded: frozenset[str],
        variant: Variant,
        moves: tuple[Move, ...] = (),
    ) -> Plan:
        graph, constants = self._graph_of(variant)
        with full_collections_postponed_if_large(len(graph.nodes)):
            planner = self._planner(providers, excluded, moves)
            return planner.plan(graph, self._input_types, constants)

    def refine(
        self,
        providers: ProviderList,
        excluded: frozenset[str],
        variant: Variant,
        moves: tuple[Move, ...],
    ) -> tuple[Planner, Graph]:
        """What `plan` starts from, for planning parts of the model alone."""
        graph, constants = self._graph_of(variant)
        planner = self._planner(providers, excluded, moves)
        return planner, planner.refine(graph, self._input_types, constants)

    def plan_buckets(
        self, plan: Plan, providers: ProviderList
    ) -> Iterator[tuple[PerShape, Plan | None]]:
        """For each per-shape partition of the ordinary plan, its plan for each set of buckets.

        The caller closes them. `None` stands for one whose shapes only a run can give.
        """
        from epkit._planning import bucket_plans  # Few sessions need it.

        steps = [step for step in plan.steps if isinstance(step.action, PerShape)]
        if self.padding is None or not steps:
            return
        read = {plan.slots[slot].name for step in steps for slot in step.inputs}
        graph, constants = self._graph_of(Variant(probes=tuple(read & self._values().keys())))
        planner = self._planner(providers, frozenset(), ())
        for types in bucket_plans.padded_types(self.padding, self._input_types):
            values = {each.name: each for each in planner.refine(graph, types, constants).outputs}
            for step in steps:
                assert isinstance(step.action, PerShape)
                yield step.action, bucket_plans.specialize(plan, step, values)

    def _planner(
        self, providers: ProviderList, excluded: frozenset[str], moves: tuple[Move, ...]
    ) -> Planner:
        for rule in self._rules:
            if rule.pins and rule.provider not in providers.names:
                raise InvalidOption(
                    f"nodes are pinned to {rule.provider!r}, which is not among the session's "
                    f"providers {list(providers.names)}"
                )
        return Planner(
            providers,
            self._model.functions,
            self._compiler,
            self._strict,
            self._max_specializations,
            excluded,
            self._rules,
            moves,
        )

    def _graph_of(self, variant: Variant) -> tuple[Graph, dict[Value, Value]]:
        """The graph with the variant's outputs, and the constants for inputs that it leaves out."""
        model = self._model
        graph = model.graph
        if variant.probes:
            outputs = (*graph.outputs, *self._find(variant.probes))
            graph = dataclasses.replace(graph, outputs=outputs)
        constants = {
            value: model.defaults[value.name]
            for value in graph.inputs
            if value.name in model.defaults and value.name not in variant.overridden
        }
        return graph, constants

    def interface_of(self, plan: Plan) -> Interface:
        """The interface, with the types of the outputs completed by what planning inferred."""
        inferred = tuple(Value("", plan.slots[slot].type) for slot in plan.outputs)
        types = self._model.output_types(dataclasses.replace(self._model.graph, outputs=inferred))
        outputs = list(map(Slot, self._output_names, types))
        return dataclasses.replace(self.interface, outputs=outputs)

    def _values(self) -> dict[str, Value]:
        graph = self._model.graph
        values = {value.name: value for value in graph.inputs}
        for node in graph.nodes:
            values.update((value.name, value) for value in (*node.reads(), *node.writes()))
        return values

    def _find(self, names: tuple[str, ...]) -> list[Value]:
        values = self._values()
        for name in names:
            if name not in values:
                raise InvalidInput(
                    f"the model has no output or inner value {name!r}{suggest(name, values)}; "
                    f"its outputs are {self._output_names}"
                )
        return [values[name] for name in names]


def _with_sizes(
    name: str, declared: ValueType, denotations: Mapping[int, str], constraints: Constraints
) -> ValueType:
    if isinstance(declared, TensorType) and name in constraints.shapes:
        return TensorType(declared.dtype, constraints.shapes[name])
    if not isinstance(declared, TensorType) or declared.shape is None:
        return declared
    shape = [constraints.dimensions.get(d, d) if isinstance(d, str) else d for d in declared.shape]
    for axis, dim in enumerate(shape):
        size = constraints.denotations.get(denotations.get(axis, "").upper())
        if size is None:
            continue
        if isinstance(dim, int) and dim != size:
            raise InvalidOption(
                f"axis {axis} of input {name!r} has the size {dim}, so the override of its "
                f"denotation {denotations[axis]!r} cannot make it {size}"
            )
        shape[axis] = size
    return TensorType(declared.dtype, tuple(shape))
