"""Higher-order ops: branches, loops, and the wrappers of grad and autocast modes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from penlight.converter import ops
from penlight.converter.calls import Call
from penlight.converter.ir.dtypes import I64
from penlight.converter.ir.graph import Value
from penlight.converter.ops import Operand
from penlight.converter.registry import lowers

aten = torch.ops.aten

GraphModule = torch.fx.GraphModule


@lowers("higher_order.wrap_with_set_grad_enabled")
def with_grad_mode(_: bool, body: GraphModule, *operands: Any, call: Call) -> list[Any]:
    return call.run(body, operands)


@lowers("higher_order.wrap_with_autocast")
def with_autocast(
    device: str, dtype: Any, enabled: bool, cached: bool, body: GraphModule, *operands: Any, call: Call
) -> list[Any]:
    return call.run(body, operands)


def _tensors(call: Call, body: GraphModule, operands: Sequence[Any]) -> list[Value]:
    return [call.translator.tensor(result) for result in call.run(body, operands)]


@lowers("higher_order.cond")
def cond(
    predicate: Operand, if_true: GraphModule, if_false: GraphModule, operands: Sequence[Any], *, call: Call
) -> list[Value]:
    return ops.cond(
        ops.as_value(predicate), lambda: _tensors(call, if_true, operands), lambda: _tensors(call, if_false, operands)
    )


@lowers("higher_order.while_loop")
def while_loop(
    condition: GraphModule, body: GraphModule, initial: Sequence[Any], extra: Sequence[Any], *, call: Call
) -> list[Value]:
    return ops.while_loop(
        lambda *carried: _tensors(call, condition, [*carried, *extra])[0],
        lambda *carried: _tensors(call, body, [*carried, *extra]),
        [x if isinstance(x, Value) else ops.as_value(x, I64) for x in initial],
    )


@lowers("higher_order.scan")
def scan(
    body: GraphModule, initial: Sequence[Value], sequences: Sequence[Value], extra: Sequence[Any], *, call: Call
) -> list[Value]:
    def step(carry: Sequence[Value], rows: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        results = _tensors(call, body, [*carry, *rows, *extra])
        return results[: len(carry)], results[len(carry) :]

    carry, stacks = ops.scan(step, initial, sequences)
    return carry + stacks


@lowers("higher_order.map_impl")
def map_rows(body: GraphModule, sequences: Sequence[Value], extra: Sequence[Any], *, call: Call) -> list[Value]:
    return scan(body, [], sequences, extra, call=call)
