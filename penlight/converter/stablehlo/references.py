"""Traces a kernel's JAX reference into a StableHLO function."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from jaxlib.mlir.dialects import stablehlo

from penlight.converter import kernels as k
from penlight.converter.ir import dims
from penlight.converter.ir.dims import Dim
from penlight.converter.ir.dtypes import BOOL
from penlight.converter.ir.graph import TensorType, Value
from penlight.converter.stablehlo.modules import parse_module, run_passes, to_bytecode, walk
from penlight.support.quiet import captured_native_stderr, import_quietly


class Reference(NamedTuple):
    bytecode: bytes
    extra_sizes: tuple[Dim, ...]
    """Sizes that only the attributes mention. `main` takes a bool vector of each length after the operands."""


def _symbolic_dims(value: Any) -> list[Dim]:
    if isinstance(value, tuple):
        return [dim for item in value for dim in _symbolic_dims(item)]
    return [value] if dims.is_symbolic(value) else []


@functools.lru_cache(maxsize=4096)
def trace_reference(kernel: k.Kernel, types: tuple[TensorType, ...], attrs: tuple[tuple[str, Any], ...]) -> Reference:
    """Each distinct symbolic dim becomes a variable of its own, so JAX never has to reason about our formulas."""
    jax = import_quietly("jax")
    with dims.recorded_agreements() as agreements:
        kernel.result_types([Value(*t) for t in types], dict(attrs))
    in_operands = _symbolic_dims(tuple(t.shape for t in types))
    in_attrs = _symbolic_dims(tuple(value for name, value in attrs if name != "defines"))
    scope = jax.export.SymbolicScope()
    found = dict.fromkeys([*in_operands, *in_attrs, *_symbolic_dims(tuple(agreements))])
    variables = {dim: jax.export.symbolic_shape(f"d{index}", scope=scope)[0] for index, dim in enumerate(found)}
    for pair in agreements:
        kept, dropped = sorted((variables.get(dim, dim) for dim in pair), key=lambda size: not isinstance(size, int))
        variables = {dim: kept if size is dropped else size for dim, size in variables.items()}
    known = {str(variables[dim]) for dim in in_operands}
    extra = {str(variables[dim]): dim for dim in in_attrs if not isinstance(variables[dim], int)}
    extra_sizes = tuple(dim for name, dim in extra.items() if name not in known)

    def translate(value: Any) -> Any:
        return (
            tuple(map(translate, value))
            if isinstance(value, tuple)
            else variables[value]
            if dims.is_symbolic(value)
            else value
        )

    def function(*arrays: Any) -> Any:
        given = {name: value if name == "defines" else translate(value) for name, value in attrs}
        results = kernel.reference(jax.numpy, *arrays[: len(types)], **given)
        return [result.astype("float32") if result.dtype.kind == "f" else result for result in jax.tree.leaves(results)]

    specs = [
        jax.ShapeDtypeStruct(translate(shape), dtype) for shape, dtype in (*types, *(((n,), BOOL) for n in extra_sizes))
    ]
    with (
        captured_native_stderr(),
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        exported = jax.export.export(jax.jit(function, keep_unused=True), platforms=["cpu"])(*specs)
    return Reference(_plain(exported.mlir_module()), extra_sizes)


def _plain(text: str) -> bytes:
    """The module without JAX's shape assertions, and without the Python stack of whoever traced it first."""
    module = parse_module(text)
    for op in list(walk(module.operation)):
        if isinstance(op, stablehlo.CustomCallOp) and op.call_target_name.value == "shape_assertion":
            op.erase()
    run_passes(module, "strip-debuginfo")
    return to_bytecode(module)
