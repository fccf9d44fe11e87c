"""The DPUs of this machine, and the target that a session compiles for."""

from __future__ import annotations

import functools

from epkit.sdk import Device, DeviceError, InvalidOption
from epkit_vitisai._isolation import ChildFailed, in_child
from epkit_vitisai._messages import logger
from epkit_vitisai._targets import Target, find_target

_DEFAULT_TARGET = "DPUCZDX8G_ISA1_B4096"
_UNREPORTED = 0
"""The fingerprint of every DPU from the Vivado flow. VART then checks nothing."""


@functools.cache
def _fingerprints_of_cores() -> frozenset[int]:
    try:
        return frozenset(in_child("devices"))
    except ChildFailed as error:
        logger.debug("VART finds no DPU: %s", error)
        return frozenset()


def has_dpu() -> bool:
    return bool(_fingerprints_of_cores())


def reported_fingerprints() -> list[int]:
    return sorted(_fingerprints_of_cores() - {_UNREPORTED})


@functools.cache
def detected_target() -> Target | None:
    """The board's DPU, if its cores report one fingerprint that AMD's target library knows."""
    match reported_fingerprints():
        case [fingerprint]:
            try:
                return find_target(hex(fingerprint))
            except InvalidOption as error:
                logger.debug("%s", error)
    return None


def choose_target(name: str | None) -> Target:
    """The target that the option `target` stands for on this machine."""
    detected = detected_target()
    if detected and (name is None or detected.is_called(name)):
        return detected
    return find_target(_DEFAULT_TARGET if name is None else name)


def list_devices(target_name: str | None) -> list[Device]:
    target = choose_target(target_name)
    identity = hex(target.fingerprint)
    others = [each for each in reported_fingerprints() if each != target.fingerprint]
    name = f"DPU {others[0]:#x}" if others else target.name
    return [
        Device(name, identity=identity, kind="npu", present=has_dpu()),
        Device(
            f"{target.name} emulator", identity=f"emulated {identity}", kind="npu", emulated=True
        ),
    ]


def check_board_runs(target: Target) -> None:
    """VART may give a runner any core, and aborts if that core reports another fingerprint."""
    reported = reported_fingerprints()
    if reported in ([], [target.fingerprint]):
        return
    found = " and ".join(map(hex, reported))
    if len(reported) > 1:
        raise DeviceError(f"the DPU's cores have the fingerprints {found}, and must all be alike")
    if detected_target() is None:
        raise DeviceError(
            f"the DPU's fingerprint is {found}, which AMD's target library does not know; "
            "install the version of Vitis AI's libraries that the DPU was built with"
        )
    raise DeviceError(
        f"the DPU's fingerprint is {found}, but that of the target {target.name} is "
        f"{target.fingerprint:#x}; leave out the option `target`, or set it to {found}"
    )
