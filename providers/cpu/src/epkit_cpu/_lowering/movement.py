"""Operators that move elements without looking at them."""

from epkit_cpu._registry import Refuse, direct


def _before(version: int) -> Refuse:
    reason = f"its form before opset {version} is not supported"
    return lambda node: reason if node.version < version else None


direct("Identity", "Shape", "Size", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
direct("Slice", "Expand", "Trilu", "DepthToSpace", "SpaceToDepth", "Pack", "Unpack")
direct("Concat", refuse=_before(4))
direct("Split", "Pad", refuse=_before(2))
direct("Tile", refuse=_before(6))
