"""What each provider can do on this machine, right now."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field, replace

from epkit._plugins import registry, substitutes
from epkit._plugins.files import resolve_or_import
from epkit._plugins.options import parse_options, wants_emulation
from epkit._plugins.plugin import REPORT
from epkit._plugins.provider import choose_device
from epkit.errors import Error, InvalidOption
from epkit.sdk import Description, Device, Unavailable
from epkit_graph.support.frozen import frozen
from epkit_graph.support.interruptions import reraise_interruption


@frozen(kw_only=True)
class ProviderStatus:
    """How far a provider gets: installed, then loaded, then with a device.

    Attributes:
        distribution: The package that installed it; `None` if it was registered in this process.
        fallback: Whether it follows every list of providers.
        plugin: The module or object with its hooks, if it loads.
        description: With the traits that hold for the options, if there is a `device`.
        devices: All that it reports, emulated and absent ones included.
        device: The one that a session would use.
        unavailable: If there is no such device, the cause and the remedy.
    """

    name: str
    long_name: str
    installed: bool
    distribution: str | None = None
    version: str | None = None
    fallback: bool = False
    plugin: object = field(default=None, repr=False)
    description: Description | None = None
    devices: tuple[Device, ...] = ()
    device: Device | None = None
    unavailable: Unavailable | None = None

    @property
    def loads(self) -> bool:
        return self.description is not None

    @property
    def usable(self) -> bool:
        return self.device is not None


def provider_status(name: str, options: Mapping[str, object] | None = None) -> ProviderStatus:
    """Load a provider and ask for its devices. Only a bad name, file or option raises."""
    name = resolve_or_import(name)
    distribution, version = registry.distribution_of(name) or (None, None)
    status = ProviderStatus(
        name=name,
        long_name=registry.long_name(name),
        installed=name in registry.installed_names(),
        distribution=distribution,
        version=version,
        fallback=name in registry.fallback_names(),
    )
    plugin = registry.load(name)
    if isinstance(plugin, Unavailable):
        return replace(status, unavailable=plugin)

    status = replace(status, plugin=plugin.implementation, description=plugin.description)
    try:
        parsed = parse_options(plugin, options or {})
        devices = plugin.devices(parsed)
    except Error as error:
        reraise_interruption()
        if options and isinstance(error, InvalidOption):
            raise
        remedy = "set its options" if isinstance(error, InvalidOption) else REPORT
        devices = Unavailable(error.cause, remedy)
    if not isinstance(devices, Unavailable):
        status = replace(status, devices=devices)
    device = choose_device(plugin, devices, wants_emulation(plugin, options or {}))
    if isinstance(device, Unavailable):
        return replace(status, unavailable=device)
    try:
        description = plugin.description_for(parsed, device)
    except Error as error:
        reraise_interruption()
        return replace(status, unavailable=Unavailable(error.cause, REPORT))
    return replace(status, device=device, description=description)


def list_providers() -> list[ProviderStatus]:
    """The status of every provider that is installed, registered, or offered by an extra."""
    return [provider_status(name) for name in registry.known_names()]


def is_available(status: ProviderStatus) -> bool:
    return status.usable and status.description is not None and status.description.listed


def is_accelerator(status: ProviderStatus) -> bool:
    return status.device is not None and status.device.kind != "cpu" and not status.fallback


def keeps_precision(status: ProviderStatus) -> bool:
    assert status.device is not None
    assert status.description is not None
    return (status.device.precision or status.description.precision) == "model"


def get_available_providers() -> list[str]:
    """The long names of the providers that work now, in an order that makes a good list.

    Those that only a substitute serves come after epkit's own accelerators.
    """
    fallbacks = registry.fallback_names()

    def rank(status: ProviderStatus) -> tuple[int, int]:
        if is_accelerator(status):
            return 0, not keeps_precision(status)
        return (1, fallbacks.index(status.name)) if status.fallback else (2, 0)

    available = list(filter(is_available, list_providers()))
    ranks = {status.long_name: rank(status) for status in available}
    own = {status.name for status in available}
    for _, offer in substitutes.offers():
        ranks |= {long_name: (0, 2) for name, long_name in offer.items() if name not in own}
    return sorted(ranks, key=ranks.__getitem__)


def get_all_providers() -> list[str]:
    """The long names of all known providers, whether or not they are installed or work."""
    offered = {name: long for _, offer in substitutes.offers() for name, long in offer.items()}
    own = {name: registry.long_name(name) for name in registry.known_names()}
    return list((offered | own).values())


def get_device() -> str:
    """`"GPU"` if a provider with a GPU is available, else `"CPU"`."""
    devices = (status.device for status in list_providers() if is_available(status))
    return "GPU" if any(device and device.kind == "gpu" for device in devices) else "CPU"
