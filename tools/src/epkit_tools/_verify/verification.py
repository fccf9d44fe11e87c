"""The course of a verification: the whole model on both sides, and then each piece of it."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import epkit
from epkit.sdk import Graph, Node
from epkit_tools import _terminal
from epkit_tools._arguments import open_session, parse_providers
from epkit_tools._errors import UsageError
from epkit_tools._verify import rounding
from epkit_tools._verify.default_side import default_side
from epkit_tools._verify.differences import Difference
from epkit_tools._verify.judge import Judge, Placed
from epkit_tools._verify.pieces import Cutter, Piece, batches_of, is_random, narrowed
from epkit_tools._verify.report import Crash, Divergence, Place, Report
from epkit_tools._verify.sessions import Outcome, Values, observe, own_name
from epkit_tools._verify.source import read_source, with_bodies
from epkit_tools._verify.tested import Died, Tested
from epkit_tools._verify.trusted import Trusted

_LARGEST_KERNEL = 64
"""A kernel of more nodes is a provider timing its whole partition, and no fusion."""

_SAME = "the same provider ran it on both sides"
_FOLDED = "it was folded into a constant"
_RANDOM = "it is random"
_NOT_TAKEN = "its provider does not take it apart from the model"


@dataclass(frozen=True)
class Request:
    """What the user asked for. `providers` and `trusted` are as the flags give them."""

    model: Path
    providers: Sequence[str]
    trusted: Sequence[str]
    gather_feeds: Callable[[epkit.InferenceSession], Values]
    tolerance: float | None
    timeout: float
    options: epkit.SessionOptions = dataclasses.field(default_factory=epkit.SessionOptions)


def verify(request: Request) -> Report:
    with contextlib.ExitStack() as stack:
        # On Windows, a killed worker may hold its files for a moment longer.
        scratch = tempfile.TemporaryDirectory(prefix="epkit-verify-", ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(scratch))
        tested = Tested(request.providers, folder, request.timeout)
        stack.callback(tested.close)
        death = None
        try:
            with _terminal.progress(f"Loading {request.model.name}"):
                tested.load(request.model, request.options)
        except Died as died:
            if died.stage == "starting":
                return Report(tested.first, crash=Crash(died.stage, died.cause))
            death = died

        trusted = request.trusted or stack.enter_context(default_side(tested.first))
        with open_session(request.model, trusted, optimize=False) as session:
            feeds = request.gather_feeds(session)
            with _terminal.progress("Running the trusted side"):
                expected = observe(session, feeds)
        # Folding runs kernels in this process, which is safe once the child has done the same.
        source = stack.enter_context(read_source(request.model, feeds, folder, fold=not death))
        cutter = Cutter(source.graph)
        values = Trusted(source, cutter, parse_providers(trusted) or [], feeds)
        judge = Judge(source, cutter, tested, values, (), request.tolerance)
        verification = _Verification(judge, expected)
        try:
            if death:
                raise death
            verification.compare(feeds)
        except Died as died:
            verification.locate(died)
        return verification.report


class _Verification:
    """Fills in the report. `expected` is the trusted side's run of the whole model."""

    def __init__(self, judge: Judge, expected: Outcome) -> None:
        self._judge = judge
        self._graph = judge.source.graph
        self._expected = expected
        self._placed: Placed | None = None
        self._groups: list[Sequence[str]] = []
        self._compared: dict[Node, str] = {}
        self._obstacles: dict[Node, str] = {}
        self._wrong: dict[Piece, Difference] = {}
        self.report = Report(judge.tested.first, trusted=expected.served)
        if placement := judge.tested.placement:
            self._note(placement.nodes, tuple(placement.counts))

    def compare(self, feeds: Values) -> None:
        tested, report = self._judge.tested, self.report
        with _terminal.progress("Running the tested side"):
            actual = tested.run(feeds)
            if tested.first not in actual.served:
                who = tested.first or "each provider"
                raise UsageError(f"{who} ran no node, so nothing is verified")
            report.providers = actual.served
            placed = self._note(actual.nodes, actual.served)
            self._groups += (each for each in tested.kernels(feeds) if len(each) <= _LARGEST_KERNEL)
            tested.unload()
        folded = (node for node in self._graph.nodes if node.name in actual.folded)
        constants = {value.name for node in folded for value in node.writes()}
        self._judge = judge = dataclasses.replace(self._judge, constants=constants)

        nodes = self._select(actual, placed)
        self._compare_outputs(actual, placed, nodes)
        try:
            judge.trusted.compute_all()
        except epkit.Error as error:
            self._skip(f"the model cannot be run in pieces: {error}", nodes)
            return
        self._compare_nodes(nodes, placed)
        with _terminal.progress("Looking closer"):
            self._allow_for_rounding()
            self._narrow_first()

    def locate(self, death: Died) -> None:
        """Report a crash, with the fewest nodes that cause one."""
        judge, place = self._judge, None
        with contextlib.suppress(epkit.Error), _terminal.progress("Looking for the crash"):
            if culprit := self._fatal_piece():
                place = self._place(narrowed(culprit, judge.dies_on))
        self.report.crash = Crash(death.stage, death.cause, place)

    def _note(self, parts: Sequence[epkit.PlacedNode], served: Sequence[str]) -> Placed:
        """Remember where the tested side has put the nodes, and which it claimed together."""
        claims: dict[tuple[str | None, str], list[str]] = {}
        for part in parts:
            if part.group is not None:
                claims.setdefault((part.partition, part.group), []).append(own_name(part))
        self._groups += claims.values()
        self._placed = Placed(parts, served)
        return self._placed

    def _select(self, actual: Outcome, placed: Placed) -> list[Node]:
        """The nodes that are worth comparing. The report gets the others."""
        expected, theirs = self._expected, Placed(self._expected.nodes, self._expected.served)
        present = {node.name for node in with_bodies(self._graph.nodes)}
        known = dict.fromkeys(own_name(part) for part in expected.nodes if part.parent is None)
        if folded := [name for name in known if name not in present]:
            self.report.not_compared[_FOLDED] = folded
        selected = []
        for node in self._graph.nodes:
            computers = actual.computers(placed.parts(node))
            if node.name in actual.folded:
                self._skip(_FOLDED, [node])
            elif is_random(node):
                self._skip(_RANDOM, [node])
            elif computers and computers == expected.computers(theirs.parts(node)):
                self._skip(_SAME, [node])
            else:
                selected.append(node)
        return selected

    def _compare_outputs(self, actual: Outcome, placed: Placed, nodes: Sequence[Node]) -> None:
        graph, report = self._graph, self.report
        expected = self._expected.outputs
        report.outputs = self._judge.differences(graph.nodes, actual.outputs, expected, placed)
        random = _downstream(graph, filter(is_random, graph.nodes))
        differing = _downstream(graph, nodes)
        own = _downstream(graph, (n for n in nodes if report.tested in placed.providers(n)))
        for output in report.outputs:
            if output.value in random:
                report.outputs_not_compared[output.value] = _RANDOM
            elif output.value not in differing and output.agrees:
                report.outputs_not_compared[output.value] = "both sides compute it the same way"
            elif output.value in own:
                report.verified = True

    def _compare_nodes(self, nodes: Sequence[Node], placed: Placed) -> None:
        report, cutter = self.report, self._judge.cutter
        self._compare_pieces(self._cut(nodes), placed)
        # A provider may take a node only beside others, or veto a partition that is too small.
        partitions: dict[str | None, list[Node]] = {}
        for node in nodes:
            if not any(node.bodies()) and (parts := placed.parts(node)):
                partitions.setdefault(parts[0].partition, []).append(node)
        unsettled = set(nodes) - self._compared.keys() - self._obstacles.keys()
        again = (each for each in partitions.values() if unsettled.intersection(each))
        self._compare_pieces([cutter.completed(each) for each in again], placed)

        for node in nodes:
            if node in self._compared:
                report.compared.setdefault(self._compared[node], []).append(node.name)
            else:
                self._skip(self._obstacles.get(node, _NOT_TAKEN), [node])
        report.verified |= report.tested in report.compared
        in_order = sorted(self._wrong, key=cutter.end_of)
        report.divergences = [Divergence(self._place(p), self._wrong[p]) for p in in_order]

    def _compare_pieces(self, pieces: Sequence[Piece], usual: Placed) -> None:
        pending = batches_of(pieces)
        with _terminal.progress("Comparing nodes", len(pieces)) as advance:
            for batch in pending:
                try:
                    outcome = self._judge.run(batch)
                except epkit.Error as error:
                    if len(batch) > 1:
                        pending += ([piece] for piece in batch)
                    else:
                        self._obstacles |= dict.fromkeys(batch[0], f"it fails on its own: {error}")
                    continue
                here = Placed(outcome.nodes, outcome.served)
                for piece in batch:
                    if found := self._judge.error_of(piece, outcome.outputs, here):
                        self._wrong[piece] = found
                    for node in piece:
                        providers = here.providers(node)
                        if providers and usual.providers(node)[:1] in ((), providers[:1]):
                            self._compared[node] = providers[0]
                        elif not here.parts(node):
                            self._obstacles[node] = _FOLDED
                advance(len(batch))

    def _allow_for_rounding(self) -> None:
        report = self.report
        wrong = self._judge.with_rounding(self._graph.nodes, report.wrong_outputs)
        revised = {output.value: output for output in wrong}
        report.outputs = [revised.get(output.value, output) for output in report.outputs]

    def _narrow_first(self) -> None:
        """Pin down the first divergence. If only the outputs are wrong, search the whole model."""
        report = self.report
        if report.divergences:
            names = set(report.divergences[0].place.nodes)
            suspects = tuple(node for node in self._graph.nodes if node.name in names)
        elif report.wrong_outputs:
            suspects = self._graph.nodes
        else:
            return
        if fault := self._judge.smallest_wrong(suspects):
            piece, error, ill_conditioned = fault
            fused = len(piece) > 1 and not ill_conditioned
            report.divergences[:1] = [Divergence(self._place(piece), error, fused, ill_conditioned)]

    def _fatal_piece(self) -> Piece | None:
        judge, nodes = self._judge, self._graph.nodes
        if judge.dies_on():  # Even with no node at all.
            return None
        judge.trusted.compute_all()
        for batch in batches_of(self._cut(nodes)):
            # One by one rather than by halves, since each hang costs the whole timeout.
            suspects = batch if len(batch) == 1 or judge.dies_on(*batch) else []
            if found := next(filter(judge.dies_on, suspects), None):
                return found
        return nodes if judge.dies_on(nodes) else None

    def _cut(self, nodes: Iterable[Node]) -> list[Piece]:
        by_name = {node.name: node for node in self._graph.nodes}
        groups = ([by_name[name] for name in group if name in by_name] for group in self._groups)
        owners = {node: self._placed and self._placed.providers(node) for node in nodes}
        return self._judge.cutter.cut(owners, groups)

    def _place(self, piece: Piece) -> Place:
        """Named after its last node, or the last operator that quantization only surrounds."""
        operators = [node for node in piece if not rounding.is_conversion(node)]
        node = (operators or piece)[-1]
        parts = [part for part in self._placed.parts(node) if part.provider] if self._placed else []
        provider = parts[0].provider if parts else self.report.tested
        partition = parts[0].partition if parts else None
        return Place(
            node.name, node.op, provider or "core", partition, tuple(n.name for n in piece)
        )

    def _skip(self, reason: str, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.report.not_compared.setdefault(reason, []).append(node.name)


def _downstream(graph: Graph, sources: Iterable[Node]) -> set[str]:
    """The names of the values that depend on any of the nodes."""
    reached = {value for node in sources for value in node.writes()}
    for node in graph.nodes:
        if not reached.isdisjoint(node.reads()):
            reached.update(node.writes())
    return {value.name for value in reached}
