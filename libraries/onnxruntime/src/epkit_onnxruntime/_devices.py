"""epkit's providers and placements, described as onnxruntime describes its own."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Iterator

import epkit
from epkit._plugins.status import is_available
from epkit.sdk import Device
from epkit_graph.support.frozen import frozen


class OrtHardwareDeviceType(enum.IntEnum):
    CPU = 0
    GPU = 1
    NPU = 2


@frozen(kw_only=True)
class OrtHardwareDevice:
    """A device. Providers do not report vendors, so its name is in `metadata["Description"]`."""

    type: OrtHardwareDeviceType
    device_id: int
    metadata: dict[str, str]
    vendor: str = ""
    vendor_id: int = 0


@frozen(kw_only=True)
class OrtEpDevice:
    """A provider and one of its devices.

    Attributes:
        ep_options: The provider's options that choose this device.
        ep_vendor: The distribution that installed the provider.
    """

    ep_name: str
    ep_vendor: str
    ep_metadata: dict[str, str]
    ep_options: dict[str, str]
    device: OrtHardwareDevice


def get_ep_devices() -> list[OrtEpDevice]:
    """The real devices of the providers that work now, for `add_provider_for_devices`."""
    return [
        OrtEpDevice(
            ep_name=status.long_name,
            ep_vendor=status.distribution or "",
            ep_metadata={"version": status.version or ""},
            ep_options=options,
            device=OrtHardwareDevice(
                type=OrtHardwareDeviceType[device.kind.upper()],
                device_id=device.index,
                metadata={"Description": device.name},
            ),
        )
        for status in filter(is_available, epkit.list_providers())
        for options, device in _devices(status)
    ]


def _devices(status: epkit.ProviderStatus) -> Iterator[tuple[dict[str, str], Device]]:
    """The default device, and those that the option `device_id` reaches after it."""
    assert status.device is not None
    assert status.description is not None
    yield {}, status.device
    declared = status.description.options
    if declared is None or all(each.name != "device_id" for each in dataclasses.fields(declared)):
        return
    for index in itertools.count(status.device.index + 1):
        options = {"device_id": str(index)}
        try:
            device = epkit.provider_status(status.name, options).device
        except epkit.InvalidOption:
            return
        if device is None or device.index != index:
            return
        yield options, device
