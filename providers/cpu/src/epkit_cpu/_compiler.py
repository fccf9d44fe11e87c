"""From a graph to a native program: lower, optimise, assemble."""

from __future__ import annotations

import functools
import weakref

from epkit.sdk import Array, Graph, Value
from epkit_cpu import _native
from epkit_cpu._builder import Builder
from epkit_cpu._passes import run_passes
from epkit_cpu._patterns import fusable_patterns, lower_pattern
from epkit_cpu._registry import lower
from epkit_cpu._steps import Routine


def compile_graph(graph: Graph, *, optimize: bool) -> _native.Program:
    return _assemble(lower_graph(graph, optimize=optimize), nested=False)


def lower_graph(graph: Graph, *, optimize: bool) -> Routine:
    builder = Builder(body=functools.partial(lower_graph, optimize=optimize))
    matches = fusable_patterns(graph) if optimize else ()
    match_of = {node: match for match in matches for node in match.nodes}
    for node in graph.nodes:
        match = match_of.get(node)
        if match is None:
            builder.nodes = (node.name,)
            lower(builder, node)
        elif node.output() is match.output:
            builder.nodes = tuple(member.name for member in match.nodes)
            lower_pattern(builder, match)
    routine = Routine(graph.inputs + graph.captures, graph.outputs, builder.steps)
    if optimize:
        run_passes(routine)
    return routine


def _assemble(routine: Routine, *, nested: bool) -> _native.Program:
    program = _native.Program(len(routine.inputs))
    slots = {value: slot for slot, value in enumerate(routine.inputs)}
    slot_count = len(routine.inputs)
    # A weight that the program keeps is read once. One that a kernel packs is freed at once.
    kept: weakref.WeakValueDictionary[Value, Array] = weakref.WeakValueDictionary()

    def operand(value: Value | None) -> int | Array | None:
        if value is None:
            return None
        contents = kept.get(value)
        if contents is None:
            contents = value.constant
            if contents is None:
                return slots[value]
            kept[value] = contents
        return contents

    for step in routine.steps:
        attributes = {
            name: _assemble(value, nested=True) if isinstance(value, Routine) else value
            for name, value in step.attributes.items()
        }
        program.add(
            step.kernel,
            attributes,
            [operand(value) for value in step.inputs],
            len(step.outputs),
            step.nodes[0].encode(errors="backslashreplace"),
            (step.kernel, step.nodes),
        )
        for slot, output in enumerate(step.outputs, slot_count):
            if output is not None:
                slots[output] = slot
        slot_count += len(step.outputs)
    program.finish([operand(value) for value in routine.outputs], nested)
    return program
