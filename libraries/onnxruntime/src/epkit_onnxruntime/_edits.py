"""The weights and the seed that onnxruntime's programs give beside a model, written into it.

The result is an ordinary model. So every provider sees the change, and so do the cache's keys,
compiled files and `optimized_model_filepath`.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from epkit._artifacts.embedded import EmbeddedFiles
from epkit._artifacts.model_file import MAX_MESSAGE_BYTES, ModelFile
from epkit._events import core_logger
from epkit.errors import InvalidModel, InvalidOption
from epkit.sdk import Array, DataType
from epkit_graph.load import wire
from epkit_graph.load.storage import ExternalFiles, MemoryStorage
from epkit_platform import absolute

_RANDOM = (
    *("Bernoulli", "Multinomial"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
)
_SEEDS = 1 << 24
"""Most seed attributes are floats, which hold this many whole numbers."""
_INLINE_BYTES = MAX_MESSAGE_BYTES - (1 << 28)
"""Weights go into the model up to this size, and then into files of external data in memory."""
_SMALL_BYTES = 1024


def edited(
    file: ModelFile,
    *,
    initializers: Mapping[str, Array],
    external_initializers: Mapping[str, Array],
    data_files: Mapping[str, bytes],
    data_folder: str | None,
    seed: int | None,
) -> ModelFile:
    """Close the result in place of `file`. Its storage is `file`'s if the model needs no change."""
    external = file.external
    if not isinstance(external, EmbeddedFiles):  # A compiled file has all of its data.
        external = ExternalFiles(file.path, data_folder and absolute(data_folder))
        external.opened.update({name: MemoryStorage(data) for name, data in data_files.items()})
    unchanged = ModelFile(file.storage, external, file.path)
    try:
        outline = onnx.ModelProto.FromString(wire.skeleton(file.storage))
    except (DecodeError, InvalidModel):
        return unchanged  # Loading it says best what is wrong.
    needs_seeds = seed is not None and _any_unseeded([outline.graph, *outline.functions])
    if not (initializers or external_initializers or needs_seeds):
        return unchanged

    if file.storage.size > MAX_MESSAGE_BYTES:
        raise InvalidModel("to get other weights or a seed, a model's own file must be under 2 GiB")
    original = file.storage.read(0, file.storage.size).tobytes()
    model = onnx.ModelProto.FromString(original)
    replacements = _replacements(model.graph, initializers, external_initializers)
    _replace(replacements, external, room=_INLINE_BYTES - len(original))
    if seed is not None and needs_seeds:
        model = _seeded(model, seed)
    if (contents := model.SerializeToString()) == original:
        return unchanged
    file.storage.close()
    return ModelFile(MemoryStorage(contents), external, file.path)


def _replacements(
    graph: onnx.GraphProto, initializers: Mapping[str, Array], external: Mapping[str, Array]
) -> list[tuple[str, onnx.TensorProto, Array]]:
    """As in onnxruntime, `initializers` may serve several models, and spares their subgraphs."""
    own = dict(_weights(graph))
    if absent := sorted(initializers.keys() - own.keys()):
        core_logger.warning(
            "add_initializer: this model has no initializer of the names %s", absent
        )
    nested = [pair for body in _bodies(graph.node) for pair in _weights(body)]
    if absent := sorted(external.keys() - own.keys() - dict(nested).keys()):
        raise InvalidOption(
            f"add_external_initializers: the model has no initializer {absent[0]!r}"
        )
    return [
        (name, tensor, arrays[name])
        for weights, arrays in ((own.items(), {**external, **initializers}), (nested, external))
        for name, tensor in weights
        if name in arrays
    ]


def _replace(
    replacements: Iterable[tuple[str, onnx.TensorProto, Array]], files: ExternalFiles, room: int
) -> None:
    for index, (name, tensor, array) in enumerate(replacements):
        dtype = DataType.of(array.dtype)
        if (tensor.data_type, tuple(tensor.dims)) != (dtype, array.shape):
            kind = onnx.helper.tensor_dtype_to_string(tensor.data_type).rpartition(".")[2].lower()
            raise InvalidOption(
                f"the initializer {name!r} is {kind}{list(tensor.dims)}, and cannot be replaced "
                f"by {dtype}{list(array.shape)}"
            )
        room += len(tensor.raw_data)
        new = onnx.numpy_helper.from_array(array, tensor.name)
        if len(data := new.raw_data) <= max(room, _SMALL_BYTES):
            room -= len(data)
        else:
            location = f"replaced-initializer-{index}"
            files.opened[location] = MemoryStorage(data)
            onnx.external_data_helper.set_external_data(new, location)
            new.ClearField("raw_data")
        tensor.CopyFrom(new)


def _weights(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant" and node.output:
            yield from ((node.output[0], each.t) for each in node.attribute if each.HasField("t"))


def _seeded(model: onnx.ModelProto, seed: int) -> onnx.ModelProto:
    """Each node gets a seed of its own, and so does each call of a function."""
    if _any_unseeded(model.functions):
        model = onnx.inliner.inline_local_functions(model)
    first = random.Random(str(seed)).randrange(_SEEDS)
    for number, node in enumerate(_unseeded(model.graph), first):
        kind = int if node.op_type == "Dropout" else float
        node.attribute.append(onnx.helper.make_attribute("seed", kind(number % _SEEDS)))
    return model


def _any_unseeded(graphs: Iterable[onnx.GraphProto | onnx.FunctionProto]) -> bool:
    return any(node for graph in graphs for node in _unseeded(graph))


def _unseeded(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    for node in itertools.chain(graph.node, *(body.node for body in _bodies(graph.node))):
        may_train = node.op_type == "Dropout" and len(node.input) > 2
        is_random = node.domain in ("", "ai.onnx") and (node.op_type in _RANDOM or may_train)
        if is_random and all(attribute.name != "seed" for attribute in node.attribute):
            yield node


def _bodies(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    """The subgraphs of the nodes, at every depth."""
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield body
            yield from _bodies(body.node)
