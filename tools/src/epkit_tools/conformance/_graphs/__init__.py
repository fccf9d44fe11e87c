"""The suite `graphs`: seeded random graphs of the motifs that providers fuse, and near misses.

`generator` strings `motifs` together with a `builder`. `evaluation` gives the `bounds` within which
each output must lie, and `examination` holds a provider to them.
"""
