"""Cases made from templates, with `onnx.reference` giving the answers."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx

from epkit.sdk import Array
from epkit_tools.conformance._case import Case, Contents, Example, Suite
from epkit_tools.conformance._templates import MODELS, OPERATORS, Template

OPSET = 21

_Sizes = Mapping[str, int]


@functools.cache
def generated_cases() -> tuple[Case, ...]:
    cases: list[Case] = []
    for template in OPERATORS:
        operator = re.findall(r"\by = (\w+)", template.nodes)[0]
        cases += _cases_of(template, "shapes", operator)
    for template in MODELS:
        cases += _cases_of(template, "model", "")
    return tuple(cases)


def _cases_of(template: Template, suite: Suite, operator: str) -> Iterator[Case]:
    """A case for each set of sizes, then cases in which one session meets several of them."""
    dimensions = sorted(set(re.findall("[a-z]", " ".join(template.inputs.values()))))
    every = [dict(zip(dimensions, sizes, strict=True)) for sizes in template.sizes]
    filled = [sizes for sizes in every if all(sizes.values())]

    def case(name: str, suite: Suite, declared: _Sizes, fed: Sequence[_Sizes]) -> Case:
        return Case(name, suite, operator, functools.partial(_build, template, declared, fed))

    for sizes in every:
        label = "_".join(f"{dimension}{size}" for dimension, size in sizes.items())
        if sizes in filled:
            yield case(f"{suite}_{template.name}_{label}", suite, sizes, [sizes, sizes])
        else:
            yield case(f"empty_{template.name}_{label}", "contract", sizes, [sizes])
    # Returning to earlier sizes catches stale state that the other sizes left in the provider.
    yield case(f"{suite}_{template.name}_dynamic", suite, {}, [*filled, filled[0], filled[-1]])
    if filled != every:
        yield case(f"empty_{template.name}_dynamic", "contract", {}, every[::-1])


def _build(template: Template, declared: _Sizes, fed: Sequence[_Sizes]) -> Contents:
    from onnx.reference import ReferenceEvaluator

    rng = np.random.default_rng(0)
    model = _model_of(template, declared, rng)
    evaluator = ReferenceEvaluator(model)
    names = [value.name for value in model.graph.output]
    examples = []
    for sizes in fed:
        feeds = {
            name: _random(rng, [int(dim) for dim in _dimensions(shape, sizes)], template.positive)
            for name, shape in template.inputs.items()
        }
        outputs = map(np.asarray, evaluator.run(None, feeds))
        examples.append(Example(feeds, dict(zip(names, outputs, strict=True))))
    return Contents(model.SerializeToString(), examples)


def _model_of(template: Template, sizes: _Sizes, rng: np.random.Generator) -> onnx.ModelProto:
    inputs = []
    for name, shape in template.inputs.items():
        dimensions = f"[{', '.join(_dimensions(shape, sizes))}]" if shape else ""
        inputs.append(f"float{dimensions} {name}")
    outputs = re.findall(r"\b(y\d?) =", template.nodes)
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {OPSET}]>\n'
        f"{template.name} ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {template.nodes} }}"
    )
    for name, weight_shape in template.weights.items():
        weight = _random(rng, weight_shape, template.positive)
        # This keeps sums near 1, the size that the tolerances are meant for.
        weight /= math.sqrt(weight.size / weight_shape[0])
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)


def _dimensions(shape: str, sizes: _Sizes) -> list[str]:
    return [str(sizes.get(dim, dim)) for dim in shape.replace(",", " ").split()]


def _random(rng: np.random.Generator, shape: Sequence[int], positive: bool) -> Array:
    """Values that every float type holds exactly, so rounding cannot flip a Floor or a Less."""
    low, high = (16, 128) if positive else (-128, 128)
    return np.asarray(rng.integers(low, high, shape) / 64, np.float32)
