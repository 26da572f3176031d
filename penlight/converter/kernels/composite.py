"""A named part of the model, which a delegate may replace by a kernel of its own."""

from __future__ import annotations

from typing import Any

from penlight.converter.ir.graph import Graph, Node, Value
from penlight.converter.kernels.base import EVERY_TYPE, kernel


@kernel(
    "composite",
    shape=lambda *operands, regions, **_: [value.type for value in regions[0].outputs],
    dtypes=EVERY_TYPE,
    folds=False,
    variadic=True,
)
def composite(xp: Any, *operands: Any, name: str, attributes: tuple[tuple[str, Any], ...]) -> Any:
    """Applies its region, the decomposition, to the operands."""


def closed(region: Graph) -> Graph:
    """The region with its own copy of the nodes that it shares with the graph around it.

    The builder shares equal nodes. Those of a decomposition read only constants and sizes, so they can be repeated.
    """
    defined = {value for node in region.walk() for value in node.results}
    borrowed: dict[Node, None] = {}

    def borrow(value: Value) -> None:
        if value.node is not None and value not in defined and value.node not in borrowed:
            for operand in value.node.operands:
                borrow(operand)
            borrowed[value.node] = None

    for value in region.reads():
        borrow(value)
    return Graph(region.inputs, [*borrowed, *region.nodes], region.outputs)
