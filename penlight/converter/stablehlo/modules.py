"""MLIR modules as bytes and text, and the types of their `main`."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator

from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import chlo, func, stablehlo

from penlight.errors import ModelFileError

VHLO_VERSION = "1.10.0"
BYTECODE_MAGIC = b"ML\xefR"


def new_context() -> ir.Context:
    """A context with the dialects that we use, without importing JAX. Wraps jaxlib's private registration."""
    from jaxlib.mlir._mlir_libs import _jax_mlir_ext

    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context()
    context.append_dialect_registry(registry)
    context.enable_multithreading(False)
    stablehlo.register_dialect(context)
    chlo.register_dialect(context)
    context.load_all_available_dialects()
    return context


def to_vhlo(module: ir.Module) -> bytes:
    with module.context:
        # Serializing converts the module in place, so it gets a copy.
        return stablehlo.serialize_portable_artifact_str(to_bytecode(module), VHLO_VERSION)


def to_bytecode(module: ir.Module) -> bytes:
    output = io.BytesIO()
    module.operation.write_bytecode(output)
    return output.getvalue()


def run_passes(module: ir.Module, pipeline: str) -> None:
    with module.context:
        passmanager.PassManager.parse(f"builtin.module({pipeline})").run(module.operation)


def parse_module(source: bytes | str) -> ir.Module:
    """From VHLO, MLIR bytecode or text, into a context of its own."""
    context, said = new_context(), list[str]()

    def note(diagnostic: ir.Diagnostic) -> bool:
        said.append(diagnostic.message)
        return True

    try:
        with context.attach_diagnostic_handler(note):
            is_vhlo = isinstance(source, bytes) and source.startswith(BYTECODE_MAGIC) and b"StableHLO_v" in source[:32]
            module = (
                stablehlo.deserialize_portable_artifact(context, source)
                if is_vhlo
                else ir.Module.parse(source, context)
            )
            if any(op.operation.name.startswith("chlo.") for op in walk(module.operation)):
                stablehlo.register_stablehlo_passes()
                run_passes(module, "func.func(chlo-legalize-to-stablehlo)")
    except (ir.MLIRError, ValueError, RuntimeError) as error:
        cause = " ".join((said[0] if said else str(error)).split())[:300]
        raise ModelFileError(
            f"This is no StableHLO module, or it is damaged or newer than this jaxlib reads: {cause}"
        ) from None
    return module


def walk(operation: ir.Operation | ir.OpView) -> Iterator[ir.OpView]:
    """The ops inside an op, at any depth."""
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield inner
                yield from walk(inner)


def _shortened(place: ir.Location) -> ir.Location:
    if isinstance(place, ir.FileLineColLoc):
        return ir.Location.file(os.path.basename(place.filename), place.start_line, place.start_col)
    if isinstance(place, ir.NameLoc):
        return ir.Location.name(place.name_str, _shortened(place.child_loc))
    if isinstance(place, ir.CallSiteLoc):
        return _shortened(place.callee)
    return (
        ir.Location.fused([*map(_shortened, place.locations)], place.metadata)
        if isinstance(place, ir.FusedLoc)
        else place
    )


def shorten_paths(module: ir.Module) -> None:
    """Leaves only the name of each source file in the module's locations."""
    with module.context:
        for op in (module.operation, *walk(module.operation)):
            op.operation.location = _shortened(op.location)
            for argument in (argument for region in op.regions for block in region for argument in block.arguments):
                argument.set_location(_shortened(argument.location))


def functions_of(module: ir.Module) -> dict[str, func.FuncOp]:
    return {op.name.value: op for op in module.body if isinstance(op, func.FuncOp)}


def main_of(module: ir.Module) -> func.FuncOp:
    functions = functions_of(module)
    if "main" not in functions:
        raise ModelFileError(f"The module has no function named main, only: {', '.join(functions)}. Rename the entry.")
    return functions["main"]


def shape_and_dtype(kind: ir.Type) -> tuple[list[int | None], str]:
    """With None for a dynamic size, and NumPy's name for the type."""
    if not isinstance(kind, ir.RankedTensorType):
        return [], str(kind)
    shape = [None if kind.is_dynamic_dim(axis) else size for axis, size in enumerate(kind.shape)]
    words = {"f": "float", "bf": "bfloat", "i": "int", "si": "int", "ui": "uint"}
    name = re.sub(r"^(b?f|[su]?i)(?=\d+$)", lambda found: words[found[0]], str(kind.element_type))
    return shape, "bool" if name == "int1" else name
