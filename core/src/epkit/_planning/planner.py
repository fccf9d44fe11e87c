"""From a graph to a plan: infer and fold, ask the providers, cut into partitions, compile.

Importing this module imports onnx.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from epkit._events import core_logger
from epkit._planning import folding, reporting
from epkit._planning.assembly import assemble
from epkit._planning.assignment import Assigner
from epkit._planning.backends import with_backends
from epkit._planning.compilation import Compiled, Compiler
from epkit._planning.interface import NodeRule
from epkit._planning.node_rules import NodeRules
from epkit._planning.obstacles import unsupported
from epkit._planning.partitioning import AssignedPartition, Partitioning, partition_graph
from epkit._planning.placement import Fallback, Move, describe_fallbacks
from epkit._planning.plan import PerShape, Plan, RecentPlans
from epkit._planning.rewriting import hold_constants
from epkit._plugins.provider import Provider
from epkit._plugins.provider_list import ProviderList
from epkit.errors import CompileError, FallbackError, InvalidInput, InvalidModel, ProviderError
from epkit.sdk import Array, Graph, Node, Value, ValueType
from epkit_graph.infer.functions import expand, in_place_of
from epkit_graph.infer.refine import refine
from epkit_graph.load.building import Functions
from epkit_graph.ops import microsoft
from epkit_graph.ops.schemas import find_operator
from epkit_graph.support.frozen import frozen
from epkit_graph.support.interruptions import reraise_interruption
from epkit_graph.support.sharing import one_copy_of

MAX_SPECIALIZATION_DEPTH = 16
"""How often in a row the shapes within one partition may depend on what it has computed."""

_NOTHING: Mapping[Any, Any] = MappingProxyType({})


@frozen()
class Planner:
    """Makes plans of one model for one list of providers. Call it with that list's lock held.

    Attributes:
        excluded: Providers to do without.
        strict: Raise `FallbackError`, rather than make a plan that has fallbacks.
        rules: The user's pins and exclusions, resolved.
        moves: Nodes to keep off the provider that would have them by the list's order.
        specializing: The partition whose specialisations this planner makes, if any.
    """

    providers: ProviderList
    functions: Functions
    compiler: Compiler
    strict: bool
    max_specializations: int
    excluded: frozenset[str] = frozenset()
    rules: tuple[NodeRule, ...] = ()
    moves: tuple[Move, ...] = ()
    specializing: str = ""

    def plan(
        self,
        graph: Graph,
        input_types: Mapping[Value, ValueType] = _NOTHING,
        constants: Mapping[Value, Value] = _NOTHING,
    ) -> Plan:
        """A plan that takes the graph's inputs, less those in `constants`.

        A `DeviceError` is the caller's to handle, as it is during a run.
        """
        graph, assigner = self.refine(graph, input_types, constants), self.new_assigner()
        failures: list[Fallback] = []
        ready: dict[Hashable, Compiled | PerShape] = {}
        try:
            while True:
                partitioning = self.partition(graph, assigner)
                if any(partitioning.unassigned()):
                    raise unsupported(partitioning, self.providers, self._is_known)
                fallbacks = self._fallbacks(partitioning, failures)
                actions = self._prepare_all(partitioning, ready, assigner, failures)
                if actions is not None:
                    break
            placement = reporting.describe(partitioning, actions, self.providers.names, fallbacks)
            placement = with_backends(placement, actions.values())
            if placement.fallbacks and self.strict:
                raise FallbackError(describe_fallbacks(placement.fallbacks))
            plan = replace(assemble(partitioning, actions), placement=placement)
            for assigned in actions:
                del ready[_identity(assigned)]
            return plan
        finally:
            for unused in ready.values():
                unused.close()

    def refine(
        self, graph: Graph, input_types: Mapping[Value, ValueType], constants: Mapping[Value, Value]
    ) -> Graph:
        """The graph as providers first see it."""
        with self.compiler.diagnostics.phase("refine"):
            return refine(
                graph,
                input_types=input_types,
                constants=constants,
                evaluate=self._evaluate,
                infer=self._infer,
                functions=self.functions,
            )

    def new_assigner(self, kind: type[Assigner] = Assigner) -> Assigner:
        pinned = {rule.provider for rule in self.rules if rule.pins} - self.excluded
        rules = NodeRules(self.rules, self.moves, set(filter(self.providers.get, pinned)))
        return kind(lambda: self.providers.usable(self.excluded), self._expand, rules)

    def partition(self, graph: Graph, assigner: Assigner) -> Partitioning:
        """Share out a refined graph, without compiling. Some nodes may be left unassigned."""
        with self.compiler.diagnostics.phase("placement"):
            partitioning = partition_graph(graph, assigner, self._scope)
            while self._apply_vetoes(partitioning, assigner):
                partitioning = partition_graph(graph, assigner, self._scope)
        return partitioning

    def _apply_vetoes(self, partitioning: Partitioning, assigner: Assigner) -> bool:
        """Ban what the first provider with a veto gives up. The later ones' partitions change."""
        for provider in self.providers.opened():
            if not provider.plugin.has("epkit_veto"):
                continue
            own = (
                each.partition for each in partitioning.partitions() if each.provider is provider
            )
            vetoes = [(partition, why) for partition in own if (why := provider.veto(partition))]
            for partition, why in vetoes:
                assigner.ban(provider, partition.nodes, f"it vetoed the partition: {why}")
            if vetoes:
                return True
        return False

    @property
    def _scope(self) -> str:
        return self.specializing and self.specializing.rpartition("#")[2] + "."

    def _evaluate(self, node: Node, graph: Graph) -> Sequence[Array] | None:
        # Shapes follow from folded values, so a specialisation folds whatever the settings say.
        if self.specializing:
            arrays = folding.evaluate(self.providers, node, graph)
            return arrays and list(map(one_copy_of, arrays))  # Providers may keep them.
        folds = self.providers.settings.optimize
        return folding.evaluate(self.providers, node, graph) if folds else None

    def _infer(self, node: Node) -> Sequence[ValueType | None] | None:
        answers = (provider.infer(node) for provider in self.providers.usable())
        return next((answer for answer in answers if answer is not None), None)

    def _is_known(self, node: Node) -> bool:
        """Whether epkit has a schema for the node's operator, or some provider defines it."""
        schema = find_operator(node.domain, node.op_type, node.version) or microsoft.schema_of(node)
        return schema is not None or self._infer(node) is not None

    def _expand(self, author: Provider | None, node: Node, graph: Graph) -> Graph | None:
        evaluate, infer = self._evaluate, self._infer
        if author is None:
            return expand(node, graph.opsets, self.functions, evaluate=evaluate, infer=infer)
        # The model's own function means what its body says, whatever its name.
        if (node.domain, node.op_type) in self.functions or not (body := author.decompose(node)):
            return None
        try:
            return in_place_of(node, body, self.functions, evaluate=evaluate, infer=infer)
        except InvalidModel as error:
            cause = f"its decomposition of {node.op} is not valid: {error}"
            raise ProviderError(cause, node=node.name, provider=author.name) from error

    def _fallbacks(self, partitioning: Partitioning, failures: list[Fallback]) -> list[Fallback]:
        listed = [name for name in self.providers.requests if name not in self.excluded]
        if self.specializing:  # The later providers were judged on the whole model.
            listed = [name for name in listed if name == self.specializing.rpartition("#")[0]]
        if self.moves:  # These, and those after them, may well be left with nothing.
            sources = {move.source for move in self.moves}
            listed = list(itertools.takewhile(lambda name: name not in sources, listed))
        explained = {failure.provider for failure in failures}
        should_work = [name for name in listed if name not in explained]
        found = reporting.find_fallbacks(partitioning, self.providers, should_work)
        if found and self.strict:
            raise FallbackError(describe_fallbacks(found))
        return [*dict.fromkeys(failures), *found]

    def _prepare_all(
        self,
        partitioning: Partitioning,
        ready: dict[Hashable, Compiled | PerShape],
        assigner: Assigner,
        failures: list[Fallback],
    ) -> dict[AssignedPartition, Compiled | PerShape] | None:
        """An action for each partition, or `None` if nodes were banned and must be placed again."""
        partitions = list(partitioning.partitions())
        for provider in self.providers.opened():
            known_failures = len(failures)
            for assigned in partitions:
                if assigned.provider is not provider or _identity(assigned) in ready:
                    continue
                try:
                    ready[_identity(assigned)] = self._prepare(assigned)
                except CompileError as error:
                    reraise_interruption()
                    failures.append(_compile_failure(assigned, error))
                    if self.strict:
                        raise FallbackError(str(failures[-1]), node=error.node) from error
                    assigner.ban(
                        provider, assigned.partition.nodes, f"compile failed: {error.cause}"
                    )
            if len(failures) > known_failures:  # The later providers' partitions will change.
                return None
        return {assigned: ready[_identity(assigned)] for assigned in partitions}

    def _prepare(self, assigned: AssignedPartition) -> Compiled | PerShape:
        provider, partition = assigned.provider, assigned.partition
        if not assigned.per_shape:
            return self.compiler.compile(provider, partition, bool(self.specializing))
        if self._scope.count(".") >= MAX_SPECIALIZATION_DEPTH:
            raise CompileError(
                f"shapes depend on computed values over {MAX_SPECIALIZATION_DEPTH} times in a row"
            )
        earlier = self.providers.names[: self.providers.names.index(provider.name)]
        excluded = self.excluded.union(earlier)
        planner = replace(self, excluded=excluded, moves=(), specializing=partition.name)
        wanted = {value for claim in partition.claims for value in claim.constants}
        return PerShape(
            partition.name,
            tuple(position for position, value in enumerate(partition.inputs) if value in wanted),
            functools.partial(planner._specialize, hold_constants(partition)),
            RecentPlans(self.max_specializations, self.providers.lock),
        )

    def _specialize(
        self, graph: Graph, types: Mapping[int, ValueType], contents: Mapping[int, Array]
    ) -> Plan:
        inputs = graph.inputs
        shapes = {inputs[i].name: getattr(each, "shape", None) for i, each in types.items()}
        core_logger.debug("specialising %s for %s", graph.name, shapes)
        try:
            with self.compiler.diagnostics.phase("specialize", partition=graph.name):
                return self.plan(
                    graph,
                    {inputs[i]: each for i, each in types.items() if i not in contents},
                    {inputs[i]: Value.of(inputs[i].name, array) for i, array in contents.items()},
                )
        except InvalidModel as error:  # The model is valid, so these inputs are at fault.
            cause = f"{error.cause} (for input shapes {shapes})"
            raise InvalidInput(cause, node=error.node, provider=error.provider) from error


def _identity(assigned: AssignedPartition) -> Hashable:
    """What stays equal when a new partitioning has the same partition again."""
    return assigned.provider, assigned.partition.nodes, assigned.partition.outputs


def _compile_failure(assigned: AssignedPartition, error: CompileError) -> Fallback:
    where = "what it claimed" if error.node is None else f"node {error.node!r}"
    return Fallback(
        "compile",
        assigned.provider.name,
        f"could not compile {where}: {error.cause}",
        "remove that cause, tell the provider's authors, or take it off the list",
    )
