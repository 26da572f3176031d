"""Complex tensors inside a graph, as pairs of real ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from penlight.converter import ops
from penlight.converter.ir import builder, dims
from penlight.converter.ir.dims import Shape
from penlight.converter.ir.dtypes import F32
from penlight.converter.ir.graph import Value
from penlight.errors import Source


@dataclass(frozen=True, eq=False)
class Complex:
    """Both parts have one shape. In arithmetic, a real operand goes on the right."""

    real: Value
    imag: Value
    source: Source = field(default_factory=lambda: builder.current().source)

    @classmethod
    def of(cls, x: Any) -> Complex:
        if isinstance(x, Complex):
            return x
        if isinstance(x, Value) or dims.is_symbolic(x):
            real = ops.as_value(x, F32)
            return cls(real, ops.full_like(real, 0))
        return cls(ops.constant(x.real, F32), ops.constant(x.imag, F32))

    @property
    def shape(self) -> Shape:
        return self.real.shape

    def map(self, function: Callable[..., Value], *arguments: Any) -> Complex:
        """Applies a linear function to each part."""
        return Complex(function(self.real, *arguments), function(self.imag, *arguments))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def squared_magnitude(self) -> Value:
        return self.real * self.real + self.imag * self.imag

    def bilinear(self, product: Callable[[Value, Any], Value], other: Any) -> Complex:
        """Extends a product of real tensors to complex ones."""
        if not isinstance(other, Complex | complex):
            return self.map(product, other)
        z = Complex.of(other)
        return Complex(
            product(self.real, z.real) - product(self.imag, z.imag),
            product(self.real, z.imag) + product(self.imag, z.real),
        )

    def __add__(self, other: Any) -> Complex:
        z = Complex.of(other)
        return Complex(self.real + z.real, self.imag + z.imag)

    def __sub__(self, other: Any) -> Complex:
        z = Complex.of(other)
        return Complex(self.real - z.real, self.imag - z.imag)

    def __mul__(self, other: Any) -> Complex:
        return self.bilinear(ops.multiply, other)

    def __matmul__(self, other: Any) -> Complex:
        return self.bilinear(ops.matmul, other)

    def __truediv__(self, other: Any) -> Complex:
        if not isinstance(other, Complex | complex):
            return self.map(ops.divide, other)
        z = Complex.of(other)
        scale = ops.maximum(abs(z.real), abs(z.imag))  # keeps the squares from overflowing
        unit = z / scale
        return self * unit.conjugate() / (unit.squared_magnitude() * scale)
