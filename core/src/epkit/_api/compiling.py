"""`epkit.compile`."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from epkit._api.model_files import model_files
from epkit._api.options import SessionOptions, checked_copy, context_of
from epkit._artifacts.compiled_file import CompiledFile, write_compiled_file
from epkit._artifacts.container import Writer
from epkit._artifacts.model_file import ModelFile, as_path_or_bytes
from epkit._artifacts.plan_format import has_bytes
from epkit._events import SessionDiagnostics
from epkit._planning.compilation import Compiled, Compiler
from epkit._planning.interface import PLAIN, Constraints
from epkit._planning.placement import Placement, describe_fallbacks, unusable_fallbacks
from epkit._planning.plan import PerShape, Plan
from epkit._plugins.plugin import suggest
from epkit._plugins.provider_list import ProviderList
from epkit._plugins.requests import (
    Providers,
    Requests,
    complete_requests,
    files_named_in,
    read_requests,
)
from epkit._warnings import warn_user
from epkit.errors import (
    CompileWarning,
    FallbackError,
    FallbackWarning,
    InvalidModel,
    InvalidOption,
    WriteError,
)
from epkit.sdk import Graph, ProfileLevel, TensorType
from epkit_graph.support.files import is_among, replacing
from epkit_graph.support.interruptions import unwraps_interruptions
from epkit_platform import real_path

if TYPE_CHECKING:
    from epkit_graph.load.model import ModelSource

Shapes: TypeAlias = Mapping[str, int | Sequence[int]]

_MAX_SIZE = 2**62


@unwraps_interruptions
def compile(
    model: ModelSource,
    output: str | os.PathLike[str],
    *,
    providers: Providers | None = None,
    sess_options: SessionOptions | None = None,
    shapes: Shapes | None = None,
    strict: bool = False,
) -> Placement:
    """Write one file that `InferenceSession` opens without compiling, and give its placement.

    A provider's device need not be present. A compiled file can run code, so open only those
    that you trust.

    Args:
        model: As for a session. A compiled file is compiled again from the source that it holds.
        output: Replaced at once when all is written, which does not harm sessions that use it.
            Windows does not replace a file that is in use, and there this raises `WriteError`.
        shapes: Fixes the shape of inputs, or the size of dimensions, by name. A provider that
            needs static shapes can compile nothing ahead of time unless each free dimension is
            fixed here, or has buckets in `sess_options`. The file keeps those buckets.
        strict: Raise `FallbackError` wherever there would be a `FallbackWarning`.
    """
    from epkit._planning.model_planner import ModelPlanner  # Slow: this imports onnx.

    options = checked_copy(sess_options)
    requests = read_requests(providers or options._providers, None)
    if not isinstance(output, str | os.PathLike):
        raise InvalidOption(f"the output must be a path, not {output!r}")
    contents = as_path_or_bytes(model)
    if contents is None:
        raise InvalidModel(
            "a model to compile is a path, bytes or an onnx.ModelProto of up to 2 GiB, "
            f"not this {type(model).__name__}"
        )

    # The output may be the source, which Windows replaces only once it is closed.
    with ExitStack() as publishing, ExitStack() as cleanup:
        source, earlier = cleanup.enter_context(closing(ModelFile.of(contents))), Constraints({})
        if is_compiled := source.is_compiled_file():
            file = cleanup.enter_context(closing(CompiledFile(contents)))
            source, earlier = file.source, file.constraints
            requests = complete_requests(requests, file.requests)
        if edit := options._weights.edit(options._config, seeded=False):
            source = cleanup.enter_context(closing(edit(source)))
        loaded = source.load()
        own = model_files(contents) if isinstance(contents, str) and not is_compiled else []
        target = _checked_output(output, own, requests)

        nobody = NoSession()
        diagnostics = SessionDiagnostics(describe=nobody.describe, on_profile=nobody.on_profile)
        cleanup.callback(diagnostics.close, quiet=True)
        options.enable_compile_cache = False
        context = context_of(options, contents, diagnostics, strict=strict, fails_over=False)
        constraints = earlier | context.constraints | _read_shapes(shapes or {}, loaded.graph)
        planner = ModelPlanner(
            loaded,
            constraints,
            Compiler(diagnostics, keep_digests=True),
            strict=context.strict,
            max_specializations=context.max_specializations,
        )
        opened = ProviderList(requests, context.settings, ProfileLevel.OFF, ahead_of_time=True)
        cleanup.callback(opened.close)
        unusable = unusable_fallbacks(opened, opened.first)
        if unusable and context.strict:
            raise FallbackError(describe_fallbacks(unusable))
        with opened.lock:
            plan = cleanup.enter_context(closing(planner.plan(opened, frozenset(), PLAIN)))
            bucketed = [
                (action, each and cleanup.enter_context(closing(each)))
                for action, each in planner.plan_buckets(plan, opened)
            ]

        ahead = [each for _, each in bucketed if each]
        fallbacks = (fallback for each in (plan, *ahead) for fallback in each.placement.fallbacks)
        placement = replace(plan.placement, fallbacks=(*unusable, *dict.fromkeys(fallbacks)))
        if placement.fallbacks:
            warn_user(describe_fallbacks(placement.fallbacks), FallbackWarning)
        if leftovers := _describe_leftovers(plan, bucketed):
            warn_user(leftovers, CompileWarning)
        writer, interface = publishing.enter_context(_writing(target)), planner.interface_of(plan)
        write_compiled_file(writer, source, constraints, plan, interface, opened, ahead)
        return placement


@contextmanager
def _writing(target: str) -> Iterator[Writer]:
    try:
        with replacing(target, mode=0o666, durable=True) as file:
            yield Writer(file)
    except OSError as error:
        raise WriteError(f"cannot write {target}: {error.strerror or error}") from error


class NoSession:
    """Listeners see the phases of compiling, but no session comes of it."""

    def describe(self) -> dict[str, Any]:
        return {}

    def on_profile(self, level: ProfileLevel) -> None:
        """Nothing runs."""


def _checked_output(output: str | os.PathLike[str], own: list[str], requests: Requests) -> str:
    try:
        target = real_path(os.fsdecode(output))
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


def _read_shapes(given: Shapes, graph: Graph) -> Constraints:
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
    return Constraints(dimensions, shapes)


def _describe_leftovers(plan: Plan, bucketed: Sequence[tuple[PerShape, Plan | None]]) -> str:
    """What each session will still have to compile, if anything."""
    settled = {action.name for action, _ in bucketed} - {a.name for a, p in bucketed if p is None}
    plans = [plan, *(each for _, each in bucketed if each)]
    providers = {part.name: part.provider for each in plans for part in each.placement.partitions}
    causes = {
        f"provider {providers[action.name]!r} "
        + (
            "offers no bytes to store"
            if isinstance(action, Compiled)
            else "needs shapes or values that only a run gives (fix the inputs' shapes, if free)"
        ): None
        for each in plans
        for action in each.partitions()
        if not has_bytes(action) and action.name not in settled
    }
    outcome = "so opening the file loads its source model and compiles that part"
    return f"{'; '.join(causes)}, {outcome}" if causes else ""
