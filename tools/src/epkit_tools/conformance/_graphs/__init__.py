"""The suite `graphs`: seeded random graphs that test a provider's fusions.

A *motif* is a group of nodes that providers fuse, such as a GELU. A *near miss* is a motif with a
small change, after which the usual fusion would be wrong.

`generator` joins `motifs` with a `builder`. `evaluation` computes the `bounds` within which each
output must lie, and `examination` checks a provider against them.
"""
