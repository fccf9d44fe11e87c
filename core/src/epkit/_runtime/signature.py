"""Checking the arguments of a run against what the model takes and gives."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from epkit._planning.interface import PLAIN, Interface, Variant
from epkit._plugins.plugin import suggest
from epkit._runtime.bound_outputs import NO_TARGETS, Targets
from epkit._runtime.feeds import Adopt, InputCheck
from epkit.errors import InvalidInput
from epkit.sdk import OptionalType


class Request(NamedTuple):
    """The arguments of a run, checked.

    Attributes:
        inputs: In the order of the variant's plan.
        positions: Where each of `names` is among that plan's outputs.
        may_stay: The names of the outputs that are to be left on the device that computes them.
        targets: The bound buffers that outputs may be written into.
    """

    variant: Variant
    inputs: list[Any]
    names: Sequence[str]
    positions: Sequence[int]
    may_stay: Container[str] = ()
    targets: Targets = NO_TARGETS


class Signature:
    """The inputs, overridable initializers included, and the names of the outputs."""

    def __init__(self, interface: Interface) -> None:
        self.inputs = {each.name: InputCheck(*each) for each in interface.inputs}
        self.required = {name: each for name, each in self.inputs.items() if not each.has_default}
        self.output_names = [each.name for each in interface.outputs]
        self.positions = {name: position for position, name in enumerate(self.output_names)}

    def read(self, output_names: Iterable[str] | None, feeds: object, adopt: Adopt) -> Request:
        if not isinstance(feeds, (dict, Mapping)):  # Asking for a dict first is quicker.
            kind = type(feeds).__name__
            raise InvalidInput(f"the feeds must be a dict from input names to values, not a {kind}")
        checks: Iterable[InputCheck] = self.required.values()
        overridden = PLAIN.overridden
        if feeds.keys() != self.required.keys():
            self._check_names(feeds)
            overridden = frozenset(feeds.keys() - self.required.keys())
            checks = [c for c in self.inputs.values() if not c.has_default or c.name in overridden]
        inputs = [check.accept(feeds.get(check.name), adopt) for check in checks]

        names = self.read_names(output_names)
        if names == self.output_names and not overridden:
            return Request(PLAIN, inputs, names, range(len(names)))
        probes = tuple(sorted(set(names) - self.positions.keys()))
        positions = self.positions
        if probes:
            positions = positions | {
                name: at for at, name in enumerate(probes, len(self.output_names))
            }
        return Request(
            Variant(overridden, probes), inputs, names, [positions[name] for name in names]
        )

    def feeds_of(self, request: Request) -> dict[str, Any]:
        """The request's inputs, by name."""
        overridden = request.variant.overridden
        names = (name for name in self.inputs if name in self.required or name in overridden)
        return dict(zip(names, request.inputs, strict=True))

    def read_names(self, output_names: Iterable[str] | None) -> list[str]:
        """As in onnxruntime, anything empty or false asks for all the outputs."""
        if output_names is None or output_names is self.output_names:
            return self.output_names
        if isinstance(output_names, Iterable) and not isinstance(output_names, str):
            names = list(output_names)
            if all(isinstance(name, str) for name in names):
                return names or self.output_names
        elif not output_names:
            return self.output_names
        kind = type(output_names).__name__
        raise InvalidInput(f"output_names must be None or a list of names, not this {kind}")

    def _check_names(self, feeds: Mapping[Any, Any]) -> None:
        for name in feeds:
            if name not in self.inputs:
                raise InvalidInput(
                    f"the model has no input {name!r}{suggest(str(name), self.inputs)}; "
                    f"it takes {list(self.required)}"
                )
        missing = [
            name
            for name, check in self.required.items()
            if name not in feeds and not isinstance(check.type, OptionalType)
        ]
        if missing:
            raise InvalidInput(f"the feeds lack {missing}; the model takes {list(self.required)}")
