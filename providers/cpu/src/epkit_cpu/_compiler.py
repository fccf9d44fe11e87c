"""From a graph to a native program: lower, optimise, assemble."""

from __future__ import annotations

import functools

from epkit.sdk import Graph
from epkit_cpu import _native
from epkit_cpu._assembly import assemble
from epkit_cpu._builder import Builder
from epkit_cpu._passes import run_passes
from epkit_cpu._patterns import fusable_patterns, lower_pattern
from epkit_cpu._recipe import Recipe
from epkit_cpu._reduction import Reduction
from epkit_cpu._registry import lower
from epkit_cpu._steps import Routine
from epkit_toolkit import widen_halves


def compile_graph(
    graph: Graph, reduction: Reduction, *, optimize: bool
) -> tuple[_native.Program, Recipe]:
    return assemble(lower_graph(graph, reduction, optimize=optimize), nested=False)


def lower_graph(graph: Graph, reduction: Reduction, *, optimize: bool) -> Routine:
    graph = widen_halves(graph)
    builder = Builder(body=functools.partial(lower_graph, reduction=reduction, optimize=optimize))
    matches = fusable_patterns(graph) if optimize else ()
    match_of = {node: match for match in matches for node in match.nodes}
    for node in graph.nodes:
        match, first = match_of.get(node), len(builder.steps)
        if match is None:
            builder.nodes = (node.name,)
            lower(builder, node)
            reduction.apply(builder, first, [node])
        elif node.output() is match.output:
            builder.nodes = tuple(member.name for member in match.nodes)
            lower_pattern(builder, match)
            reduction.apply(builder, first, match.nodes)
    routine = Routine(graph.inputs + graph.captures, graph.outputs, builder.steps)
    if optimize:
        run_passes(routine)
    return routine
