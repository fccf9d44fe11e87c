"""The patterns that `find_fusions` looks for, one in each module. To add one, add a module.

A module has two names:

- `ANCHORS`: the operators at which the search for the pattern starts.
- `fuse(graph, anchor)`: returns the `Fusion` around that node, or raises `Mismatch`.

`swish.py` is a short example. A replacement must compute the same as the nodes it replaces, up to
rounding, for every shape that they accept.
"""
