"""More Python that looks at values or keeps state, in the format of everyday_cases.py."""

import collections
import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.export import Dim

from tests.models.everyday_cases import Case


class _Model(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def _case(function, *, shape=(2, 4), count=8, fields=None, **attributes):
    """Inputs of several scales and signs, so that both sides of most tests are taken."""
    scales = [(1, 0), (3, 1), (0.2, -1), (5, -2), (0.1, 0.5), (2, 3), (1, -4), (0.5, 0)] * 3
    first, *rest = [(torch.randn(shape) * scale + shift,) for scale, shift in scales[:count]]
    return Case(_Model(function, **attributes).eval(), first, calls=rest, **(fields or {}))


def _layers(count):
    return nn.ModuleList(nn.Linear(4, 4) for _ in range(count))


# ---- Branches ----


def branches_in_a_row():
    def forward(self, x):
        for layer in self.layers:
            if x.mean() > 0:
                x = x - layer(x).abs()
            x = x.tanh() + x.roll(1, 1)
        return x

    return _case(forward, layers=_layers(10))


def one_layer_repeated_a_fixed_number_of_times():
    def forward(self, x):
        for _ in range(3):
            x = x * 0.5 if x.abs().max() > 1 else x + 0.3
        return x

    return _case(forward)


def python_flag_carried_to_a_later_branch():
    def forward(self, x):
        count = 0
        if x[0, 0] > 0:
            count += 1
        if x[0, 1] > 0:
            count += 2
        if x[1, 0] > 0 and count == 3:
            x = -x
        return x + count

    return _case(forward, count=16)


def values_waiting_in_an_expression():
    def gate(x):
        return x.sin() if x.sum() > 0 else x.cos()

    def sign(x):
        return 1 if x[0, 0] > 0 else -1

    return _case(lambda self, x: (2 if x[1, 1] > 0 else 3) * (sign(x) * (x.exp().clamp(max=9) + gate(x))), count=16)


def early_exits_with_their_index():
    def forward(self, x):
        for depth, layer in enumerate(self.layers):
            x = layer(x) * 1.5
            if x.max() > 2 and x.min() < 0:
                return x, torch.tensor(depth)
        return x * 0.1, torch.tensor(-1)

    return _case(forward, layers=_layers(9))


def write_through_a_view_after_a_branch():
    def forward(self, x):
        y, z = x * 2, (x + 1).t()
        row = y[0]
        if x.sum() > 0:
            row.add_(1)
            z[0] = 5
        else:
            y.neg_()
        return row * 1, y, z

    return _case(forward)


def two_views_of_a_layers_output_across_a_branch():
    def forward(self, x):
        a, b = self.layer(x[None]).chunk(2, -1)
        return a * b if x.sum() > 0 else a - b

    return _case(forward, layer=nn.Linear(4, 4))


def branch_on_an_empty_selection():
    def forward(self, x):
        kept = x[x > 1]
        if len(kept) == 0:
            return x.new_zeros(1)
        return kept - kept.max() if kept.numel() > 2 else kept

    return _case(forward)


def same_test_twice():
    def forward(self, x):
        if (x > 2).any():
            peak = x.max()
        x = x + 0
        if (x > 2).any():
            x = x / peak
        return x

    return _case(forward)


def numbers_from_values():
    def forward(self, x):
        peak, count = float(x.abs().max()), int((x > 0).sum())
        y = x / math.sqrt(peak) if peak > 1.5 else x
        return y.flatten()[: max(count, 1) + 1] * min(peak, 2.0)

    return _case(forward)


def branch_with_a_dynamic_batch():
    def forward(self, x):
        if x.mean() > 0:
            x = self.layers[0](x)
        return self.layers[1](x).reshape(x.shape[0], 2, 2)

    case = _case(forward, layers=_layers(2), fields={"dynamic_shapes": ({0: Dim("batch")},)})
    case.calls += [(torch.rand(5, 4),), (-torch.rand(1, 4),)]
    return case


def flag_read_once_and_tested_twice():
    def forward(self, x):
        is_large = (x > 2).any().item()
        y = x * 2 if is_large else x
        return y.sin() if is_large else y.cos()

    return _case(forward)


def layer_moved_to_the_inputs_device():
    return _case(lambda self, x: self.layer.to(x.device)(x), layer=nn.Linear(4, 2), count=2)


def constant_chosen_by_a_branch():
    def forward(self, x):
        width = torch.tensor(2) if x.sum() > 0 else torch.tensor(3)
        if x[0, 0] > 0:
            x = x * 2
        return x * [0, 1, 5, 7][width]

    return _case(forward)


def error_raised_and_caught():
    def check(x):
        if x.max() > 2:
            raise ValueError("too large")

    def forward(self, x):
        try:
            check(x)
        except ValueError:
            x = x.clamp(max=2) - 1
        return x

    return _case(forward)


def layer_chosen_by_a_value():
    def forward(self, x):
        functions = [torch.sin, torch.cos, torch.tanh, torch.abs]
        return self.layers[x[0].argmax()](x) + functions[x[1].argmax().item()](x)

    return _case(forward, layers=_layers(4))


def layer_named_by_a_value():
    layers = nn.ModuleDict({f"head_{index}": nn.Linear(4, 2) for index in range(4)})
    return _case(lambda self, x: self.layers[f"head_{x[0].argmax()}"](x), layers=layers)


def python_branch_beside_torch_cond():
    def forward(self, x):
        if x.sum() > 0:
            x = torch.cond(x[0, 0] > 1, torch.sin, torch.cos, (x,))
        return x * 2

    return _case(forward)


# ---- Loops ----


def loop_with_a_counter():
    def forward(self, x):
        steps = 0
        while x.abs().max() > 0.05 and steps < 1000:
            x = 0.7 * x
            steps += 1
        return x * steps

    return _case(forward)


def loop_with_break_and_inner_branch():
    def forward(self, x):
        total = torch.zeros(())
        while True:
            x = x.abs() * 0.5 if x.min() < 0 else self.layers[0](x).tanh()
            total = total + x.abs().mean() + 0.2
            if total > 3:
                break
        return x, total

    return _case(forward, layers=_layers(1))


def loop_for_a_count_from_values():
    def forward(self, x):
        for step in range(int((x > 0).sum())):
            x = x * 0.9 + step
        return x

    return _case(forward)


def experts_skipped_when_unused():
    def forward(self, x):
        choice, y = x.argmax(-1), torch.zeros_like(x)
        for index, expert in enumerate(self.layers):
            rows = (choice == index).nonzero()[:, 0]
            if rows.shape[0] == 0:
                continue
            y[rows] = expert(x[rows])
        return y

    return _case(forward, layers=_layers(4))


def experts_from_a_list_of_values():
    def forward(self, x):
        choice, y = x.argmax(-1), torch.zeros_like(x)
        for index in choice.unique().tolist():
            y = y + self.layers[index](x) * (choice == index)[:, None]
        return y

    return _case(forward, layers=_layers(4))


def loop_that_collects_a_bounded_list():
    def forward(self, x):
        found = []
        for place in (x[0] > 0).nonzero():
            found.append(x[1, place])
        return torch.cat([x[0, :1], *found])

    return _case(forward)


# ---- State ----


def window_in_a_deque():
    def forward(self, x):
        self.window.append(x * 2)
        return torch.stack(list(self.window)).mean(0)

    return _case(forward, window=collections.deque(maxlen=3))


def state_in_a_dict_and_a_helper():
    @dataclass
    class Meter:
        total: torch.Tensor
        count: int = 0

    def forward(self, x):
        self.meter.total += x
        self.meter.count += 1
        last, self.memory["last"] = self.memory.get("last", 0), x
        return self.meter.total / self.meter.count - last

    return _case(forward, meter=Meter(torch.zeros(2, 4)), memory={})


def lstm_state_in_a_tuple():
    def forward(self, x):
        y, self.state = self.lstm(x, self.state)
        return y

    return _case(forward, lstm=nn.LSTM(4, 3), state=None)


def state_updated_on_one_side():
    def forward(self, x):
        if x.max() > self.best:
            self.best = x.max().item()
        self.calls += 1
        return x / self.best if self.calls % 3 else x

    return _case(forward, best=0.5, calls=0)


def state_in_a_closure():
    total = torch.zeros(2, 4)

    def forward(self, x):
        nonlocal total
        total = total * 0.5 + x
        return total

    return _case(forward)


def weight_swapped_and_put_back():
    def forward(self, x):
        saved = self.layer.weight.data
        self.layer.weight.data = saved.sign()
        y = self.layer(x)
        self.layer.weight.data = saved
        return y + self.layer(x)

    return _case(forward, layer=nn.Linear(4, 4))


def bookkeeping_that_no_result_needs():
    @functools.cache
    def table(width):
        return torch.arange(width) * 0.5

    def forward(self, x):
        self.calls += 1
        self.last = x.softmax(-1)
        self.seen[tuple(x.shape)] = True
        if x.isnan().any():
            print("not a number")
        return x + table(x.shape[1])

    return _case(forward, calls=0, last=None, seen={})


def log_that_is_trimmed():
    def forward(self, x):
        self.log.append(x.mean())
        if len(self.log) > 100:
            self.log.pop(0)
        return x * 2

    return _case(forward, log=[])


def result_that_waits_for_a_full_window():
    def forward(self, x):
        self.frames.append(x)
        if len(self.frames) > 3:
            self.frames.pop(0)
        return x if len(self.frames) == 3 else -x

    return _case(forward, frames=[])


# ---- NumPy and gradients ----


def numpy_mixed_with_arrays():
    def forward(self, x):
        values = np.asarray(x.detach().cpu().numpy(), dtype=np.float32)
        values = np.concatenate([np.clip(values, -1, 1), values[:, ::-1] * np.arange(4)], axis=1)
        return torch.tensor(np.where(values > 0, values, 0.1).astype(np.float32)).sum(0)

    return _case(forward)


def gradient_of_a_gradient():
    def forward(self, x):
        with torch.enable_grad():
            x = x.clone().requires_grad_(True)
            y = self.layer(x).tanh()
            (first,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
            (second,) = torch.autograd.grad(first[:, 0].sum(), x)
        return first.detach(), second

    return _case(forward, layer=nn.Linear(4, 3), count=3)


def saliency_by_backward():
    def forward(self, x):
        with torch.enable_grad():
            x = x.detach()
            x.requires_grad = True
            self.body(x).amax(-1).sum().backward()
        return x.grad.abs()

    return _case(forward, body=nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.LayerNorm(6), nn.ReLU()), count=3)
