"""nn.LSTM, nn.GRU and nn.RNN, as a loop whose size does not depend on the length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from penlight.converter import kernels as k
from penlight.converter import ops
from penlight.converter.calls import Call
from penlight.converter.ir import dims
from penlight.converter.ir.graph import Value
from penlight.converter.lowerings.activations import TRAINING_ADVICE
from penlight.converter.registry import lowers, refuses
from penlight.errors import Unsupported

aten = torch.ops.aten

State = Sequence[Value]


def _lstm_step(inputs: Value, hidden: Value, state: State) -> State:
    gates = inputs + hidden
    write, keep, _, show = ops.chunk(ops.sigmoid(gates), -1, 4)
    memory = keep * state[1] + write * ops.tanh(ops.chunk(gates, -1, 4)[2])
    return show * ops.tanh(memory), memory


def _gru_step(inputs: Value, hidden: Value, state: State) -> State:
    width = state[0].shape[-1]
    (inputs, new_inputs), (hidden, new_hidden) = (ops.split(x, -1, [2 * width, width]) for x in (inputs, hidden))
    reset, keep = ops.chunk(ops.sigmoid(inputs + hidden), -1, 2)
    candidate = ops.tanh(new_inputs + reset * new_hidden)
    return (candidate + keep * (state[0] - candidate),)


_STEPS: dict[str, Callable[[Value, Value, State], State]] = {
    "lstm": _lstm_step,
    "gru": _gru_step,
    "rnn_tanh": lambda inputs, hidden, _: (ops.tanh(inputs + hidden),),
    "rnn_relu": lambda inputs, hidden, _: (k.relu(inputs + hidden),),
}


class _Direction:
    """The weights of one direction of one layer."""

    def __init__(self, cell: str, weights: Sequence[Value], has_biases: bool) -> None:
        self.cell, self.input_weight, self.hidden_weight = cell, weights[0], weights[1]
        self.input_bias = weights[2] if has_biases else None
        self.hidden_bias = weights[3] if has_biases else None
        self.projection = weights[-1] if len(weights) % 2 else None

    def step(self, inputs: Value, state: State) -> State:
        """`inputs` are projected already: that is one large product outside the loop."""
        output, *rest = _STEPS[self.cell](inputs, ops.linear(state[0], self.hidden_weight, self.hidden_bias), state)
        return output if self.projection is None else ops.linear(output, self.projection), *rest


def _layer(
    x: Value, directions: Sequence[_Direction], states: Sequence[State], present: Value | None, unroll: bool
) -> tuple[Value, list[State]]:
    """Both directions share one loop. `x` is [time, batch, features]. Where `present` is false, the state waits."""
    length, parts = x.shape[0], len(states[0])
    projected = [ops.linear(x, direction.input_weight, direction.input_bias) for direction in directions]
    backwards = (False, True)[: len(directions)]
    if present is not None:
        projected += [ops.unsqueeze(present, -1)] * len(directions)
        backwards *= 2

    def step(carry: State, rows: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        new = []
        for i, direction in enumerate(directions):
            old = carry[i * parts : (i + 1) * parts]
            state = direction.step(rows[i], old)
            if present is not None:
                state = [ops.where(rows[len(directions) + i], *pair) for pair in zip(state, old, strict=True)]
            new.append(state)
        return [part for state in new for part in state], [state[0] for state in new]

    carry = [part for state in states for part in state]
    if unroll or length == 1:
        outputs = []
        for time in range(dims.require_static(length, "sequence length to be unrolled")):
            rows = [
                ops.pick(v, 0, length - 1 - time if back else time)
                for v, back in zip(projected, backwards, strict=True)
            ]
            carry, row_outputs = step(carry, rows)
            outputs.append(row_outputs)
        stacks = [ops.stack(column[:: -1 if i else 1], 0) for i, column in enumerate(zip(*outputs, strict=True))]
    else:
        carry, stacks = ops.scan(step, carry, projected, backwards=backwards)
    return ops.concatenate(stacks, -1), [carry[i * parts : (i + 1) * parts] for i in range(len(directions))]


@lowers("penlight::recurrent")
def recurrent(
    cell: str,
    x: Value,
    state: State,
    weights: Sequence[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    present: Value | None = None,
    *,
    call: Call,
) -> list[Value]:
    if training and dropout and layers > 1:
        raise Unsupported(TRAINING_ADVICE)
    sides, options = 2 if bidirectional else 1, call.translator.options
    each = len(weights) // (layers * sides)
    x = ops.swapaxes(x, 0, 1) if batch_first else x
    finals: list[State] = []
    for layer in range(layers):
        places = range(layer * sides, (layer + 1) * sides)
        directions = [_Direction(cell, weights[i * each : (i + 1) * each], has_biases) for i in places]
        initial = [[ops.pick(part, 0, i) for part in state] for i in places]
        x, final = _layer(x, directions, initial, present, options.unroll_rnn or not options.target.loops)
        finals += final
    return [ops.swapaxes(x, 0, 1) if batch_first else x, *(ops.stack(parts, 0) for parts in zip(*finals, strict=True))]


def _whole_sequence(cell: str) -> Callable[..., list[Value]]:
    """For programs that the user exported, which hold torch's own ops."""
    return lambda x, state, *rest, call: recurrent(cell, x, state if cell == "lstm" else [state], *rest, call=call)


def _one_step(cell: str) -> Callable[..., Any]:
    def lowering(x: Value, state: Any, input_weight: Value, hidden_weight: Value, *biases: Value | None) -> Any:
        parts = state if cell == "lstm" else [state]
        new = _STEPS[cell](
            ops.linear(x, input_weight, biases[0]), ops.linear(parts[0], hidden_weight, biases[1]), parts
        )
        return new if cell == "lstm" else new[0]

    return lowering


for _cell in _STEPS:
    lowers(getattr(aten, _cell).input)(_whole_sequence(_cell))
    lowers(getattr(aten, f"{_cell}_cell").default)(_one_step(_cell))

refuses(
    aten._pack_padded_sequence.default,
    *(getattr(aten, cell).data for cell in _STEPS),
    advice="torch.export cannot trace packed sequences in general. Pass the nn.Module itself, whose packed sequences "
    "convert, or pass the padded tensor.",
)
