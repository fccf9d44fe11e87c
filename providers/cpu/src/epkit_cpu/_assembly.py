"""From a routine to a native program, and to the recipe that can build that program again."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from epkit.sdk import Array, DataType, TensorType, Value
from epkit_cpu import _native
from epkit_cpu._kernel import Kernel
from epkit_cpu._recipe import Operand, Recipe, RecipeStep, add_step
from epkit_cpu._steps import Routine, Step


def assemble(routine: Routine, *, nested: bool) -> tuple[_native.Program, Recipe]:
    assembler = _Assembler(routine.inputs)
    for step in routine.steps:
        assembler.add(step)
    return assembler.finish(routine.outputs, nested)


class _Packed(NamedTuple):
    """What a kernel packed, and the types of the constants that it no longer needs."""

    arrays: Sequence[Array]
    stand_ins: dict[Value | None, TensorType]


class _Assembler:
    def __init__(self, inputs: Sequence[Value]) -> None:
        self._program, self._recipe = _native.Program(len(inputs)), Recipe(len(inputs))
        self._slots = {value: slot for slot, value in enumerate(inputs)}
        self._slot_count = len(inputs)
        # A constant that the program keeps is read only once, however many steps use it. The
        # references are weak, so that a weight's original is freed once a kernel has packed it.
        self._kept: weakref.WeakValueDictionary[Value, Array] = weakref.WeakValueDictionary()
        self._shared: dict[object, _Packed] = {}

    def add(self, step: Step[Kernel]) -> None:
        kernel, count = step.kernel, len(step.outputs)
        attributes = kernel.attributes()
        recipe_attributes = dict(attributes)
        for name, body in attributes.items():
            if isinstance(body, Routine):
                attributes[name], recipe_attributes[name] = assemble(body, nested=True)
        packed = self._construct(step, attributes)
        operands = [
            packed.stand_ins.get(value) or self._recipe_operand(value) for value in kernel.inputs
        ]
        self._recipe.steps.append(
            RecipeStep(kernel.name, recipe_attributes, operands, count, step.nodes, packed.arrays)
        )
        for slot, output in enumerate(step.outputs, self._slot_count):
            if output is not None:
                self._slots[output] = slot
        self._slot_count += count

    def finish(self, outputs: Sequence[Value], nested: bool) -> tuple[_native.Program, Recipe]:
        self._program.finish(list(map(self._operand, outputs)), nested)
        self._recipe.outputs = list(map(self._recipe_operand, outputs))
        return self._program, self._recipe

    def _construct(self, step: Step[Kernel], attributes: dict[str, Any]) -> _Packed:
        kernel = step.kernel
        add = functools.partial(add_step, self._program, kernel.name, attributes)
        if shared := self._shared.get(step.packing):
            inputs = [
                _zeros(shared.stand_ins[value])
                if value in shared.stand_ins
                else self._operand(value)
                for value in kernel.inputs
            ]
            add(inputs, len(step.outputs), step.nodes, list(shared.arrays))
            return shared
        inputs = list(map(self._operand, kernel.inputs))
        arrays, replaced = add(inputs, len(step.outputs), step.nodes)
        types = {kernel.inputs[at]: _type_of(np.asarray(inputs[at])) for at in replaced}
        if step.packing is not None:
            self._shared[step.packing] = _Packed(arrays, types)
        return _Packed(arrays, types)

    def _operand(self, value: Value | None) -> int | Array | None:
        if value is None:
            return None
        contents = self._kept.get(value)
        if contents is None:
            contents = value.constant
            if contents is None:
                return self._slots[value]
            self._kept[value] = contents
        return contents

    def _recipe_operand(self, value: Value | None) -> Operand:
        return value if value is None or value.is_constant else self._slots[value]


def _type_of(array: Array) -> TensorType:
    return TensorType(DataType.of(array.dtype), array.shape)


def _zeros(tensor_type: TensorType) -> Array:
    """A kernel reads only the type and shape of these, so their pages are never allocated."""
    return np.zeros(cast(tuple[int, ...], tensor_type.shape), tensor_type.dtype.numpy)
