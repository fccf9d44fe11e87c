"""The chips that are known by name."""

from __future__ import annotations

from typing import NamedTuple

from epkit.sdk import InvalidOption


class Chip(NamedTuple):
    """QNN's number for a SoC, and the version of its Hexagon. 0 stands for an unknown one."""

    soc: int
    architecture: int

    @staticmethod
    def of(soc: int) -> Chip:
        return next((chip for chip in CHIPS.values() if chip.soc == soc), Chip(soc, 0))

    @property
    def name(self) -> str:
        return next((name for name, chip in CHIPS.items() if chip.soc == self.soc), str(self.soc))

    def runs_code_of(self, other: Chip) -> bool:
        """QNN loads some binaries of other architectures, which it does not promise to run."""
        return self.soc == other.soc != 0 or self.architecture == other.architecture != 0

    def __str__(self) -> str:
        if not self.soc:
            return f"Hexagon v{self.architecture}" if self.architecture else "an unknown chip"
        return f"{self.name} (Hexagon v{self.architecture})" if self.architecture else self.name


CHIPS = {
    "SM7325": Chip(35, 68),
    "SM8350": Chip(30, 68),
    "SA8295": Chip(39, 68),
    "QCS6490": Chip(93, 68),
    "QCM6490": Chip(93, 68),
    "SM8450": Chip(36, 69),
    "SM8475": Chip(42, 69),
    "SM8550": Chip(43, 73),
    "SA8255": Chip(52, 73),
    "SC8380XP": Chip(60, 73),
    "QCS8550": Chip(66, 73),
    "QCS9100": Chip(77, 73),
    "QCS9075": Chip(77, 73),
    "SM8650": Chip(57, 75),
    "SA8620P": Chip(67, 75),
    "QCS8300": Chip(82, 75),
    "QCS8275": Chip(82, 75),
    "SM8750": Chip(69, 79),
    "SC8480XP": Chip(88, 81),
    "SM8850": Chip(87, 81),
}
"""The first of each architecture stands for it. Of two names for one chip, QNN uses the first."""

NO_CHIP = Chip(0, 0)


def chip_for(soc: str | None, architecture: int) -> Chip:
    """The chip that the options choose. As in QNN, a SoC overrides an architecture."""
    text = (soc or "0").strip().upper()
    if text in CHIPS:
        return CHIPS[text]
    if not (text.isascii() and text.isdigit() and len(text) <= 6):
        raise InvalidOption(
            f"option 'soc' is QNN's number or one of {', '.join(CHIPS)}, not {soc!r}"
        )
    if int(text) or not architecture:
        return Chip.of(int(text))
    if architecture < 0:
        raise InvalidOption(f"option 'architecture' is a number such as 73, not {architecture}")
    fitting = (chip for chip in CHIPS.values() if chip.architecture == architecture)
    return next(fitting, Chip(0, architecture))
