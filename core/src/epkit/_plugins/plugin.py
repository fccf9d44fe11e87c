"""A provider's code, checked against the contract, with a guard around each of its hooks."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pluggy

from epkit._events import follow_log_level
from epkit.errors import DeviceError, Error, OutOfMemory, ProviderError
from epkit.sdk import API_VERSION, Description, Device, Unavailable, hookspecs
from epkit_graph.support.concurrency import Lock
from epkit_graph.support.interruptions import reraise_interruption
from epkit_platform import after_fork

_HOOKS = tuple(name for name in vars(hookspecs) if name.startswith("epkit_"))
_REQUIRED_HOOKS = ("epkit_capability", "epkit_compile")
_HOST = Device("host")
_TRAITS = (
    "concurrent",
    "host_shape_arithmetic",
    "precision",
    "quick_compile",
    "static_shapes",
    "survives_fork",
)

REPORT = "report this to the provider's authors"
RESTART = "use a new process, started with `spawn` rather than `fork`"


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of an error message that offers the closest of `choices`, if any is close."""
    import difflib  # Only an error needs it.

    by_lower_case = {choice.lower(): choice for choice in choices}
    closest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" (did you mean {by_lower_case[closest[0]]!r}?)" if closest else ""


def blame(provider: str, doing: str, error: Exception) -> Error:
    """What to raise for an exception that came out of a provider."""
    if isinstance(error, Error):
        error.provider = provider
        return error
    blamed: Error
    if isinstance(error, MemoryError):
        blamed = OutOfMemory(f"{doing} ran out of memory: {error}", provider=provider)
    else:
        blamed = ProviderError(f"{doing} raised {type(error).__name__}: {error}", provider=provider)
    blamed.__cause__ = error
    return blamed


@contextmanager
def guard(provider: str, doing: str) -> Iterator[None]:
    """Let only epkit's own errors out of a provider's code, each with the provider's name."""
    try:
        yield
    except Exception as error:
        reraise_interruption()
        raise blame(provider, doing, error)  # noqa: B904 - `blame` sets the cause


class DeviceState:
    """What all the sessions of a process know about a device that one of them has opened.

    Two tensors are in the same memory if their providers have the same such object.

    Attributes:
        loss: Why the device is lost, if it is.
        has_restarted: It is lost only to those who have it open. A new state has taken over.
        inherited: It was lost in a fork. Its resources are the parent's, and must not be closed.
        survives_fork: False once a provider without that trait has opened it.
    """

    loss: str | None = None
    has_restarted: bool = False
    survives_fork: bool = True
    inherited: bool = False

    def __init__(self) -> None:
        _device_states.add(self)


class Plugin:
    """One loaded provider.

    Each has a plugin manager to itself: core addresses providers one by one, in the user's order.
    """

    def __init__(self, name: str, implementation: object) -> None:
        self.name = name
        self.implementation = implementation
        self._hooks = _find_hooks(name, implementation)
        self.description = self._describe()
        self._device_states: dict[Device, DeviceState] = {}
        self._restart_lock = Lock()
        follow_log_level(name, self._pass_log_level if self.has("epkit_log") else None)

    def has(self, hook: str) -> bool:
        return hook in self._hooks

    def call(self, hook: str, /, **arguments: object) -> Any:
        """The hook's answer, or `None` if the provider does not implement it."""
        if hook not in self._hooks:
            return None
        with guard(self.name, hook):
            answers = self._hooks[hook](**arguments)
        return answers[0] if answers else None

    def devices(self, options: object) -> tuple[Device, ...] | Unavailable:
        """At least one device, or why there is none."""
        if not self.has("epkit_devices"):
            return (_HOST,)
        try:
            answer = self.call("epkit_devices", options=options)
            if isinstance(answer, Unavailable):
                return answer
            with guard(self.name, "epkit_devices"):
                devices = tuple(answer or ())
        except ProviderError as error:
            return Unavailable(error.cause, REPORT)
        except DeviceError as error:
            return Unavailable(error.cause, "run `epkit doctor`")
        if not all(isinstance(device, Device) for device in devices):
            return Unavailable("epkit_devices must give Device objects, or Unavailable", REPORT)
        return devices or Unavailable("it found no device", "run `epkit doctor`")

    def description_for(self, options: object, device: Device) -> Description:
        """The description, with the traits that hold for these options on this device."""
        traits = self.call("epkit_traits", options=options, device=device)
        if traits is None:
            return self.description
        if not isinstance(traits, Mapping):
            cause = f"epkit_traits gave {type(traits).__name__}, not a dict"
            raise ProviderError(cause, provider=self.name)
        for name in traits.keys() - _TRAITS:
            cause = f"epkit_traits cannot set {name!r}{suggest(str(name), _TRAITS)}"
            raise ProviderError(cause, provider=self.name)
        return replace(self.description, **traits)

    def state_of(self, device: Device) -> DeviceState:
        states = self._device_states
        return states.get(device) or states.setdefault(device, DeviceState())

    def note_restart(self, device: Device, state: DeviceState, cause: str) -> None:
        """End `state`, unless another session or thread has met the same restart first."""
        with self._restart_lock:
            if state.loss is None:
                successor = self._device_states[device] = DeviceState()
                successor.survives_fork = state.survives_fork
                state.has_restarted, state.loss = True, cause

    def loss_of(self, device: Device) -> str | None:
        """Why the device is lost. Unlike `state_of`, asking does not count as using it."""
        state = self._device_states.get(device)
        return None if state is None else state.loss

    def _describe(self) -> Description:
        if not self.has("epkit_describe"):
            return Description(api_version=API_VERSION)
        description = self.call("epkit_describe")
        if not isinstance(description, Description):
            cause = f"epkit_describe gave {type(description).__name__}, not a Description"
            raise ProviderError(cause, provider=self.name)
        if description.api_version not in range(1, API_VERSION + 1):
            raise ProviderError(
                f"it was written for API version {description.api_version!r}, "
                f"and this epkit implements version {API_VERSION} and all earlier ones",
                provider=self.name,
            )
        return description

    def _pass_log_level(self, level: int) -> None:
        self.call("epkit_log", level=level)


def _find_hooks(name: str, implementation: object) -> dict[str, pluggy.HookCaller]:
    manager = pluggy.PluginManager("epkit")
    manager.add_hookspecs(hookspecs)
    try:
        manager.register(implementation, name)
    except pluggy.PluginValidationError as error:
        raise ProviderError(" ".join(str(error).split()), provider=name) from error

    hooks = {hook.name: hook for hook in manager.get_hookcallers(implementation) or ()}
    for hook in hooks:
        if hook not in _HOOKS and hook != "epkit_event":  # One object may be a listener too.
            raise ProviderError(f"{hook} is not a hook{suggest(hook, _HOOKS)}", provider=name)
    for hook in _HOOKS:
        if hook not in hooks and callable(getattr(implementation, hook, None)):
            raise ProviderError(f"{hook} is not marked with @hookimpl", provider=name)
        if hook not in hooks and hook in _REQUIRED_HOOKS:
            raise ProviderError(f"it lacks the hook {hook}", provider=name)
    return hooks


_device_states: weakref.WeakSet[DeviceState] = weakref.WeakSet()


def _lose_devices_in_child() -> None:
    for state in _device_states:
        if not state.survives_fork:
            state.loss = "the device was opened before this process was forked"
            state.has_restarted, state.inherited = False, True


after_fork(_lose_devices_in_child)
