"""What `.numpy()` gives for a tensor that depends on the inputs: NumPy's functions on it become torch's ops.

It is no true ndarray, so compiled code cannot read values from it that are not there. Wraps torch's private NumPy.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils import _pytree as pytree

Refuse = Callable[[str, str], NoReturn]

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OPERATORS = (
    *(f"__{prefix}{name}__" for name in _BINARY for prefix in ("", "r", "i")),
    *(f"__{name}__" for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert")),
    "__getitem__",
    "__setitem__",
)


def _torchs_numpy() -> Any:
    import torch._numpy

    return torch._numpy


class TracedArray:
    __array_priority__ = 1000

    def __init__(self, tensor: torch.Tensor, refuse: Refuse) -> None:
        self.tensor, self._refuse = tensor, refuse

    @staticmethod
    def of(maker: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
        """`np.array` and the like, which do not ask their argument."""
        traced = [leaf for leaf in pytree.tree_leaves(data) if isinstance(leaf, TracedArray)]
        if not traced:
            return maker(data, *args, **kwargs)
        return traced[0].__array_function__(maker, (), (data, *args), kwargs)

    def _apply(self, name: str, function: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
        ours = _torchs_numpy()

        def inward(x: Any) -> Any:
            if isinstance(x, TracedArray):
                return ours.ndarray(x.tensor)
            if isinstance(x, np.ndarray | np.generic):
                return ours.ndarray(torch.from_numpy(np.array(x)))
            is_dtype = isinstance(x, np.dtype) or (isinstance(x, type) and hasattr(x, "dtype"))
            return np.dtype(x).name if is_dtype else x

        try:
            if function is None:
                raise NotImplementedError
            args, kwargs = pytree.tree_map(inward, (args, kwargs))
            result = function(*args, **kwargs)
        except (NotImplementedError, AttributeError, TypeError):
            self._refuse(f"NumPy's {name} cannot be traced on values that depend on the inputs.", "Use torch ops here.")
        return pytree.tree_map_only(ours.ndarray, lambda x: TracedArray(x.tensor, self._refuse), result)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        function = getattr(_torchs_numpy(), ufunc.__name__, None) if method == "__call__" else None
        if "out" in kwargs:
            (kwargs["out"],) = kwargs["out"]
            function = function if isinstance(kwargs["out"], TracedArray) else None
        return self._apply(ufunc.__name__, function, *inputs, **kwargs)

    def __array_function__(self, func: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        home = functools.reduce(
            lambda module, part: getattr(module, part, None), func.__module__.split(".")[1:], _torchs_numpy()
        )
        return self._apply(func.__name__, getattr(home, func.__name__, None), *args, **kwargs)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse(
            "This line hands values that depend on the inputs to compiled code, which a trace cannot follow.",
            "Write the step with torch ops, or do it in the app.",
        )

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(str(self.tensor.dtype).removeprefix("torch."))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(method := getattr(_torchs_numpy().ndarray, name, None)):
            return functools.partial(self._apply, name, method, self)
        return self._apply(name, operator.attrgetter(name), self)

    def item(self) -> Any:
        return self.tensor.item()

    def tolist(self) -> Any:
        return self.tensor.tolist()

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[TracedArray]:
        return (TracedArray(row, self._refuse) for row in self.tensor)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __index__(self) -> int:
        return operator.index(self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)


def _operator(name: str) -> Callable[..., Any]:
    def method(self: TracedArray, *others: Any) -> Any:
        return self._apply(name, getattr(_torchs_numpy().ndarray, name, None), self, *others)

    return method


for _name in _OPERATORS:
    setattr(TracedArray, _name, _operator(_name))
