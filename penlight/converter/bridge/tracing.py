"""Traces a JAX function on Values, and walks the jaxpr."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy
from torch.utils import _pytree as pytree

from penlight.converter import ops
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.dtypes import F32, I64, DType
from penlight.converter.ir.graph import TensorType, Value
from penlight.errors import Unsupported
from penlight.support import formula
from penlight.support.quiet import captured_native_stderr, import_quietly

PRIMITIVES: dict[str, Callable[..., Any]] = {}
"""By name. Each gets the operands, the primitive's parameters as keywords, `out` and `walk`."""

_CALLS = {
    "jit": "jaxpr",
    "pjit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "composite": "jaxpr",
}


def primitive(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        PRIMITIVES.update(dict.fromkeys(names, function))
        return function

    return register


def graph_dtype(dtype: Any) -> DType:
    dtype = np.dtype(dtype)
    if dtype.kind == "f" or "float" in dtype.name:
        return F32
    if dtype.kind == "c" or (dtype.kind == "u" and dtype.itemsize > 1):
        raise Unsupported(f"Its JAX lowering computes in {dtype}, which TFLite cannot. Use float32, int32 or bool.")
    return dtype


class Walker:
    def __init__(self, sizes: dict[str, Dim]) -> None:
        self._sizes = sizes

    def dim(self, size: Any) -> Dim:
        """Ours, for one of JAX's. Its text is the only public view of a symbolic size."""
        if isinstance(size, int | np.integer):
            return int(size)
        functions = {"floordiv": dims.floor_div, "mod": dims.mod, "max": dims.maximum, "min": dims.minimum}
        return dims.tidy(sympy.parse_expr(str(size).replace("^", "**"), {**self._sizes, **functions}))

    def _parameter(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return tuple(map(self._parameter, value))
        is_size = isinstance(value, np.integer) or import_quietly("jax").export.is_symbolic_dim(value)
        return self.dim(value) if is_size else value

    def __call__(self, closed: Any, operands: Sequence[Value]) -> list[Value]:
        jaxpr, constants = (closed.jaxpr, closed.consts) if hasattr(closed, "consts") else (closed, ())
        values = dict(
            zip((*jaxpr.constvars, *jaxpr.invars), (*(self._constant(c, c) for c in constants), *operands), strict=True)
        )

        def read(atom: Any) -> Value:
            return self._constant(atom.val, atom.aval) if hasattr(atom, "val") else values[atom]

        for equation in jaxpr.eqns:
            name, inputs = equation.primitive.name, [read(atom) for atom in equation.invars]
            if name in _CALLS:
                values.update(zip(equation.outvars, self(equation.params[_CALLS[name]], inputs), strict=True))
                continue
            if name not in PRIMITIVES:
                raise Unsupported(
                    f"Its JAX lowering uses lax.{name}, which TFLite cannot run. Write that step with other functions."
                )
            types = [
                TensorType(tuple(map(self.dim, v.aval.shape)), graph_dtype(v.aval.dtype)) for v in equation.outvars
            ]
            parameters = {key: self._parameter(value) for key, value in equation.params.items()}
            results = PRIMITIVES[name](*inputs, **parameters, out=types[0] if types else None, walk=self)
            results = results if equation.primitive.multiple_results else [results]
            for variable, result, (shape, dtype) in zip(equation.outvars, results, types, strict=True):
                fits = result.rank == len(shape) and all(
                    (a == 1) == (b == 1) for a, b in zip(result.shape, shape, strict=True)
                )
                values[variable] = ops.cast(result if fits else ops.broadcast_to(result, shape), dtype)
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, value: Any, like: Any) -> Value:
        return ops.constant(np.asarray(value), graph_dtype(getattr(like, "dtype", np.asarray(value).dtype)))


def call_jax(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls `function` with a JAX array for each Value among the arguments, and a JAX size for each symbolic dim."""
    jax = import_quietly("jax")
    leaves, structure = pytree.tree_flatten((tuple(args), kwargs))
    operands = [leaf for leaf in leaves if isinstance(leaf, Value)]
    found = sorted(dims.symbols([leaf.shape if isinstance(leaf, Value) else leaf for leaf in leaves]), key=str)
    sizes = {f"d{index}": symbol for index, symbol in enumerate(found)}
    scope = jax.export.SymbolicScope()
    variables = {symbol.name: jax.export.symbolic_shape(name, scope=scope)[0] for name, symbol in sizes.items()}
    operators = {**formula.OPERATORS, "max": jax.core.max_dim, "min": jax.core.min_dim}

    def size(dim: Dim) -> Any:
        return formula.evaluate(dims.to_formula(dim), variables, operators) if dims.is_symbolic(dim) else dim

    def flat(*arrays: Any) -> Any:
        supply = iter(arrays)
        filled = [next(supply) if isinstance(leaf, Value) else size(leaf) for leaf in leaves]
        call_args, call_kwargs = pytree.tree_unflatten(filled, structure)
        return function(*call_args, **call_kwargs)

    specs = [jax.ShapeDtypeStruct(tuple(map(size, operand.shape)), operand.dtype) for operand in operands]
    try:
        with captured_native_stderr(), jax.enable_x64(any(operand.dtype == I64 for operand in operands)):
            closed, shapes = jax.make_jaxpr(flat, return_shape=True)(*specs)
    except jax.errors.InconclusiveDimensionOperation as error:
        reason = str(error).strip().partition("\n")[0]
        raise Unsupported(
            f"Its JAX lowering needs a fixed size ({reason}). Leave that one out of dynamic_shapes."
        ) from error
    return jax.tree.unflatten(jax.tree.structure(shapes), Walker(sizes)(closed, operands))
