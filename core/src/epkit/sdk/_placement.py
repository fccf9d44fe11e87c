"""How a provider takes or declines nodes, and what it is then asked to compile."""

from __future__ import annotations

from collections.abc import Iterable

from epkit.sdk._description import Precision
from epkit_graph.ir.graph import Graph, Node, Value
from epkit_graph.support.frozen import frozen


@frozen(eq=False, slots=True)
class Claim:
    """A promise to compile one node, or a group of nodes that must stay together.

    Core drops a group if a path leaves it and comes back, or if one of its nodes is already taken.
    Constant nodes need no claim: their outputs are constants.

    Attributes:
        tag: Anything, such as a pattern match. It comes back in `Partition.claims`.
        precision: Overrides the device's for these nodes.
        constants: Inputs whose contents the provider needs at compile time. For a provider with
            `static_shapes`, core specialises on them and passes them as constants.
    """

    nodes: tuple[Node, ...]
    tag: object
    precision: Precision | None
    constants: tuple[Value, ...]

    def __init__(
        self,
        *nodes: Node,
        tag: object = None,
        precision: Precision | None = None,
        constants: Iterable[Value] = (),
    ) -> None:
        object.__setattr__(self, "nodes", nodes)
        object.__setattr__(self, "tag", tag)
        object.__setattr__(self, "precision", precision)
        object.__setattr__(self, "constants", tuple(constants))


@frozen(slots=True)
class Refusal:
    """Why a provider leaves a node to the next one, in words that a user can act on.

    Reports group refusals by reason, so leave the node's name out of it.
    """

    node: Node
    reason: str


@frozen(eq=False)
class Partition(Graph):
    """The part of a model that one executable computes.

    Its inputs are distinct, used and not constant. Its outputs are distinct, and each is computed
    by one of its nodes. `claims` are the provider's own, in an order in which they can run.

    Attributes:
        host_nodes: Those of the `nodes` that have no claim: the arithmetic on shapes, for a
            provider with `host_shape_arithmetic`. The toolkit's `compute_shape_arithmetic` runs it.
    """

    claims: tuple[Claim, ...] = ()
    host_nodes: frozenset[Node] = frozenset()
