"""From a graph to a native program: lower, optimise, assemble."""

from __future__ import annotations

import functools
import weakref

import numpy as np

from epkit.sdk import Array, DataType, Graph, TensorType, Value
from epkit_cpu import _native
from epkit_cpu._builder import Builder
from epkit_cpu._passes import run_passes
from epkit_cpu._patterns import fusable_patterns, lower_pattern
from epkit_cpu._recipe import Operand, Recipe, RecipeStep, add_step
from epkit_cpu._registry import lower
from epkit_cpu._steps import Routine
from epkit_toolkit import widen_halves


def compile_graph(graph: Graph, *, optimize: bool) -> tuple[_native.Program, Recipe]:
    return _assemble(lower_graph(graph, optimize=optimize), nested=False)


def lower_graph(graph: Graph, *, optimize: bool) -> Routine:
    graph = widen_halves(graph)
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


def _assemble(routine: Routine, *, nested: bool) -> tuple[_native.Program, Recipe]:
    program, recipe = _native.Program(len(routine.inputs)), Recipe(len(routine.inputs))
    slots = {value: slot for slot, value in enumerate(routine.inputs)}
    slot_count = len(routine.inputs)
    # A constant that the program keeps is read only once, however many steps use it. The references
    # are weak, so that the original of a weight is freed as soon as a kernel has packed it.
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

    def recipe_operand(value: Value | None) -> Operand:
        return value if value is None or value.is_constant else slots[value]

    for step in routine.steps:
        kernel, count = step.kernel, len(step.outputs)
        attributes = kernel.attributes()
        recipe_attributes = dict(attributes)
        for name, body in attributes.items():
            if isinstance(body, Routine):
                attributes[name], recipe_attributes[name] = _assemble(body, nested=True)
        inputs = list(map(operand, kernel.inputs))
        packed, replaced = add_step(program, kernel.name, attributes, inputs, count, step.nodes)
        operands = list(map(recipe_operand, kernel.inputs))
        for position in replaced:
            weights = np.asarray(inputs[position])
            operands[position] = TensorType(DataType.of(weights.dtype), weights.shape)
        recipe.steps.append(
            RecipeStep(kernel.name, recipe_attributes, operands, count, step.nodes, packed)
        )
        for slot, output in enumerate(step.outputs, slot_count):
            if output is not None:
                slots[output] = slot
        slot_count += len(step.outputs)
    program.finish([operand(value) for value in routine.outputs], nested)
    recipe.outputs = list(map(recipe_operand, routine.outputs))
    return program, recipe
