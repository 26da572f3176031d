"""What a kernel is: one TFLite builtin with its shape rule, its limits and its meaning."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from penlight.converter.ir import builder, dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.dtypes import BOOL, F32, I8, I16, I32, I64, U8, DType
from penlight.converter.ir.graph import Graph, TensorType, Value

FLOAT = (F32,)
NUMBERS = (F32, I32, I64)
EVERY_TYPE = (F32, I32, I64, I16, I8, U8, BOOL)
ALL_BUT_INT16 = (F32, I32, I64, I8, U8, BOOL)

KERNELS: dict[str, Kernel] = {}


class Layout(enum.Enum):
    """How a kernel behaves when its operands are transposed."""

    FIXED = "its axes have fixed meanings"
    POINTWISE = "it works element by element, and broadcasts"
    AXES = "it commutes with a transpose, once `axis`, `axes` and its per-axis attributes follow"


class Sizes(NamedTuple):
    """An int32 operand of a builtin that is made of dims, such as a reshape's target."""

    values: Sequence[Dim]
    shape: tuple[int, ...] | None = None
    """A vector by default."""


class Raw(NamedTuple):
    """An attribute in MLIR's own syntax."""

    text: str


class Builtin(NamedTuple):
    """A kernel call as the TFL dialect spells it."""

    name: str
    operands: Sequence[Value | Sizes]
    attrs: Mapping[str, Any] = {}


@dataclass(eq=False)
class Kernel:
    name: str
    reference: Callable[..., Any]
    """The meaning: `reference(xp, *arrays, **attrs)`. `xp` is `jax.numpy`, or NumPy when folding constants."""
    shape: Callable[..., TensorType | Sequence[TensorType]]
    spell: Callable[..., Builtin] | None = None
    """Needed when the builtin's name, operands or attributes differ from the kernel's."""
    layout: Layout = Layout.FIXED
    per_axis: tuple[str, ...] = ()
    """Attributes that have one entry for each axis."""
    dtypes: tuple[DType, ...] = FLOAT
    """The types that the builtin takes for its data operands."""
    data: slice = field(default_factory=lambda: slice(None))
    """Which operands are data, as opposed to indices or conditions."""
    max_rank: int = 8
    moves_data: bool = False
    """Every element of the result is an element of a data operand."""
    identity: Callable[..., bool] | None = None
    """When the result is just the first operand."""
    folds: bool = True
    """Whether the reference also runs on NumPy."""
    pure: bool = True
    variadic: bool = False
    """Whether it returns a tuple."""

    def __call__(self, *operands: Value, regions: Sequence[Graph] = (), **attrs: Any) -> Any:
        results = self.emit(operands, attrs, regions)
        return results if self.variadic else results[0]

    def emit(self, operands: Sequence[Value], attrs: Mapping[str, Any], regions: Sequence[Graph] = ()) -> Any:
        given = {**(self.reference.__kwdefaults__ or {}), **attrs}
        return builder.current().emit(self, operands, {key: _frozen(given[key]) for key in sorted(given)}, regions)

    def result_types(
        self, operands: Sequence[Value], attrs: Mapping[str, Any], regions: Sequence[Graph] = ()
    ) -> list[TensorType]:
        found: Any = self.shape(*operands, **attrs, **({"regions": regions} if regions else {}))
        return [TensorType(tuple(map(dims.tidy, t.shape)), t.dtype) for t in (found if self.variadic else [found])]

    def is_identity(self, operands: Sequence[Value], attrs: Mapping[str, Any], types: Sequence[TensorType]) -> bool:
        return self.identity is not None and types == [operands[0].type] and self.identity(*operands, **attrs)

    def builtin(self, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Builtin:
        return self.spell(*operands, **attrs) if self.spell else Builtin(self.name, operands, attrs)

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


def _frozen(value: Any) -> Any:
    if isinstance(value, list | tuple | range):
        return tuple(map(_frozen, value))
    return dims.tidy(value) if dims.is_symbolic(value) else value


def kernel(name: str, **properties: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Defines a kernel from its reference. Keyword-only parameters are its attributes."""

    def define(reference: Callable[..., Any]) -> Kernel:
        if name in KERNELS:
            raise ValueError(f"kernel {name} is defined twice")
        KERNELS[name] = Kernel(name, reference, **properties)
        return KERNELS[name]

    return define


def same_type(x: Value, *_: Value, **__: Any) -> TensorType:
    return x.type


def always(*_: Value, **__: Any) -> bool:
    return True


def with_axis(shape: Sequence[Dim], axis: int, *replacement: Dim) -> tuple[Dim, ...]:
    """The shape with one axis replaced by any number of others."""
    return (*shape[:axis], *replacement, *shape[axis + 1 :])


def lax() -> Any:
    """For references that NumPy cannot express. They run only once JAX is loaded."""
    import jax

    return jax.lax
