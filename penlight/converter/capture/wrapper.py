"""The module that torch.export sees: flat tensors in, flat tensors out, and the user's model inside."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from penlight.converter.capture.locations import WRAPPED
from penlight.converter.capture.samples import Samples, flatten
from penlight.converter.capture.stand_ins import stand_ins
from penlight.errors import CaptureError
from penlight.runtime.structure import Structure


def signature_of(model: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except ValueError:  # a builtin such as torch.sin
        return inspect.signature(lambda *args, **kwargs: None)


def owner_of(model: Callable[..., Any]) -> nn.Module:
    """The module that holds the model's weights. For a function, one that holds the modules that it names."""
    if isinstance(model, nn.Module):
        return model
    if isinstance(getattr(model, "__self__", None), nn.Module):
        return model.__self__  # type: ignore[attr-defined]
    named: dict[str, Any] = {}
    if isinstance(model, functools.partial):
        named = {
            "function": owner_of(model.func),
            **model.keywords,
            **{f"args_{i}": x for i, x in enumerate(model.args)},
        }
    elif inspect.isfunction(model) or inspect.ismethod(model):
        with contextlib.suppress(ValueError):  # a closure cell that is still empty
            found = inspect.getclosurevars(model)
            named = {**dict(sorted(found.globals.items())), **found.nonlocals}
    owner = nn.Module()
    for name, value in named.items():
        if isinstance(value, nn.Module) and not hasattr(owner, name):
            owner.add_module(name, value)
    return owner


def tensor_attributes(owner: nn.Module) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    """Tensors that modules hold as plain attributes: (path, module, attribute, tensor)."""
    for path, module in owner.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor):
                yield f"{path}.{name}".lstrip("."), module, name, value


def _record_every_frame() -> None:
    """torch.export records only frames named `forward`. Wraps the private switch on this one trace's tracer."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if (mode := get_proxy_mode()) is not None:
        mode.tracer._record_forward_stack_traces_only = False


def _buffers_of(module: nn.Module) -> dict[str, Any]:
    """The module's own table, which is private. Writing to it runs none of torch's hooks."""
    return module._buffers


def _write_assigned_buffers(before: dict[str, tuple[nn.Module, dict[str, Any]]], outputs: list[Any]) -> list[Any]:
    """Turns `self.buffer = new` into a write in place. torch.export forgets such an assignment in a child module."""
    writes = []
    for path, (module, buffers) in before.items():
        for name, old in buffers.items():
            new = _buffers_of(module).get(name)
            if old is None or new is old:
                continue
            if new is None or new.dim() != old.dim() or new.dtype != old.dtype or new.shape != old.shape:
                change = "None" if new is None else f"{new.dtype}{list(new.shape)}"
                raise CaptureError(
                    f"The model replaces the buffer {f'{path}.{name}'.lstrip('.')}, a {old.dtype}{list(old.shape)}, "
                    f"by {change}. State must keep its shape and dtype: make it full size, and write into it."
                )
            writes.append((old, new.clone()))
            _buffers_of(module)[name] = old
    if writes:  # an output may be a buffer's old value
        outputs = [x.clone() if isinstance(x, torch.Tensor) else x for x in outputs]
    for old, new in writes:
        old.copy_(new)
    return outputs


class FlatModel(nn.Module):
    def __init__(self, model: Callable[..., Any], samples: Samples) -> None:
        super().__init__()
        self.training = False
        owner = owner_of(model)
        self.add_module(WRAPPED, owner)
        # Closures, so that torch.export neither inspects these nor undoes what a trace records in them.
        seen: dict[str, Any] = {}
        attributes = list(tensor_attributes(owner))

        def run(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
            before = [getattr(module, name, None) for _, module, name, _ in attributes]
            buffers = {path: (module, dict(_buffers_of(module))) for path, module in owner.named_modules()}
            with stand_ins(owner, tensors):
                result = samples.call(model, tensors)
            seen["result"], outputs = flatten(result, "outputs")
            seen["reassigned"] = {
                path: tensor
                for (path, module, name, tensor), old in zip(attributes, before, strict=True)
                if getattr(module, name, None) is not old
            }
            outputs = [torch.from_numpy(x) if type(x).__module__ == "numpy" else x for x in outputs]
            return tuple(_write_assigned_buffers(buffers, outputs))

        self._run, self._seen = run, lambda: seen

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        _record_every_frame()
        return self._run(tensors)

    @property
    def result(self) -> Structure:
        return self._seen()["result"]

    @property
    def reassigned(self) -> dict[str, torch.Tensor]:
        """The plain tensor attributes that the traced call replaced, with their old values."""
        return self._seen()["reassigned"]
