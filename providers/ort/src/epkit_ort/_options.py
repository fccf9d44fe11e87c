"""The provider's options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from epkit import sdk

SUFFIX = "ExecutionProvider"


def short_name(provider: str) -> str:
    """What all spellings of one of onnxruntime's providers have in common."""
    return provider.strip().lower().removesuffix(SUFFIX.lower())


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a session can choose.

    Attributes:
        provider: onnxruntime's provider, or several in order of priority, joined by `+`.
        library: The plugin library that has the first of them.
        device: Which of a plugin's devices, in onnxruntime's order.
        custom_ops: Libraries of custom operators, joined as the folders in `PATH` are.
        static_shapes: Compile for each set of shapes, for a provider that takes no others.
        passed: All other options are those providers' own. `NAME.key` is for one of several.
    """

    provider: str = ""
    library: str | None = None
    device: int = 0
    custom_ops: str | None = None
    static_shapes: bool = False
    passed: Mapping[str, str] = field(default_factory=dict, metadata={"others": True})

    def __post_init__(self) -> None:
        if self.library and not self.providers:
            raise sdk.InvalidOption("`library` needs the option `provider`, to name what it holds")
        if len(set(map(short_name, self.providers))) < len(self.providers):
            raise sdk.InvalidOption(f"{self.provider!r} names a provider twice")
        for key in self.passed:
            if not self.providers:
                raise sdk.InvalidOption(
                    f"unknown option {key!r}; it has: custom_ops, device, library, provider, "
                    "static_shapes. Others go to the accelerator that `provider` names"
                )
            if len(self.providers) > 1 and self._addressee(key) is None:
                example = f"{short_name(self.providers[0])}.{key}"
                raise sdk.InvalidOption(f"say which provider {key!r} is for, as in {example!r}")

    @property
    def providers(self) -> list[str]:
        """Without the CPU's, which always comes last."""
        names = map(str.strip, self.provider.split("+"))
        return [name for name in names if short_name(name) not in ("", "cpu")]

    def passed_to(self, provider: str) -> dict[str, str]:
        own = {}
        for key, value in self.passed.items():
            addressee = self._addressee(key)
            if addressee is None:
                own[key] = value
            elif addressee == short_name(provider):
                own[key.partition(".")[2]] = value
        return own

    def _addressee(self, key: str) -> str | None:
        prefix, dot, _ = key.partition(".")
        name = short_name(prefix)
        return name if dot and name in map(short_name, self.providers) else None
