"""`epkit.compile`."""

from __future__ import annotations

import contextlib
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from epkit._cache.container import Writer
from epkit._cache.keys import target_of
from epkit._events import SessionDiagnostics
from epkit._planning.compilation import Compiled
from epkit._planning.placement import Placement, describe_fallbacks, unusable_fallbacks
from epkit._planning.plan import Plan
from epkit._planning.saving import add_executables, has_bytes, partitions_of
from epkit._plugins.lineup import Lineup
from epkit._plugins.plugin import suggest
from epkit._plugins.provider import Provider
from epkit._plugins.requests import ProviderList, Requests, files_named_in, read_requests
from epkit._session.compiled_source import KIND, CompiledFile
from epkit._session.interface import Interface, Sizes
from epkit._session.notices import warn_user
from epkit._session.opening import as_path_or_bytes
from epkit._session.options import SessionOptions, checked_copy, is_strict, settings_of
from epkit._session.origin import Origin
from epkit._session.signature import PLAIN
from epkit._session.snapshot import encode_snapshot
from epkit._session.stored_source import Context
from epkit._writing import is_among, replacing
from epkit.errors import (
    CompileWarning,
    FallbackError,
    FallbackWarning,
    InvalidModel,
    InvalidOption,
    WriteError,
)
from epkit.sdk import Executable, Graph, ProfileLevel, TensorType
from epkit_graph.load.storage import blocks_of
from epkit_graph.support.interruptions import unwraps_interruptions

if TYPE_CHECKING:
    from epkit._session.source import Source
    from epkit_graph.load.model import ModelSource

Shapes: TypeAlias = Mapping[str, int | Sequence[int]]

_MAX_SIZE = 2**62


@unwraps_interruptions
def compile(
    model: ModelSource,
    output: str | os.PathLike[str],
    *,
    providers: ProviderList | None = None,
    sess_options: SessionOptions | None = None,
    shapes: Shapes | None = None,
    strict: bool = False,
) -> Placement:
    """Write one file that `InferenceSession` opens without compiling, and give its placement.

    A provider's device need not be present. The file is as trusted as code.

    Args:
        model: As for a session. A compiled file is compiled again from the source that it holds.
        output: Replaced at once when all is written, which does not harm sessions that use it.
        shapes: Fixes the shape of inputs, or the size of dimensions, by name. A provider that
            needs static shapes can compile nothing ahead of time without them.
        strict: Raise `FallbackError` wherever there would be a `FallbackWarning`.
    """
    from epkit._session.model_files import model_files
    from epkit._session.source import Source  # Slow: these import onnx.

    options, requests = checked_copy(sess_options), read_requests(providers, None)
    if not isinstance(output, str | os.PathLike):
        raise InvalidOption(f"the output must be a path, not {output!r}")
    frozen = as_path_or_bytes(model)
    if frozen is None:
        raise InvalidModel(
            "a model to compile is a path, bytes or an onnx.ModelProto of up to 2 GiB, "
            f"not this {type(model).__name__}"
        )

    with contextlib.ExitStack() as cleanup:
        origin, earlier = Origin.of(frozen), Sizes({})
        cleanup.callback(origin.close)
        if again := origin.is_compiled_file():
            file = CompiledFile(frozen)
            cleanup.callback(file.container.close)
            origin, earlier, requests = file.origin, file.sizes, file.complete(requests)
        loaded = origin.load()
        own = model_files(frozen) if isinstance(frozen, str) and not again else []
        target = _checked_output(output, own, requests)
        sizes = earlier | Sizes.of(options) | _read_shapes(shapes or {}, loaded.graph)

        nobody = _NoSession()
        diagnostics = SessionDiagnostics(describe=nobody.describe, on_profile=nobody.on_profile)
        cleanup.callback(diagnostics.close, quiet=True)
        context, digests = (
            Context(options, is_strict(strict, options), diagnostics, None),
            _Digests(),
        )
        source = Source(loaded, context, sizes, [digests])
        lineup = Lineup(requests, settings_of(options), ProfileLevel.OFF, ahead_of_time=True)
        cleanup.callback(lineup.close)
        unusable = unusable_fallbacks(lineup, lineup.first)
        if unusable and context.strict:
            raise FallbackError(describe_fallbacks(unusable))
        with lineup.lock:
            plan = source.plan(lineup, frozenset(), PLAIN)
        cleanup.callback(plan.close)

        placement = replace(plan.placement, fallbacks=(*unusable, *plan.placement.fallbacks))
        if placement.fallbacks:
            warn_user(describe_fallbacks(placement.fallbacks), FallbackWarning)
        if leftovers := _describe_leftovers(plan):
            warn_user(leftovers, CompileWarning)
        try:
            with replacing(target, mode=0o666, durable=True) as written:
                writer = Writer(written)
                contents = _write(writer, origin, source, plan, lineup, digests)
                writer.finish(KIND, {**contents, "sizes": sizes.encode()})
        except OSError as error:
            raise WriteError(f"cannot write {target}: {error.strerror or error}") from error
        return placement


class _NoSession:
    """Listeners see the phases of compiling, but no session comes of it."""

    def describe(self) -> dict[str, Any]:
        return {}

    def on_profile(self, level: ProfileLevel) -> None:
        """Nothing runs."""


class _Digests:
    """A shelf that holds nothing, and notes the digest of each partition that is offered to it."""

    def __init__(self) -> None:
        self._noted: dict[int, tuple[str, Executable]] = {}

    def load(self, provider: Provider, digest: str) -> None:
        return None

    def save(self, provider: Provider, digest: str, executable: Executable) -> None:
        self._noted[id(executable)] = digest, executable  # Holding it keeps its id unique.

    def of(self, compiled: Compiled) -> str | None:
        return self._noted.get(id(compiled.executable), (None,))[0]


def _write(
    writer: Writer, origin: Origin, source: Source, plan: Plan, lineup: Lineup, digests: _Digests
) -> dict[str, Any]:
    sections = add_executables(plan, writer)
    interface = Interface(source.signature, source.metadata, source.outputs(plan))
    return {
        **encode_snapshot(plan, interface, lineup, target_of, sections, writer),
        "requests": [
            [name, {key: _plain(value) for key, value in options.items()}]
            for name, options in lineup.requests.items()
        ],
        "partitions": [
            [compiled.provider.name, digest, section]
            for compiled, section in sections.items()
            if (digest := digests.of(compiled))
        ],
        "model": writer.add(blocks_of(origin.storage)),
        "external": {
            location: writer.add(blocks_of(storage))
            for location, storage in origin.files.opened.items()
        },
    }


def _plain(option: object) -> object:
    """Core converts text to any type of option."""
    if isinstance(option, os.PathLike):
        return os.fsdecode(option)
    return option if option is None or type(option) in (bool, int, float, str) else str(option)


def _checked_output(output: str | os.PathLike[str], own: list[str], requests: Requests) -> str:
    try:
        target = os.path.realpath(os.fsdecode(output))
        if not os.path.isdir(os.path.dirname(target)):
            raise WriteError(f"cannot write {target}: its folder does not exist")
        if os.path.exists(target) and not os.path.isfile(target):
            raise WriteError(f"cannot write {target}: it is not a regular file")
        if is_among(target, own):
            raise WriteError(f"{output} is part of the model; name another file to write")
        if is_among(target, files_named_in(requests)):
            raise WriteError(f"{output} is a provider's input; name another file to write")
    except WriteError:
        raise
    except (OSError, ValueError) as error:
        raise WriteError(f"cannot write {os.fsdecode(output)!r}: {error}") from error
    return target


def _read_shapes(given: Shapes, graph: Graph) -> Sizes:
    if not isinstance(given, Mapping):
        raise InvalidOption(f"shapes must be a dict by the names of inputs, not {given!r}")
    inputs = {value.name: value for value in graph.inputs if isinstance(value.type, TensorType)}
    named = [dim for value in inputs.values() for dim in value.shape or () if isinstance(dim, str)]
    dimensions, shapes = {}, {}
    for name, sizes in given.items():
        listed = tuple(sizes) if isinstance(sizes, Iterable) else (sizes,)
        if not all(isinstance(n, numbers.Integral) and 0 <= int(n) <= _MAX_SIZE for n in listed):
            raise InvalidOption(f"the shape of {name!r} must be whole numbers, not {sizes!r}")
        shape = tuple(map(int, listed))
        if name in inputs:
            declared = inputs[name].shape
            if declared is not None and (
                len(declared) != len(shape)
                or any(isinstance(d, int) and d != n for d, n in zip(declared, shape, strict=True))
            ):
                raise InvalidOption(f"input {name!r} is {list(declared)}, not {list(shape)}")
            shapes[name] = shape
        elif name not in named:
            known = list(dict.fromkeys([*inputs, *named]))
            hint = suggest(str(name), known)
            raise InvalidOption(f"there is no input or dimension {name!r}{hint}; there are {known}")
        elif len(shape) != 1:
            raise InvalidOption(f"dimension {name!r} has one size, not {sizes!r}")
        else:
            dimensions[name] = shape[0]
    return Sizes(dimensions, shapes)


def _describe_leftovers(plan: Plan) -> str:
    """What each session will still have to compile, if anything."""
    providers = {partition.name: partition.provider for partition in plan.placement.partitions}
    causes = {
        f"provider {providers[action.name]!r} "
        + (
            "offers no bytes to store"
            if isinstance(action, Compiled)
            else "needs shapes or values that only a run gives (fix the inputs' shapes, if free)"
        ): None
        for action in partitions_of(plan)
        if not has_bytes(action)
    }
    outcome = "so opening the file loads its source model and compiles that part"
    return f"{'; '.join(causes)}, {outcome}" if causes else ""
