"""Damages one attribute or one integer input of a node case."""

import math
import random
from typing import NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

_NEAR = [0, 1, -1, 2, -2, 3, -3, 4, 5, -5, 7, 64, 1000, -1000]
_FAR = [2**31 - 1, 2**31, -(2**31), 2**32, 2**32 + 1, 2**40, 2**62, 2**63 - 1, -(2**63)]
_FLOATS = [0.0, -1.0, 1e-40, 3e38, -3e38, 1e9, math.inf, -math.inf, math.nan]
_TEXTS = [b"", b"?", b"none", b"SAME_LOWER", b"VALID", b"...->...", b"(((", b"\xff\0", b"x" * 999]
_SHAPES = [(), (0,), (1,), (2,), (9,), (70,), (1, 1), (2, 0), (2, 3)]
_DAMAGEABLE = {
    AttributeProto.INT,
    AttributeProto.INTS,
    AttributeProto.FLOAT,
    AttributeProto.FLOATS,
    AttributeProto.STRING,
    AttributeProto.STRINGS,
    AttributeProto.TENSOR,
}


class Damaged(NamedTuple):
    model: onnx.ModelProto
    feeds: dict
    description: str


def can_be_damaged(case):
    return bool(_targets(onnx.ModelProto.FromString(case.model), case.examples[0].feeds))


def damage(case, seed):
    """The case with one thing wrong. The same seed gives the same damage."""
    rng = random.Random(seed)
    model = onnx.ModelProto.FromString(case.model)
    feeds = dict(case.examples[0].feeds)
    node, name, kind = rng.choice(_targets(model, feeds))
    if node is None:
        feeds[name] = _damaged_array(rng, feeds[name])
        shown = f"input {name} = {list(feeds[name].shape)} {feeds[name].ravel().tolist()}"
    else:
        shown = f"attribute {name} = {_damage_attribute(rng, node, name, kind, feeds)}"
    presentation = _present_inputs(rng, model, feeds)
    return Damaged(model, feeds, f"{case.name}, {presentation}, {shown:.200}")


def _targets(model, feeds):
    """Integer inputs, and every attribute that a node has or could have."""
    targets = [(None, name, None) for name, feed in feeds.items() if _holds_integers(feed)]
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    for node in model.graph.node:
        attributes = onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain).attributes
        kinds = {name: int(attribute.type) for name, attribute in sorted(attributes.items())}
        targets += [(node, name, kind) for name, kind in kinds.items() if kind in _DAMAGEABLE]
    return targets


def _holds_integers(feed):
    return isinstance(feed, np.ndarray) and feed.dtype.kind in "iu"


def _integer(rng):
    return rng.choice(rng.choice([_NEAR, _FAR]))


def _damaged_array(rng, array):
    if array.size == 0 or rng.random() < 0.25:
        return np.resize(array, rng.choice(_SHAPES))
    damaged = array.copy()
    wild = np.array(_integer(rng) if _holds_integers(array) else rng.choice(_FLOATS))
    with np.errstate(all="ignore"):
        wild = wild.astype(str if array.dtype == object else array.dtype)
    damaged.flat[slice(None) if rng.random() < 0.2 else rng.randrange(array.size)] = wild[()]
    return damaged


def _damaged_list(rng, items, wild):
    roll = rng.random()
    if roll < 0.15:
        return items[: rng.randrange(len(items))] if items else [wild]
    if roll < 0.3 or not items:
        return [*items, rng.choice([*items, wild])]
    if roll < 0.4:
        return [wild] * len(items)
    index = rng.randrange(len(items))
    return [*items[:index], wild, *items[index + 1 :]]


def _damage_attribute(rng, node, name, kind, feeds):
    old = None
    for index, attribute in enumerate(node.attribute):
        if attribute.name == name:
            old = helper.get_attribute_value(attribute)
            del node.attribute[index]
            break
    match kind:
        case AttributeProto.INT:
            new = _integer(rng)
        case AttributeProto.FLOAT:
            new = rng.choice(_FLOATS)
        case AttributeProto.STRING:
            new = rng.choice(_TEXTS)
        case AttributeProto.INTS:
            new = _damaged_list(rng, old or _plausible_integers(name, feeds), _integer(rng))
        case AttributeProto.FLOATS:
            new = _damaged_list(rng, old or [], rng.choice(_FLOATS))
        case AttributeProto.STRINGS:
            new = _damaged_list(rng, old or [], rng.choice(_TEXTS))
        case AttributeProto.TENSOR:
            new = _damaged_array(rng, numpy_helper.to_array(old) if old else np.zeros(1, "f"))
    stored = numpy_helper.from_array(new) if kind == AttributeProto.TENSOR else new
    node.attribute.append(helper.make_attribute(name, stored, attr_type=kind))
    return " ".join(repr(new).split())


def _plausible_integers(name, feeds):
    """A list of the right length for a window, so that a check of lengths does not catch all."""
    spatial_axes = max(getattr(next(iter(feeds.values()), None), "ndim", 0) - 2, 1)
    return [0] * 2 * spatial_axes if name == "pads" else [1] * spatial_axes


def _present_inputs(rng, model, feeds):
    """Vary how much is known ahead of the run: each way leads through other code."""
    presentation = rng.choice(["static", "dynamic", "constant"])
    graph = model.graph
    for info in graph.output:
        if info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")
    for index, info in reversed(list(enumerate(graph.input))):
        if not info.type.HasField("tensor_type"):
            continue
        feed = feeds[info.name]
        if presentation == "constant" and (index > 0 or len(graph.input) == 1):
            graph.initializer.append(numpy_helper.from_array(feeds.pop(info.name), info.name))
            del graph.input[index]
        else:
            shape = None if presentation == "dynamic" else feed.shape
            info.type.CopyFrom(
                helper.make_tensor_type_proto(info.type.tensor_type.elem_type, shape)
            )
    return presentation
