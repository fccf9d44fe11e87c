"""Rewrites of a routine's steps. Each keeps the results, up to rounding, for any input shapes."""

from collections.abc import Callable

from epkit_cpu import _kernels as kernels
from epkit_cpu._kernel import Kernel
from epkit_cpu._passes.cleanup import drop_copies, drop_unused
from epkit_cpu._passes.convolutions import choose_winograd, fuse_separable_blocks
from epkit_cpu._passes.epilogues import fuse_epilogues
from epkit_cpu._passes.half_caches import keep_half_caches
from epkit_cpu._passes.layout import propagate_layout
from epkit_cpu._passes.padding import absorb_padding
from epkit_cpu._passes.quantized import fuse_quantized_epilogues
from epkit_cpu._passes.reshapes import fold_reshape_targets
from epkit_cpu._passes.sibling_products import fuse_gates, merge_products
from epkit_cpu._passes.tied_embeddings import share_tied_embeddings
from epkit_cpu._passes.transposes import absorb_transposes
from epkit_cpu._steps import Routine

# In order. A pass is skipped if no step calls any of the kernels beside it.
_PASSES: tuple[tuple[Callable[[Routine], None], tuple[type[Kernel], ...]], ...] = (
    (drop_copies, (Kernel,)),
    (fold_reshape_targets, (kernels.Reshape,)),
    (propagate_layout, (kernels.Transpose,)),
    (drop_copies, (kernels.Identity, kernels.Cast)),
    (absorb_padding, (kernels.Pad,)),
    (absorb_transposes, (kernels.MatMul, kernels.Attend)),
    (fuse_epilogues, (kernels.Conv, kernels.MatMul)),
    (fuse_quantized_epilogues, (kernels.IntegerProduct, kernels.LowBitMatMul)),
    (keep_half_caches, (kernels.GroupQueryAttention,)),
    (share_tied_embeddings, (kernels.Gather, kernels.GatherBlockQuantized)),
    (fuse_gates, (kernels.LowBitMatMul,)),
    (merge_products, (kernels.LowBitMatMul,)),
    (fuse_separable_blocks, (kernels.Conv,)),
    (choose_winograd, (kernels.Conv,)),
)


def run_passes(routine: Routine) -> None:
    for rewrite, needed in _PASSES:
        if routine.calls(*needed):
            rewrite(routine)
            # A pass may leave unused steps, which the next pass would count as readers.
            drop_unused(routine)
