"""Rewrites of a routine's steps. Each keeps the results, up to rounding, for any input shapes."""

from epkit_cpu._passes.cleanup import drop_copies, drop_unused
from epkit_cpu._passes.convolutions import choose_winograd, fuse_separable_blocks
from epkit_cpu._passes.epilogues import fuse_epilogues
from epkit_cpu._passes.layout import propagate_layout
from epkit_cpu._passes.padding import absorb_padding
from epkit_cpu._passes.quantized import fuse_quantized_epilogues
from epkit_cpu._passes.reshapes import fold_reshape_targets
from epkit_cpu._passes.transposes import absorb_transposes
from epkit_cpu._steps import Routine

_PASSES = (
    drop_copies,
    fold_reshape_targets,
    propagate_layout,
    drop_copies,
    absorb_padding,
    absorb_transposes,
    fuse_epilogues,
    fuse_quantized_epilogues,
    fuse_separable_blocks,
    choose_winograd,
)


def run_passes(routine: Routine) -> None:
    for rewrite in _PASSES:
        rewrite(routine)
        # A pass may leave unused steps, which the next pass would count as readers.
        drop_unused(routine)
